"""Learns how many hits a block can expect for each tick that it stays, given its class and its age.

This is its hit density, as in LHD. The history shows returns of evicted blocks too, so what is learnt does not depend
on what the pool kept. When more sessions take turns than fit, a block's density rises as its turn nears. The newest
then go first, and the other sessions stay whole, where LRU would evict each just before it returns.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..index.table import Field, Table
from . import history

# A block's class follows from the last two gaps between the requests for it, each against the pool's usual gap.
FIRST_REQUEST = 0
SECOND_REQUEST = 1
NUM_GAPS = 9  # In steps of half an octave.
USUAL_GAP = 6
NUM_CLASSES = 2 + 2 * NUM_GAPS
CLASS_MASK = 31
NUM_AGES = 20  # Each bucket of ages is twice as wide as the one before.

WINDOW_REQUESTS = 2000  # Counts fade by a factor of e over so many.
UPDATE_REQUESTS = 32
PRIOR_REQUESTS = 20  # A class is taken to be like all the others until it has had about so many.
QUIET_REQUESTS = 200  # A pool that has evicted nothing for so long is large enough.
SAMPLED_BUCKETS = 512  # Of the history.
CAPACITY_RATIOS = (0.25, 0.5, 1, 2, 4)
OWN_SIZE = CAPACITY_RATIOS.index(1)

# Where density knows no better than LRU, its noise costs a few percent. So it is used only while it leads. The lead is
# in whole requests that only one of them hits. It is capped, so that LRU can catch up soon after the traffic changes.
LEAD_TO_START = 8
LEAD_TO_GO_ON = 4
MAX_LEAD = 16
HANDICAP = 0.2

Floats = NDArray[np.float64]

_SIZES = len(CAPACITY_RATIOS)
_COUNTS = [
    ("returns", "<f4", (NUM_CLASSES, NUM_AGES)),  # Blocks that were requested again, at each age.
    ("uses", "<f4", (NUM_CLASSES,)),  # Blocks that were given each class.
    ("asked_returns", "<f4", (NUM_AGES,)),  # Those of the returns that the engine's own cache did not have.
]
_RECENT = [
    ("asked_tokens", "<f4", (1,)),
    ("hit_tokens", "<f4", (1,)),
    ("lru_tokens", "<f4", (_SIZES,)),  # What each order would have hit at each capacity.
    ("density_tokens", "<f4", (_SIZES,)),
    ("known_tokens", "<f4", (1,)),  # What would have hit if the pool held all that the history knows.
]
_ESTIMATES = [
    ("all_requests", "<f4", (1,)),
    ("new_requests", "<f4", (1,)),  # Since the last update.
    ("sized_requests", "<f4", (1,)),  # Since the capacity last changed.
    ("quiet_requests", "<f4", (1,)),  # Since the last eviction.
    ("seen_evictions", "<f4", (1,)),  # The low bits of the pool's count.
    ("request_blocks", "<f4", (1,)),
    ("block_bytes", "<f4", (1,)),
    ("gap_samples", "<f4", (1,)),
    ("log_gap", "<f4", (1,)),
    ("lead", "<f4", (1,)),
    ("is_leading", "<f4", (1,)),
    ("evicted_seconds", "<f4", (1,)),  # How long ago the last victims were last used.
    ("lru_ages", "<f4", (_SIZES,)),  # How long LRU keeps a block at each capacity.
    ("partly_held", "<f4", (_SIZES,)),  # The share that is held of the blocks whose density is just at the limit.
]
# For each class and capacity: the first bucket of ages that is not wholly held, and the first that is not held at all.
_HELD = [("held_ages", "u1", (NUM_CLASSES, _SIZES, 2))]
STATE = np.dtype([*_COUNTS, *_RECENT, *_ESTIMATES, *_HELD])

_EDGES = 2.0 ** np.arange(NUM_AGES + 1) - 1
_NOT_LATER = np.tri(NUM_AGES, k=-1, dtype=np.bool_)


class Sizing(NamedTuple):
    """What the pool has hit of late, and what it would have hit with other capacities."""

    num_requests: int
    hit_rate: float
    hit_rates: list[float]  # By CAPACITY_RATIOS.
    best_hit_rate: float  # With about eight times the capacity.


def next_class(old_class: int, age: int, log_gap: float) -> int:
    if old_class == FIRST_REQUEST:
        return SECOND_REQUEST
    gap = min(max(math.floor(2 * (math.log2(age + 1) - log_gap)) + USUAL_GAP, 0), NUM_GAPS - 1)
    gap_before = gap if old_class == SECOND_REQUEST else (old_class - 2) // 2
    return 2 + 2 * gap + (gap_before >= USUAL_GAP)


class HitDensity:
    """One process's view of what all have learnt."""

    def __init__(self, table: Table, memory: NDArray[np.uint8]) -> None:
        self._table = table
        self._memory = memory
        self._floats = memory[: _offset("held_ages")].view(np.float32)
        state = memory.view(STATE)[0]
        self._arrays: dict[str, NDArray[np.float32]] = {name: state[name] for name in STATE.names or ()}

    def __getitem__(self, name: str) -> float:
        return float(self._arrays[name].item(0))

    def check(self) -> None:
        """Start again if something has overwritten the state. Call this before reading it."""
        if not self._is_intact():
            self.forget()

    def forget(self) -> None:
        self._memory[:] = 0

    def forget_hits(self) -> None:
        """The recent hit rates say nothing of another capacity."""
        self._memory[_offset("asked_tokens") : _offset("all_requests")] = 0
        self._arrays["sized_requests"][0] = 0

    def add(self, name: str, amount: float) -> None:
        self._arrays[name][0] += amount

    def average(self, name: str, value: float, num_samples: float) -> None:
        self._arrays[name][0] += (value - self[name]) / num_samples

    def note_request(self, num_blocks: int, block_bytes: float) -> None:
        for name in ("all_requests", "new_requests", "sized_requests", "quiet_requests"):
            self.add(name, 1)
        num_samples = min(self["all_requests"], 64)
        self.average("request_blocks", num_blocks, num_samples)
        self.average("block_bytes", block_bytes, max(num_samples * self["request_blocks"] / num_blocks, 1))

    def note_hits(self, asked_tokens: int, hit_tokens: int) -> None:
        self.add("asked_tokens", asked_tokens)
        self.add("hit_tokens", hit_tokens)

    def note_gap(self, age: int) -> None:
        self.add("gap_samples", 1)
        self.average("log_gap", math.log2(age + 1), min(self["gap_samples"], 128))

    def note_use(self, block_class: int, num_blocks: int) -> None:
        self._arrays["uses"][block_class] += num_blocks

    def note_return(self, old_class: int, age: int, num_blocks: int, num_asked: int, block_tokens: int) -> float:
        """Count some blocks of a request. Return how many more of them density would hit than LRU."""
        arrays = self._arrays
        bucket = min((age + 1).bit_length(), NUM_AGES) - 1
        arrays["returns"][old_class, bucket] += num_blocks
        if not num_asked:
            return 0
        arrays["asked_returns"][bucket] += num_asked
        limits = zip(arrays["held_ages"][old_class].tolist(), arrays["partly_held"].tolist(), strict=True)
        by_density = [1 if bucket < whole else min(share, 1) * (bucket < some) for (whole, some), share in limits]
        by_lru = [age < lru_age for lru_age in arrays["lru_ages"].tolist()]
        if not self["lru_ages"]:  # Nothing is known before the first update.
            by_density = by_lru = [True] * _SIZES
        # A block that was last used before a resize may have been evicted for the old capacity.
        is_from_before = self["sized_requests"] < min(age, self["all_requests"])
        num_tokens = 0 if is_from_before else num_asked * block_tokens
        arrays["density_tokens"] += [num_tokens * each for each in by_density]
        arrays["lru_tokens"] += [num_tokens * each for each in by_lru]
        self.add("known_tokens", num_tokens)
        return float(num_asked * (by_density[OWN_SIZE] - by_lru[OWN_SIZE]))

    def note_lead(self, num_blocks: float, *, is_whole_hit: bool) -> None:
        if is_whole_hit and not self["is_leading"]:
            num_blocks = min(num_blocks, 0)  # LRU has just hit, whatever the sample says.
        change = (num_blocks - HANDICAP * abs(num_blocks)) / max(self["request_blocks"], 1)
        lead = min(max(self["lead"] + change, 0), MAX_LEAD)
        self._arrays["lead"][0] = lead
        self._arrays["is_leading"][0] = lead > (LEAD_TO_GO_ON if self["is_leading"] else LEAD_TO_START)

    def densities(self) -> Floats:
        """Return each class's density at the start of each bucket of ages, if it is then kept for the best time."""
        returns = self._arrays["returns"].astype(np.float64)
        prior = PRIOR_REQUESTS * max(self["request_blocks"], 1)
        # At first no block can have reached the higher ages.
        elapsed = max(self["all_requests"], 1) / WINDOW_REQUESTS
        middles = (_EDGES[:-1] + _EDGES[1:]) / 2 / WINDOW_REQUESTS
        seen = self._arrays["uses"][:, None] * np.expm1(np.minimum(middles - elapsed, 0)) / math.expm1(-elapsed)
        # With nothing known, every bucket is as likely, which orders blocks as LRU does.
        overall = (returns.sum(axis=0) + prior / 4 / NUM_AGES) / (seen.sum(axis=0) + prior / 2)
        odds = (returns + prior * overall) / (seen + prior)
        # Some blocks never return, whatever the counts say.
        staying = np.maximum(odds.sum(axis=1, keepdims=True) / 0.97, 1) - odds.cumsum(axis=1) + odds / 2
        # A return that the engine's own cache serves is no hit of ours.
        asked_shares = (self._arrays["asked_returns"] + prior / 16) / (returns.sum(axis=0) + prior / 16)
        hits = _sums_from_each_age(odds * asked_shares)
        ticks = _sums_from_each_age(staying * np.diff(_EDGES))
        return np.asarray((hits / np.maximum(ticks, 1e-9)).max(axis=2))

    def update_if_due(self) -> None:
        """Let the counts fade, and work out from a sample of the history what each order holds at each capacity."""
        # A new or resized pool changes fast.
        if self["new_requests"] < min(2 + self["sized_requests"] / 8, UPDATE_REQUESTS):
            return
        self.check()
        self._floats[: _offset("all_requests") // 4] *= math.exp(-self["new_requests"] / WINDOW_REQUESTS)
        self._arrays["new_requests"][0] = 0
        table = self._table
        rows = table.rows
        clock = table.header[Field.CLOCK]
        num_evictions = table.header[Field.EVICTIONS] % (1 << 24)
        if num_evictions != self["seen_evictions"]:
            self._arrays["seen_evictions"][0] = num_evictions
            self._arrays["quiet_requests"][0] = 0
        num_buckets = min(rows.count, SAMPLED_BUCKETS)
        start = clock // UPDATE_REQUESTS * num_buckets % rows.count
        entries = rows.history[start : start + num_buckets].ravel().view(np.int64)
        entries = entries[(entries != 0) & (entries >> history.MARK_SHIFT & 255 != history.NOTE)]
        ages = history.signed(clock + 1 - entries).clip(1)
        classes = np.minimum(entries >> history.MARK_SHIFT & CLASS_MASK, NUM_CLASSES - 1)
        # A block is still there only if it was worth keeping at every earlier age too.
        floors = np.minimum.accumulate(self.densities(), axis=1)
        sampled = np.append(floors[classes, np.minimum(np.log2(ages + 1).astype(np.intp), NUM_AGES - 1)], 0)
        room = (table.capacity - table.bookkeeping_bytes) / max(self["block_bytes"], 1) * num_buckets / rows.count
        places = (np.array(CAPACITY_RATIOS) * room).clip(0, len(ages)).astype(np.intp)
        # Where all fit, LRU keeps a block for longer than the oldest has been there.
        self._arrays["lru_ages"][:] = np.append(np.sort(ages), ages.max(initial=0) + 2 * UPDATE_REQUESTS)[places]
        limits = np.sort(sampled)[::-1][places]
        num_above = (sampled[:, None] > limits).sum(axis=0)
        self._arrays["partly_held"][:] = (places - num_above) / (sampled[:, None] == limits).sum(axis=0)
        self._arrays["held_ages"][..., 0] = (floors[..., None] > limits).sum(axis=1)
        self._arrays["held_ages"][..., 1] = (floors[..., None] >= limits).sum(axis=1)

    def evicted_seconds(self) -> float | None:
        """Return how long ago the last victims were last used."""
        return round(self["evicted_seconds"], 1) if self._is_intact() and self["evicted_seconds"] else None

    def lru_age(self) -> int:
        """Return for about how many ticks the pool would keep a block under LRU."""
        return int(max(0, min(1 << 24, self._arrays["lru_ages"].item(OWN_SIZE))))

    def sizing(self) -> Sizing | None:
        """The estimates for other capacities are moved by as much as the one for this capacity is off."""
        asked = self["asked_tokens"]
        if not (asked > 0 and self._is_intact()):
            return None
        hit_rate = min(self["hit_tokens"] / asked, 1)
        estimates = np.maximum(self._arrays["lru_tokens"], self._arrays["density_tokens"]).astype(np.float64) / asked
        best = min(max(self["known_tokens"] / asked, hit_rate), 1)
        if self["quiet_requests"] >= QUIET_REQUESTS:
            best = hit_rate
        own = estimates[OWN_SIZE]
        rates = np.interp(estimates, [0, own, max(best, own + 1e-9)], [0, hit_rate, best])
        rates[OWN_SIZE] = hit_rate
        num_requests = int(min(self["sized_requests"], WINDOW_REQUESTS))
        return Sizing(num_requests, hit_rate, np.maximum.accumulate(rates).tolist(), best)

    def _is_intact(self) -> bool:
        # Read as unsigned integers, the floats from 0 to 2e18 come before all others, and before NaN.
        return bool(self._floats.view(np.uint32).max() < 0x5E000000)


def _offset(name: str) -> int:
    return int(STATE.fields[name][1])  # type: ignore[index]


def _sums_from_each_age(values: Floats) -> Floats:
    """Return, for each class, the sum of its values from each bucket to each later one."""
    return np.where(_NOT_LATER, 0, values[:, None, :]).cumsum(axis=2)
