"""Chooses the slots to evict, at a cost that does not grow with the table."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..index.table import MAX_TICK, Field, Integers, Table
from .policy import without_bonus
from .shadow_file import Shadows

WINDOW_ROWS = 1 << 15  # The most rows that one refill of the queue reads, beside its sample.
SAMPLE_ROWS = 1 << 12
BATCH_SHARE = 64  # A batch is from the lowest one in so many of the pool's slots.
MIN_BATCH = 8
MAX_BATCH = 2048

Candidate = tuple[int, int]
"""A slot to evict, and the stamp that it had when it was chosen."""


class _Idle(NamedTuple):
    """Slots that may be evicted. The lowest rank goes first."""

    slots: Integers
    stamps: Integers
    ranks: Integers


class Victims:
    """This process's queue of slots to evict, which is refilled in batches.

    A small table is read whole. In a large one, a sample of the rows tells how low a rank must be,
    and in which window of rows to look. Stamps always have their bonus, and it is ignored here while
    plain LRU hits more, so a change of order holds for all blocks at once.
    """

    def __init__(self, table: Table, shadows: Shadows) -> None:
        self._table = table
        self._shadows = shadows
        self._has_bonus = False
        self._queue: deque[Candidate] = deque()
        self._num_samples = 0

    def put_first(self, free_slot: int) -> None:
        self._queue.appendleft((free_slot, 0))

    def candidates(self, tick: int, num_wanted: int = 1) -> Iterator[Candidate]:
        """Yield slots with the stamp that each was chosen for, lowest first, and no such pair twice."""
        offered: list[Candidate] = []
        while True:
            try:
                candidate = self._queue.popleft()
            except IndexError:
                stamps = self._table.rows.stamp
                offered = [(slot, stamp) for slot, stamp in offered if stamps.item(slot) == stamp]
                batch = self._lowest(tick, [slot for slot, _ in offered], num_wanted)
                if not batch:
                    return
                self._queue = deque(batch)
            else:
                offered.append(candidate)
                yield candidate

    def _lowest(self, tick: int, refused: list[int], num_wanted: int) -> list[Candidate]:
        self._has_bonus = self._shadows.prefers_bonus()
        num_rows = self._table.rows.count
        if num_rows <= WINDOW_ROWS:
            self._table.check_rows()
        else:
            batch = self._lowest_by_sample(tick, refused)
            if batch:
                return batch
        # Where a sample finds nothing, so few slots are idle that their order matters little.
        for start in range(0, num_rows, WINDOW_ROWS):
            idle = self._idle(slice(start, start + WINDOW_ROWS), tick, refused)
            if len(idle.slots):
                return _first(idle, max(len(idle.slots) // BATCH_SHARE, MIN_BATCH, min(num_wanted, MAX_BATCH)))
        return []

    def _lowest_by_sample(self, tick: int, refused: list[int]) -> list[Candidate]:
        # An odd stride meets the parts of all ranks, and each sample starts at another row.
        stride = self._table.rows.count // SAMPLE_ROWS | 1
        self._num_samples += 1
        sample = self._idle(slice(self._num_samples % stride, None, stride), tick, refused)
        if not len(sample.slots):
            return []
        place = len(sample.slots) // BATCH_SHARE
        highest_rank = np.partition(sample.ranks, place)[place]
        start = sample.slots.item(sample.ranks.argmin()) // WINDOW_ROWS * WINDOW_ROWS
        idle = self._idle(slice(start, start + WINDOW_ROWS), tick, refused)
        return _first(idle, min(int(np.count_nonzero(idle.ranks <= highest_rank)), MAX_BATCH))

    def _idle(self, span: slice, tick: int, refused: list[int]) -> _Idle:
        """Return those of some rows that hold no record, and were not used since `tick`."""
        table = self._table
        rows = table.rows
        ticks = rows.tick[span].copy()
        latest = int(ticks.view(np.uint64).max())
        if latest >= MAX_TICK:
            table.check_rows()
        elif latest > table.header[Field.CLOCK]:
            # A process that was stopped while it advanced the clock has set it back.
            table.header[Field.CLOCK] = latest
        holds_record = (rows.is_record[span] != 0) & (rows.key[span] != 0)
        is_idle = (rows.size[span] > 0) & (ticks < tick) & ~holds_record
        slots = np.arange(*span.indices(rows.count))
        scanned = range(rows.count)[span]
        is_idle[[scanned.index(slot) for slot in refused if slot in scanned]] = False
        stamps = rows.stamp[span][is_idle]
        ranks = stamps if self._has_bonus else without_bonus(stamps, ticks[is_idle])
        return _Idle(slots[is_idle], stamps, ranks)


def _first(idle: _Idle, count: int) -> list[Candidate]:
    lowest = np.argpartition(idle.ranks, count)[:count] if count < len(idle.ranks) else np.arange(len(idle.ranks))
    lowest = lowest[np.argsort(idle.ranks[lowest], kind="stable")]
    return list(zip(idle.slots[lowest].tolist(), idle.stamps[lowest].tolist(), strict=True))
