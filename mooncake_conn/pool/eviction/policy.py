"""Which block goes first: the least recently used, with a bonus for blocks that requests come back to.

Time is a logical clock that counts requests, so that a replay at full speed behaves like an engine.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..index.table import MIN_SLOTS, Field, Integers, Keys, Table, hash_keys, namespace_key
from ..segments import kernel

POSITION_BITS = 20
MAX_CHAIN_BLOCKS = 1 << POSITION_BITS
RESERVED_POSITION = MAX_CHAIN_BLOCKS // 2  # Added to a block's position, it keeps its stamp under every policy.
MAX_COUNT = 8
GAP_SCALE = 256  # The mean gap is stored in fixed point.
GAP_WINDOW = 64  # Samples that the running mean spans.
ODDS_WINDOW = 1 << 17  # Requests for a block that the odds of a return span.
RENEWAL_SHARE = 1 / 32  # Of the table's rows, which are evicted before a running request is stamped again.
PROBE_STRIDE = 32  # One block in so many tells how far another request has stamped a chain.
SPARE_KEYS = 256  # A growing chain is copied once in so many blocks.

# An entry of the history: 28 bits of the key, 4 of the count, and the low 32 of the clock at the last request.
_TAG_SHIFT = 36
_COUNT_SHIFT = 32
_COUNT_MASK = 15
_CLOCK_MASK = (1 << 32) - 1


class Priorities(NamedTuple):
    """The rank of some blocks in the order of eviction.

    Writing them evicts nothing that was used since `tick`.
    """

    tick: int
    stamps: Sequence[int]

    def within(self, span: slice) -> "Priorities":
        return Priorities(self.tick, self.stamps[span])


class Ranking(NamedTuple):
    """How a chain stamps its blocks at one moment."""

    tick: int
    bonuses: Integers  # In ticks. The last is that of all later blocks.

    def stamps(self, positions: Integers) -> Integers:
        bonuses: Integers = self.bonuses[np.minimum(positions, len(self.bonuses) - 1)]
        return self.recencies(positions) + (bonuses << POSITION_BITS)

    def recencies(self, positions: Integers) -> Integers:
        """Return the stamps of plain LRU. Subtracting the position evicts a chain's tail before its head."""
        return (self.tick << POSITION_BITS) - positions


class Chain:
    """One request's blocks, first block first. All parts of one position get the same stamp.

    A block that the request gains later takes the request's tick, and so goes before all earlier
    ones. That protects the head without a touch.
    """

    def __init__(self, model: bytes) -> None:
        self.keys: Keys = np.empty(0, np.uint64)
        self._buffer = self.keys  # The keys, and room for more. A key that was written never changes.
        self._model_key = namespace_key(model)
        self._bonuses: Integers = np.zeros(1, np.int64)
        self._generation: int | None = None
        self._tick = 0
        self._num_evictions = 0  # The pool's count when the chain got its tick.

    def follow(self, hashes: Sequence[bytes]) -> None:
        """Add the keys of the hashes that a request has gained since the last call."""
        start = len(self.keys)
        stop = min(len(hashes), MAX_CHAIN_BLOCKS)
        if stop <= start:
            return
        if stop > len(self._buffer):
            self._buffer = np.empty(stop + SPARE_KEYS, np.uint64)
            self._buffer[:start] = self.keys
        self._buffer[start:stop] = hash_keys(hashes[start:stop])
        self.keys = self._buffer[:stop]

    def is_ranked(self, table: Table) -> bool:
        return self._generation == table.generation

    def use(self, table: Table, *, is_request: bool = True) -> None:
        """Advance the clock, and work out the stamps. Only the first call counts as a request for the blocks."""
        table.header[Field.CLOCK] += 1
        self.renew(table)
        if not self.is_ranked(table):
            self._generation = table.generation
            counts = _count(table, self.keys ^ self._model_key, self._tick, is_request=is_request)
            # A block is worth no less than any after it, even if the history has lost it.
            counts = np.maximum.accumulate(counts[::-1])[::-1]
            self._bonuses = np.append(np.log2(counts) * _bonus_ticks(table), 0).astype(np.int64)

    def renew(self, table: Table) -> None:
        """Take the clock's present tick. The blocks get it when they are refreshed."""
        self._tick = table.header[Field.CLOCK]
        self._num_evictions = table.header[Field.EVICTIONS]

    def has_aged(self, table: Table) -> bool:
        """Return whether so much has happened in the pool that a running request should be renewed.

        It waits for a fixed share of the pool, so renewals cost a few rows for each row that is
        written or hit, however long the requests are.
        """
        if table.header[Field.CLOCK] == self._tick:
            return False
        rows = table.rows
        if table.header[Field.EVICTIONS] - self._num_evictions > rows.count * RENEWAL_SHARE:
            return True
        # Hits push a request towards eviction too.
        ticks = rows.tick[:: rows.count // MIN_SLOTS]
        return bool(4 * np.count_nonzero(ticks > self._tick) > 3 * np.count_nonzero(ticks))

    def num_fresh(self, table: Table, namespaces: Sequence[bytes], positions: slice) -> int:
        """Return how many of the leading blocks another request has given the chain's tick and rank already.

        Requests stamp their chains from the head on, so a sample of the blocks answers for those between them.
        """
        rows = table.rows
        probes = slice(positions.start, positions.stop, positions.step * PROBE_STRIDE)
        slots = rows.find(self._part_keys(namespaces, probes))
        num_probes = len(slots) // len(namespaces)
        stamps = np.tile(self.stamps(_as_array(range(len(self.keys))[probes])), len(namespaces))
        stale = np.flatnonzero((slots < 0) | (rows.tick[slots] < self._tick) | (rows.stamp[slots] < stamps))
        if len(stale):
            num_probes = int((stale % num_probes).min())
        return max(num_probes - 1, 0) * PROBE_STRIDE

    def refresh(self, table: Table, namespace: bytes, positions: slice = slice(None)) -> Integers:
        """Stamp those of the blocks that are present, and return each one's slot or -1."""
        return self.refresh_parts(table, [namespace], positions)

    def refresh_parts(self, table: Table, namespaces: Sequence[bytes], positions: slice) -> Integers:
        """Refresh the blocks in each namespace, and return the slots of one namespace after another."""
        rows = table.rows
        slots = rows.find(self._part_keys(namespaces, positions))
        stamps = np.concatenate([self.stamps(_as_array(range(len(self.keys))[positions]))] * len(namespaces))
        present = slots >= 0
        found = slots[present]
        rows.stamp[found] = np.maximum(rows.stamp[found], stamps[present])
        # A later request may have used the block while this one ran.
        rows.tick[found] = np.maximum(rows.tick[found], self._tick)
        return slots

    def let_go(self, table: Table, namespaces: Sequence[bytes], positions: slice) -> None:
        """Age by one tick the blocks that a window has passed, so that the request's later ones can replace them."""
        rows = table.rows
        slots = rows.find(self._part_keys(namespaces, positions))
        slots = slots[slots >= 0]
        slots = slots[rows.tick[slots] == self._tick]
        rows.tick[slots] = max(self._tick - 1, 0)
        rows.stamp[slots] -= 1 << POSITION_BITS

    def ranking(self) -> Ranking:
        return Ranking(self._tick, self._bonuses)

    def stamps(self, positions: Integers) -> Integers:
        return self.ranking().stamps(positions)

    def priorities(self, positions: Sequence[int] | None = None) -> Priorities:
        chosen = np.arange(len(self.keys)) if positions is None else np.array(positions, np.int64)
        return Priorities(self._tick, self.stamps(chosen).tolist())

    def _part_keys(self, namespaces: Sequence[bytes], positions: slice) -> Keys:
        namespace_keys = np.array([namespace_key(namespace) for namespace in namespaces])
        return (namespace_keys[:, None] ^ self.keys[positions]).ravel()


def positions_of(stamps: Integers) -> Integers:
    return -stamps & (MAX_CHAIN_BLOCKS - 1)


def without_bonus(stamps: Integers, ticks: Integers) -> Integers:
    """Return the stamps that plain LRU would have given to some rows. One that is lower already stays."""
    positions = positions_of(stamps)
    plain = np.minimum(stamps, (ticks << POSITION_BITS) - positions)
    return np.where(positions >= RESERVED_POSITION, stamps, plain)


def _as_array(numbers: range) -> Integers:
    # Other numpy functions keep the GIL for up to 500 numbers, but `arange` always gives it up.
    return np.array(numbers, np.int64) if len(numbers) <= 500 else np.arange(numbers.start, numbers.stop, numbers.step)


def _count(table: Table, keys: Keys, tick: int, *, is_request: bool) -> Integers:
    """Return how many requests have had each block, this one included.

    The history outlives eviction.
    """
    rows = table.rows
    if kernel.is_native and not is_request:
        stored = np.frombuffer(kernel.native.request_counts(rows.memory, keys.tobytes()), np.int64)
        return np.asarray(np.minimum(np.maximum(stored, 1), MAX_COUNT))
    buckets = rows.buckets(keys)
    tags = keys >> np.uint64(_TAG_SHIFT)
    ways = _choose_ways(rows.history[buckets], tags, tick)
    entries = rows.history[buckets, ways]
    known = (entries >> _TAG_SHIFT) == tags
    stored_counts = (entries >> _COUNT_SHIFT) & _COUNT_MASK
    seen = np.where(known, stored_counts.astype(np.int64), 0)
    counts: Integers = np.clip(seen + is_request, 1, MAX_COUNT)
    if is_request:
        count_bits = counts.astype(np.uint64) << _COUNT_SHIFT
        rows.history[buckets, ways] = (tags << _TAG_SHIFT) | count_bits | (tick & _CLOCK_MASK)
        _tally(table, counts)
    if is_request and known.any():
        last = int(np.flatnonzero(known)[-1])
        # Only a conversation's next turn tells the gap. A shared system prompt comes back much sooner.
        if last >= 1 and 2 * (last + 1) >= len(keys):
            _sample_gap(table, (tick - entries.item(last)) & _CLOCK_MASK)
    return counts


def _choose_ways(buckets: Keys, tags: Keys, tick: int) -> Integers:
    """Return each key's own entry in its bucket of the history, or else the oldest."""
    num_ways = buckets.shape[1]
    ways = np.full(len(tags), -1)
    matches = np.flatnonzero((buckets >> _TAG_SHIFT) == tags[:, None])
    ways[matches // num_ways] = matches % num_ways
    new = np.flatnonzero(ways < 0)
    ages = (tick - buckets[new].view(np.int64)) & _CLOCK_MASK
    # The jitter breaks ties, so that new keys in one bucket do not all choose the same empty entry.
    jitter = (tags[new].view(np.int64)[:, None] + np.arange(num_ways)) & (num_ways - 1)
    ways[new] = (ages * num_ways + jitter).argmax(axis=1)
    return ways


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
