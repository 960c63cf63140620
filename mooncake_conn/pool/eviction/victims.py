"""Chooses the slots to evict, at a cost that does not grow with the table."""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..index.table import MAX_TICK, NO_OWNER, Field, Integers
from .policy import RANKS_PER_TIER, Policy
from .shares import Shares

WINDOW_ROWS = 1 << 15  # The most rows that one refill of the queue reads, beside its sample.
SAMPLE_ROWS = 1 << 12
BATCH_SHARE = 64  # A batch is from the lowest one in so many of the pool's slots.
MIN_BATCH = 8
MAX_BATCH = 2048

Candidate = tuple[int, int]
"""A slot to evict, and its row's `version` when it was chosen."""


class _Idle(NamedTuple):
    """Slots that may be evicted. The lowest rank goes first."""

    slots: Integers
    versions: Integers
    ranks: Integers


class _Batch(NamedTuple):
    candidates: list[Candidate]
    is_last_resort: bool  # They are pinned, or within the writer's share.


class Victims:
    """This process's queue of slots to evict, which is refilled in batches.

    A small table is read whole. In a large one, a sample of the rows tells how low a rank must be,
    and in which window of rows to look.
    """

    def __init__(self, policy: Policy) -> None:
        self._table = policy.table
        self._policy = policy
        self._queue: deque[Candidate] = deque()
        self._num_samples = 0

    def put_first(self, free_slot: int) -> None:
        self._queue.appendleft((free_slot, 0))

    def candidates(self, tick: int, num_wanted: int = 1, writer: int = NO_OWNER) -> Iterator[Candidate]:
        """Yield slots with the version that each was chosen at, lowest first, and no such pair twice.

        None is within the share of another tenant than `writer`.
        """
        offered: list[Candidate] = []
        queue = self._queue
        while True:
            try:
                candidate = queue.popleft()
            except IndexError:
                rows = self._table.rows
                offered = [(slot, version) for slot, version in offered if rows.version(slot) == version]
                batch, is_last_resort = self._lowest(tick, [slot for slot, _ in offered], num_wanted, writer)
                if not batch:
                    return
                self._note_age(batch)
                # These go only if nothing else can, so they must not wait in the queue for a later write.
                queue = deque() if is_last_resort else self._queue
                queue.extend(batch)
            else:
                offered.append(candidate)
                yield candidate

    def _note_age(self, batch: list[Candidate]) -> None:
        slot, version = batch[len(batch) // 2]
        if version > 0:  # Otherwise the slot is free.
            seconds = max(time.time() - self._table.rows.used.item(slot), 0)
            self._policy.density.average(
                "evicted_seconds", seconds, 8 if self._policy.density["evicted_seconds"] else 1
            )

    def _lowest(self, tick: int, refused: list[int], num_wanted: int, writer: int) -> _Batch:
        num_rows = self._table.rows.count
        # An odd stride meets the parts of all ranks, and each sample starts at another row.
        stride = num_rows // SAMPLE_ROWS | 1
        self._num_samples += 1
        sample = slice(self._num_samples % stride, num_rows, stride)
        find_idle = functools.partial(
            self._idle, tick=tick, refused=refused, shares=Shares(self._policy, sample, writer)
        )
        if num_rows <= WINDOW_ROWS:
            self._table.check_rows()
        else:
            batch = _lowest_by_sample(find_idle(sample), find_idle)
            if batch.candidates:
                return batch
        # Where a sample finds nothing, so few slots are idle that their order matters little.
        for start in range(0, num_rows, WINDOW_ROWS):
            idle = find_idle(slice(start, min(start + WINDOW_ROWS, num_rows)))
            if len(idle.slots):
                return _first(idle, max(len(idle.slots) // BATCH_SHARE, MIN_BATCH, min(num_wanted, MAX_BATCH)))
        return _Batch([], False)

    def _idle(self, span: slice, tick: int, refused: list[int], shares: Shares) -> _Idle:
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
        priorities = rows.priority[span][is_idle]
        ticks = ticks[is_idle]
        ranks, may_evict = shares.adjust(span, is_idle, self._policy.ranks(priorities, ticks))
        return _Idle(slots[is_idle][may_evict], (priorities ^ ticks)[may_evict], ranks[may_evict])


def _lowest_by_sample(sample: _Idle, find_idle: Callable[[slice], _Idle]) -> _Batch:
    if not len(sample.slots):
        return _Batch([], False)
    place = len(sample.slots) // BATCH_SHARE
    highest_rank = np.partition(sample.ranks, place)[place]
    start = sample.slots.item(sample.ranks.argmin()) // WINDOW_ROWS * WINDOW_ROWS
    idle = find_idle(slice(start, start + WINDOW_ROWS))
    return _first(idle, min(int(np.count_nonzero(idle.ranks <= highest_rank)), MAX_BATCH))


def _first(idle: _Idle, count: int) -> _Batch:
    if not len(idle.ranks):
        return _Batch([], False)
    tier = int(idle.ranks.min()) // RANKS_PER_TIER
    count = min(count, int(np.count_nonzero(idle.ranks < (tier + 1) * RANKS_PER_TIER)))
    lowest = np.argpartition(idle.ranks, count)[:count] if count < len(idle.ranks) else np.arange(len(idle.ranks))
    lowest = lowest[np.argsort(idle.ranks[lowest], kind="stable")]
    return _Batch(list(zip(idle.slots[lowest].tolist(), idle.versions[lowest].tolist(), strict=True)), tier > 0)
