"""Miniature caches that follow a sample of the blocks, under two orders of eviction and at five sizes.

Under either order a block's rank changes only when it is used. So a cache of any size holds a block
if the blocks that rank above it fit, and one list of entries answers for all ten caches.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

CAPACITY_RATIOS = (0.25, 0.5, 1, 2, 4)
OWN_SIZE = CAPACITY_RATIOS.index(1)
ALL_KEYS = (1 << 64) - 1
# The caches move in steps of this share of the pool. An order keeps a lead of one step at most, so
# a long success does not delay the change when the workload turns against it.
STEP = 1 / 32
WINDOW_TURNOVERS = 32  # The tallies are halved when the pool has been written over so many times.

ENTRY = np.dtype(
    [
        ("key", "<u8"),
        ("recency", "<i8"),  # The stamp without its bonus.
        ("stamp", "<i8"),
        ("size", "<f4"),  # The bytes of all its parts.
    ]
)
USE = np.dtype([("entry", ENTRY), ("tokens", "<f4")])  # The tokens that it asked the pool for, or zero.
TALLIES = np.dtype(
    [
        ("threshold", "<u8"),  # The sample is the keys below this.
        ("requests", "<f8"),
        ("asked_tokens", "<f8"),
        ("block_tokens", "<f8"),  # Those of the asked tokens that are in full blocks.
        ("turnovers", "<f8"),  # The bytes that the pool had to take in, over its size.
        ("missed_tokens", "<f8", len(CAPACITY_RATIOS)),
        ("leads", "<f8", len(CAPACITY_RATIOS)),  # What the bonus hit beyond LRU, over the cache's size.
    ]
)

Entries = NDArray[np.void]
Floats = NDArray[np.float64]


@dataclass
class Batch:
    """What one process has seen since it last updated the caches."""

    uses: bytearray = field(default_factory=bytearray)  # Of the sampled blocks.
    num_requests: int = 0
    asked_tokens: int = 0
    block_tokens: int = 0
    num_bytes: float = 0  # Of all blocks that were used, sampled or not.


class ShadowCaches:
    def __init__(self, content: bytes = b"") -> None:
        self.tallies = np.zeros(1, TALLIES)[0]
        self.tallies["threshold"] = ALL_KEYS
        self.entries: Entries = np.empty(0, ENTRY)  # In the order of their keys.
        if content:
            self.tallies = np.frombuffer(content, TALLIES, 1).copy()[0]
            self.entries = np.frombuffer(content, ENTRY, offset=TALLIES.itemsize)

    def to_bytes(self) -> bytes:
        return bytes(self.tallies.tobytes() + self.entries.tobytes())

    @property
    def threshold(self) -> int:
        return int(self.tallies["threshold"])

    @property
    def num_requests(self) -> int:
        return int(self.tallies["requests"])

    @property
    def has_filled(self) -> bool:
        return bool(self.tallies["turnovers"] >= 1)

    @property
    def prefers_bonus(self) -> bool:
        return bool(self.tallies["leads"][OWN_SIZE] > 0)

    def hit_rates(self) -> list[float]:
        """Return the share of the asked tokens that would have hit at each of the sizes.

        Only the misses are estimated. Hits crowd on a few blocks, which a sample has by luck or not.
        """
        hit_tokens = self.tallies["block_tokens"] - self.tallies["missed_tokens"]
        return list(np.clip(hit_tokens / max(self.tallies["asked_tokens"], 1), 0, 1).tolist())

    def update(self, batch: Batch, room_bytes: int, max_entries: int) -> None:
        """Run a batch through the caches. The pool has `room_bytes` for blocks."""
        self.tallies["requests"] += batch.num_requests
        self.tallies["asked_tokens"] += batch.asked_tokens
        self.tallies["block_tokens"] += batch.block_tokens
        if not batch.uses:
            return
        uses = np.frombuffer(bytes(batch.uses), USE)
        keys = uses["entry"]["key"]
        order = np.argsort(keys, kind="stable")
        uses = uses.take(order[keys[order] < self.tallies["threshold"]])
        sample_bytes = room_bytes * self.threshold / ALL_KEYS
        depths = self._depths() / sample_bytes
        self._count(uses["entry"], uses["tokens"].astype(np.float64), depths, sample_bytes)
        kept = self.entries.take(np.flatnonzero(depths.min(axis=0)[:-1] <= CAPACITY_RATIOS[-1]))
        self.entries = _merged(kept, uses["entry"])
        if len(self.entries) > max_entries:
            self.tallies["threshold"] = self.entries["key"][max_entries]
            self.entries = self.entries[:max_entries]

    def _depths(self) -> Floats:
        """Return the bytes that a cache needs to hold each entry: a row for LRU, and one for the bonus.

        A last column stands for a block that has no entry.
        """
        depths = np.full((2, len(self.entries) + 1), np.inf)
        sizes = self.entries["size"].astype(np.float64)
        for row, column in zip(depths, ("recency", "stamp"), strict=True):
            order = np.argsort(-self.entries[column])
            row[order] = np.cumsum(sizes[order])
        return depths

    def _count(self, uses: Entries, tokens: Floats, depths: Floats, sample_bytes: float) -> None:
        keys = uses["key"]
        known_keys = np.append(self.entries["key"], np.uint64(ALL_KEYS))
        places = np.searchsorted(known_keys, keys)
        places[known_keys[places] != keys] = -1
        # A batch is much smaller than the smallest cache, so a block that it repeats hits.
        is_first = _starts_a_run(keys)
        misses = (depths[:, None, places] > np.array(CAPACITY_RATIOS)[:, None]) & is_first
        shares = uses["size"] / sample_bytes
        lru_tokens, bonus_tokens = misses @ tokens
        lru_shares, bonus_shares = misses @ (shares * (tokens > 0))

        tallies = self.tallies
        missed_tokens = np.where(tallies["leads"] > 0, bonus_tokens, lru_tokens)
        tallies["missed_tokens"] += missed_tokens * (ALL_KEYS / self.threshold)
        leads = tallies["leads"] + (lru_shares - bonus_shares) / CAPACITY_RATIOS
        tallies["leads"] = leads.clip(-STEP, STEP)
        tallies["turnovers"] += misses[0, OWN_SIZE] @ shares
        if tallies["turnovers"] > WINDOW_TURNOVERS:
            for name in ("asked_tokens", "block_tokens", "missed_tokens", "turnovers"):
                tallies[name] /= 2


def _starts_a_run(keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    is_first = np.ones(len(keys), np.bool_)
    is_first[1:] = keys[1:] != keys[:-1]
    return is_first


def _merged(entries: Entries, uses: Entries) -> Entries:
    """Return one entry for each key, with its highest ranks."""
    both = np.frombuffer(entries.tobytes() + uses.tobytes(), ENTRY)
    both = both.take(np.argsort(both["key"], kind="stable"))
    is_first = _starts_a_run(both["key"])
    merged = both.take(np.flatnonzero(is_first))
    repeats = np.flatnonzero(~is_first)
    owners = repeats - np.arange(1, len(repeats) + 1)
    for column in ("recency", "stamp", "size"):
        values = merged[column].copy()  # `at` is slow on a field that is not aligned.
        np.maximum.at(values, owners, both[column][repeats])
        merged[column] = values
    return merged
