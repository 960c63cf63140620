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
_TAG_SHIFT = 36
_COUNT_SHIFT = 32
_COUNT_MASK = 15
_CLOCK_MASK = (1 << 32) - 1

Candidate = tuple[int, int]
"""A slot to evict, and the stamp that it had when it was chosen."""


class Priorities(NamedTuple):
    """The rank of some blocks in the order of eviction.

    Writing them evicts nothing that was used since `tick`.
    """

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
        """Add the keys of the hashes that a request has gained since the last call."""
        if len(hashes) > len(self.keys):
            self.keys = np.concatenate([self.keys, hash_keys(hashes[len(self.keys) : MAX_CHAIN_BLOCKS])])

    def use(self, table: Table, *, is_request: bool = True) -> None:
        """Advance the clock and work out new stamps.

        A request counts once for each block, however often it calls.
        """
        header = table.header
        self._tick = header[Field.CLOCK] + 1
        header[Field.CLOCK] = self._tick
        num_known = len(self._weights)
        if num_known < len(self.keys):
            keys = self.keys[num_known:] ^ self._model_key
            is_new_request = is_request and not num_known
            counts = _count(table, keys, self._tick, record=is_request, sample_gap=is_new_request)
            weights = np.concatenate([self._weights, np.log2(counts)])
            # A block is worth no less than any after it, even if the history has lost it.
            self._weights = np.maximum.accumulate(weights[::-1])[::-1]
        due = self._tick + (self._weights * _bonus_ticks(table)).astype(np.int64)
        # Subtracting the position evicts a chain's tail before its head.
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
    """Return how many requests have had each block, this one included.

    The history outlives eviction.
    """
    rows = table.rows
    buckets = rows.buckets(keys)
    entries = rows.history[buckets]
    tags = keys >> _TAG_SHIFT
    ages = (tick - (entries & _CLOCK_MASK).astype(np.int64)) & _CLOCK_MASK
    matches = (entries >> _TAG_SHIFT) == tags[:, None]

    # Choose the key's own entry, or else the oldest in its bucket. The jitter breaks ties,
    # so that new keys in one bucket do not all choose the same empty entry.
    num_ways = entries.shape[1]
    jitter = (tags.astype(np.int64)[:, None] + np.arange(num_ways)) % num_ways
    ways = np.where(matches, 1 << 40, ages * 8 + jitter).argmax(axis=1)
    chosen = (np.arange(len(keys)), ways)

    known = matches[chosen]
    stored_counts = (entries[chosen] >> _COUNT_SHIFT) & _COUNT_MASK
    seen = np.where(known, stored_counts.astype(np.int64), 0)
    counts: Integers = np.clip(seen + record, 1, MAX_COUNT)
    if record:
        count_bits = counts.astype(np.uint64) << _COUNT_SHIFT
        rows.history[buckets, ways] = (tags << _TAG_SHIFT) | count_bits | (tick & _CLOCK_MASK)
        _tally(table, counts)
    if sample_gap and known.any():
        last = int(np.flatnonzero(known)[-1])
        # Only a conversation's next turn tells the gap. A shared system prompt comes back much sooner.
        if last >= 1 and 2 * (last + 1) >= len(keys):
            _sample_gap(table, int(ages[last, ways[last]]))
    return counts


def _tally(table: Table, counts: Integers) -> None:
    """Count first, second and third requests. Halving the tallies lets old requests fade."""
    tallies = np.asarray(table.header[Field.FIRST_REQUESTS : Field.THIRD_REQUESTS + 1])
    updated = tallies + np.bincount(counts, minlength=4)[1:4]
    tallies[:] = updated // 2 if updated.sum() > ODDS_WINDOW else updated


def _bonus_ticks(table: Table) -> float:
    """Return how many ticks longer a block stays for each doubling of its count.

    The odds that a block is requested again fall by about exp(-t / gap) while it is idle for a time
    t. So a block whose odds start r times as high is worth keeping gap * ln(r) longer. If one
    return does not make the next more likely, the bonus is zero, which is plain LRU.
    """
    tallies = table.header[Field.FIRST_REQUESTS : Field.THIRD_REQUESTS + 1]
    first, second, third = (max(tally, 0) + 1 for tally in tallies)
    odds_of_second = second / max(first - second, 1)
    odds_of_third = third / max(second - third, 1)
    log_ratio = math.log(odds_of_third / odds_of_second)
    mean_gap = table.header[Field.GAP] / GAP_SCALE
    return mean_gap * min(max(log_ratio, 0), 1)


def _sample_gap(table: Table, gap: int) -> None:
    # A huge gap is a negative one that wrapped: another process recorded a later tick than ours.
    if gap < 1 << 31:
        table.header[Field.GAP] += (gap * GAP_SCALE - table.header[Field.GAP]) // GAP_WINDOW


class Victims:
    """This process's queue of slots to evict.

    It is refilled in batches, since a refill reads the whole table.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._queue: deque[Candidate] = deque()

    def put_first(self, free_slot: int) -> None:
        self._queue.appendleft((free_slot, 0))

    def candidates(self, tick: int) -> Iterator[Candidate]:
        """Yield slots with the stamp that each was chosen for, lowest first, and no such pair twice."""
        offered: set[Candidate] = set()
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

    def _lowest(self, tick: int, num_extra: int) -> list[Candidate]:
        table = self._table
        table.check_rows()
        rows = table.rows
        ticks = rows.tick.copy()
        # A process that was stopped while it advanced the clock may have set it back.
        table.header[Field.CLOCK] = max(table.header[Field.CLOCK], int(ticks.max()))
        holds_record = (rows.is_record != 0) & (rows.key != 0)
        slots = np.flatnonzero((rows.size > 0) & (ticks < tick) & ~holds_record)
        stamps = rows.stamp[slots]
        count = max(len(slots) // 64, 8) + num_extra
        lowest = np.argpartition(stamps, count)[:count] if count < len(slots) else np.arange(len(slots))
        lowest = lowest[np.argsort(stamps[lowest], kind="stable")]
        return list(zip(slots[lowest].tolist(), stamps[lowest].tolist(), strict=True))
