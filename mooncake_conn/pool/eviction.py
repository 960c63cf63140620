"""Which block goes first: the least recently used, with a bonus for blocks that requests come back to.

Time is a logical clock, so that a replay at full speed behaves like the real thing.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .table import Field, Integers, Keys, Table, hash_keys, namespace_key

POSITION_BITS = 20
MAX_CHAIN_BLOCKS = 1 << POSITION_BITS
MAX_COUNT = 8
GAP_SCALE = 256  # The mean gap is stored in fixed point.
GAP_WINDOW = 64  # Samples that the running mean spans.
ODDS_WINDOW = 1 << 17  # Requests for a block that the odds of a return span.

# An entry of the history: 28 bits of the key, 4 of the count, and the low 32 of the clock at the last request.
_TAG_SHIFT, _COUNT_SHIFT, _CLOCK_MASK = 36, 32, (1 << 32) - 1


class Priorities(NamedTuple):
    """The rank of some blocks in the order of eviction. Writing them evicts nothing that was used since `tick`."""

    tick: int
    stamps: Sequence[int]

    def within(self, span: slice) -> "Priorities":
        return Priorities(self.tick, self.stamps[span])


class Chain:
    """One request's blocks, first block first. All parts of one position get the same stamp."""

    def __init__(self, model: bytes) -> None:
        self.keys: Keys = np.empty(0, np.uint64)
        self._model_key = namespace_key(model)
        self._weights = np.empty(0)
        self._tick = 0
        self._stamps: Integers = np.empty(0, np.int64)

    def follow(self, hashes: Sequence[bytes]) -> None:
        """Catch up with a request's hashes, which only ever grow."""
        if len(hashes) > len(self.keys):
            self.keys = np.concatenate([self.keys, hash_keys(hashes[len(self.keys) : MAX_CHAIN_BLOCKS])])

    def use(self, table: Table, *, is_request: bool = True) -> None:
        """Advance the clock and work out new stamps. A request counts once for each block, however often it calls."""
        header = table.header
        header[Field.CLOCK] = self._tick = header[Field.CLOCK] + 1
        num_known = len(self._weights)
        if num_known < len(self.keys):
            keys = self.keys[num_known:] ^ self._model_key
            counts = _count(table, keys, self._tick, record=is_request, sample_gap=is_request and not num_known)
            # A block is worth no less than any after it, even if the history has lost it.
            self._weights = np.maximum.accumulate(np.concatenate([self._weights, np.log2(counts)])[::-1])[::-1]
        due = self._tick + (self._weights * _bonus_ticks(table)).astype(np.int64)
        self._stamps = (due << POSITION_BITS) - np.arange(len(due))

    def refresh(self, table: Table, namespace: bytes, positions: slice = slice(None)) -> Integers:
        """Stamp those of the blocks that are present, and return each one's slot or -1."""
        rows = table.rows
        slots = rows.find(self.keys[positions] ^ namespace_key(namespace))
        present = slots >= 0
        found = slots[present]
        rows.stamp[found] = np.maximum(rows.stamp[found], self._stamps[positions][present])
        rows.tick[found] = self._tick
        return slots

    def priorities(self, positions: slice | Sequence[int] = slice(None)) -> Priorities:
        return Priorities(self._tick, self._stamps[positions].tolist())


def _count(table: Table, keys: Keys, tick: int, *, record: bool, sample_gap: bool) -> Integers:
    """Return how many requests have had each block, this one included. The history outlives eviction."""
    rows = table.rows
    buckets, each = rows.buckets(keys), np.arange(len(keys))
    entries, tags = rows.history[buckets], keys >> _TAG_SHIFT
    ages = (tick - (entries & _CLOCK_MASK).astype(np.int64)) & _CLOCK_MASK
    matches = entries >> _TAG_SHIFT == tags[:, None]
    # The key's own entry, else one that is empty or the oldest. The jitter parts keys that meet in one bucket.
    jitter = (tags.astype(np.int64)[:, None] + np.arange(entries.shape[1])) % entries.shape[1]
    ways = np.where(matches, 1 << 40, ages * 8 + jitter).argmax(axis=1)
    known = matches[each, ways]
    seen = np.where(known, (entries[each, ways] >> _COUNT_SHIFT & 15).astype(np.int64), 0)
    counts: Integers = np.clip(seen + record, 1, MAX_COUNT)
    if record:
        rows.history[buckets, ways] = tags << _TAG_SHIFT | counts.astype(np.uint64) << _COUNT_SHIFT | tick & _CLOCK_MASK
        _tally(table, counts)
    if sample_gap and known.any():
        last = int(np.flatnonzero(known)[-1])
        # Only a conversation's next turn tells the gap. A shared system prompt comes back much sooner.
        if last >= 1 and 2 * (last + 1) >= len(keys):
            _sample_gap(table, int(ages[last, ways[last]]))
    return counts


def _tally(table: Table, counts: Integers) -> None:
    tallies = np.asarray(table.header[Field.FIRST_REQUESTS : Field.THIRD_REQUESTS + 1])
    updated = tallies + np.bincount(counts, minlength=4)[1:4]
    tallies[:] = updated // 2 if updated.sum() > ODDS_WINDOW else updated


def _bonus_ticks(table: Table) -> float:
    """What a doubling of a block's count is worth.

    A block that has not come back after a time t keeps odds of about exp(-t / gap) of its first ones. So odds that are
    r times as good are worth gap * ln(r). Where a return says nothing of the next, that is zero, which is plain LRU.
    """
    first, second, third = (max(each, 0) + 1 for each in table.header[Field.FIRST_REQUESTS : Field.THIRD_REQUESTS + 1])
    odds_ratio = (third / max(second - third, 1)) / (second / max(first - second, 1))
    return table.header[Field.GAP] / GAP_SCALE * min(max(math.log(odds_ratio), 0), 1)


def _sample_gap(table: Table, gap: int) -> None:
    if gap < 1 << 31:  # Otherwise another process's later tick was read.
        table.header[Field.GAP] += (gap * GAP_SCALE - table.header[Field.GAP]) // GAP_WINDOW


class Victims:
    """This process's queue of slots to evict. It is refilled in batches, since a refill reads the whole table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._queue: deque[tuple[int, int]] = deque()

    def put_first(self, free_slot: int) -> None:
        self._queue.appendleft((free_slot, 0))

    def candidates(self, tick: int) -> Iterator[tuple[int, int]]:
        """Yield slots with the stamp that each was chosen for, lowest first, and no such pair twice."""
        offered: set[tuple[int, int]] = set()
        while True:
            try:
                candidate = self._queue.popleft()
            except IndexError:
                batch = [pair for pair in self._lowest(tick, len(offered)) if pair not in offered]
                if not batch:
                    return
                self._queue = deque(batch)
            else:
                offered.add(candidate)
                yield candidate

    def _lowest(self, tick: int, num_extra: int) -> list[tuple[int, int]]:
        table = self._table
        table.check_rows()
        rows = table.rows
        ticks = rows.tick.copy()
        # A process that was stopped while it advanced the clock may have set it back.
        table.header[Field.CLOCK] = max(table.header[Field.CLOCK], int(ticks.max()))
        slots = np.flatnonzero((rows.size > 0) & (ticks < tick) & ((rows.is_record == 0) | (rows.key == 0)))
        stamps = rows.stamp[slots]
        count = max(len(slots) // 64, 8) + num_extra
        lowest = np.argpartition(stamps, count)[:count] if count < len(slots) else np.arange(len(slots))
        lowest = lowest[np.argsort(stamps[lowest], kind="stable")]
        return list(zip(slots[lowest].tolist(), stamps[lowest].tolist(), strict=True))
