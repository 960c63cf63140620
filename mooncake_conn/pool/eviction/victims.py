"""Chooses the slots to evict, at a cost that does not grow with the table."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..index.steps import steps
from ..index.table import MAX_TICK, NO_OWNER, Field, Integers
from .cohorts import Cohorts, find_cohorts
from .policy import HIGHEST_DEAD_RANK, RANKS_PER_TIER, Policy
from .shares import Shares

WINDOW_ROWS = 1 << 15  # The most rows that one refill of the queue reads, beside its sample.
SAMPLE_ROWS = 1 << 12
BATCH_SHARE = 64  # A batch is from the lowest one in so many of the pool's slots.
MIN_BATCH = 8
MAX_BATCH = 2048
SPARED = (1 << 63) - 1  # The rank of a block that the writer may not evict.

Candidate = tuple[int, int]
"""A slot to evict, and its row's `version` when it was chosen."""


_Ranked = tuple[int, int, int]  # A candidate behind its rank. The lowest goes first.


class Victims:
    """This process's queue of slots to evict, which is refilled in batches.

    A small table is read whole. In a large one, a sample of the rows tells how low a rank must be,
    and in which window of rows to look.
    """

    def __init__(self, policy: Policy, size: int = 0) -> None:
        """With a `size`, only slots of that size are victims."""
        self._size = size
        self._table = policy.table
        self._policy = policy
        self._queue: deque[Candidate] = deque()
        self._num_samples = 0

    def put_first(self, free_slot: int) -> None:
        self._queue.appendleft((free_slot, 0))

    def queued(self) -> list[Candidate]:
        return list(self._queue)

    def start_over(self) -> None:
        """Choose again at the next write, since some candidates were taken and not evicted."""
        self._queue.clear()

    def candidates(
        self, tick: int, num_wanted: int = 1, writer: int = NO_OWNER, taken: list[Candidate] | None = None
    ) -> Iterator[Candidate]:
        """Yield slots with the version that each was chosen at, lowest first, and no such pair twice.

        None is within the share of another tenant than `writer`, or in `taken`, which the caller may add to.
        """
        taken = [] if taken is None else taken
        queue = self._queue
        while True:
            try:
                candidate = queue.popleft()
            except IndexError:
                rows = self._table.rows
                taken[:] = [(slot, version) for slot, version in taken if rows.version(slot) == version]
                lowest = self._lowest(tick, {slot for slot, _ in taken}, num_wanted, writer)
                if not lowest:
                    return
                tier = lowest[0][0] // RANKS_PER_TIER
                batch = [(slot, version) for rank, slot, version in lowest if rank < (tier + 1) * RANKS_PER_TIER]
                self._note_age(batch)
                num_wanted = max(num_wanted - len(batch), 0)
                # Pinned blocks, and those within the writer's share, must not wait in the queue for a later write.
                queue = deque() if tier > 0 else self._queue
                queue.extend(batch)
            else:
                taken.append(candidate)
                yield candidate

    def spare_bytes(self, share: float) -> Counter[int]:
        """Estimate for each size of slot its bytes among those that go first: the empty ones, and at least a share."""
        sample = self._next_sample()
        idle = self._idle(sample, MAX_TICK)
        ranking = _Ranking(self._policy, Shares(self._policy, sample, NO_OWNER), set())
        sizes = self._table.rows.size
        lacking_bytes = share * self._table.header[Field.CHARGED]
        spare: Counter[int] = Counter()
        for rank, slot, _ in ranking.lowest(idle, max(len(idle.slots), 1), RANKS_PER_TIER - 1):
            if lacking_bytes <= 0 and rank > HIGHEST_DEAD_RANK:
                break
            spare[sizes.item(slot)] += sizes.item(slot) * sample.step
            lacking_bytes -= sizes.item(slot) * sample.step
        return spare

    def _next_sample(self) -> range:
        # An odd stride meets the parts of all ranks, and each sample starts at another row.
        num_rows = self._table.rows.count
        stride = num_rows // SAMPLE_ROWS | 1
        self._num_samples += 1
        return range(self._num_samples % stride, num_rows, stride)

    def _note_age(self, batch: list[Candidate]) -> None:
        slot, version = batch[len(batch) // 2]
        if version > 0:  # Otherwise the slot is free.
            seconds = max(time.time() - self._table.rows.used.item(slot), 0)
            self._policy.density.average(
                "evicted_seconds", seconds, 8 if self._policy.density["evicted_seconds"] else 1
            )

    def _lowest(self, tick: int, refused: set[int], num_wanted: int, writer: int) -> list[_Ranked]:
        num_rows = self._table.rows.count
        sample = self._next_sample()
        ranking = _Ranking(self._policy, Shares(self._policy, sample, writer), refused)
        num_wanted = min(num_wanted, MAX_BATCH)
        if num_rows > WINDOW_ROWS:
            idle = self._idle(sample, tick)
            sampled = ranking.lowest(idle, max(len(idle.slots) // BATCH_SHARE, num_wanted // sample.step) + 1)
            if sampled:
                start = sampled[0][1] // WINDOW_ROWS * WINDOW_ROWS
                lowest = ranking.lowest(self._idle(range(start, start + WINDOW_ROWS), tick), MAX_BATCH, sampled[-1][0])
                if lowest:
                    return lowest
        # Where a sample finds nothing, so few slots are idle that their order matters little.
        for start in range(0, num_rows, WINDOW_ROWS):
            idle = self._idle(range(start, min(start + WINDOW_ROWS, num_rows)), tick)
            lowest = ranking.lowest(idle, max(len(idle.slots) // BATCH_SHARE, MIN_BATCH, num_wanted))
            if lowest:
                return lowest
        return []

    def _idle(self, span: range, tick: int) -> Cohorts:
        """Return the idle ones of some rows, and mend what reading them has shown to be wrong."""
        table = self._table
        idle = find_cohorts(table.rows, span, tick, self._size)
        is_miscounted = len(span) == table.rows.count and idle.charged_bytes != table.header[Field.CHARGED]
        if is_miscounted or idle.latest_tick >= MAX_TICK:
            table.check_rows()
        if table.header[Field.CLOCK] < idle.latest_tick < MAX_TICK:
            # A process that was stopped while it advanced the clock has set it back.
            table.header[Field.CLOCK] = idle.latest_tick
        return idle


class _Ranking(NamedTuple):
    policy: Policy
    shares: Shares
    refused: set[int]

    def lowest(self, idle: Cohorts, count: int, highest_rank: int = SPARED - 1) -> list[_Ranked]:
        """Return the lowest of some rows in order. Only the cohorts that may have one of them are ranked whole."""
        leader_ranks = [rank for step in steps(len(idle.leaders)) for rank in self._rank(idle.leaders[step])[0]]
        waiting = sorted(range(len(leader_ranks)), key=leader_ranks.__getitem__, reverse=True)
        lowest: list[_Ranked] = []
        while True:
            limit = lowest[-1][0] - 1 if len(lowest) == count else highest_rank
            members: list[int] = []
            while waiting and leader_ranks[waiting[-1]] <= limit and len(members) < count:
                members += [slot for slot in idle.members(waiting.pop()) if slot not in self.refused]
            if not members:
                return lowest
            for step in steps(len(members)):
                ranks, versions = self._rank(np.array(members[step]))
                lowest += [each for each in zip(ranks, members[step], versions, strict=True) if each[0] <= limit]
            lowest.sort()
            del lowest[count:]

    def _rank(self, slots: Integers) -> tuple[list[int], list[int]]:
        """Return some rows' ranks and versions."""
        rows = self.policy.table.rows
        priorities = rows.priority[slots]
        ticks = rows.tick[slots]
        ranks, may_evict = self.shares.adjust(slots, self.policy.ranks(priorities, ticks))
        return np.where(may_evict, ranks, SPARED).tolist(), (priorities ^ ticks).tolist()
