"""Remembers when each block was last requested, for about eight times as many blocks as the table has rows.

An entry has 24 bits of the block's key, a byte for its class and flags, and the low 32 bits of the clock.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from ..index.table import NUM_WAYS, Integers, Keys, Rows
from ..segments import kernel

TAG_SHIFT = 40
MARK_SHIFT = 32
CLOCK_MASK = (1 << 32) - 1
NOTE = 255  # The mark of an entry that is of no block, and only takes a tick to another process.

T = TypeVar("T", int, Integers)


def signed(ticks: T) -> T:
    """Return a difference of ticks of which only the low 32 bits are right."""
    return ((ticks + (1 << 31)) & CLOCK_MASK) - (1 << 31)


class Run(NamedTuple):
    """Neighbouring blocks of a chain that have the same past."""

    stop: int  # It starts where the run before it stops.
    mark: int
    age: int


def read(rows: Rows, keys: Keys, tick: int) -> list[Run]:
    """Return the runs up to the last block that is known. A block that was forgotten joins the run after it."""
    if kernel.is_native:
        found = kernel.native.read_history(rows.memory, keys.tobytes())
    else:
        entries = rows.history[rows.buckets(keys)]
        indices, ways = np.nonzero((entries >> TAG_SHIFT == keys[:, None] >> TAG_SHIFT) & (entries != 0))
        pasts = entries[indices, ways] & ((1 << TAG_SHIFT) - 1)
        is_last = pasts != np.append(pasts[1:], np.uint64(1 << TAG_SHIFT))
        found = list(zip((indices[is_last] + 1).tolist(), pasts[is_last].tolist(), strict=True))
    # Another process may have written a later tick than ours.
    return [Run(stop, past >> MARK_SHIFT, max(signed(tick - past), 0)) for stop, past in found]


def write(rows: Rows, keys: Keys, marks: bytes, tick: int) -> None:
    """Replace each key's own entry in its bucket, or else the oldest."""
    if kernel.is_native:
        kernel.native.write_history(rows.memory, keys.tobytes(), marks, tick & CLOCK_MASK)
        return
    buckets = rows.buckets(keys)
    entries = rows.history[buckets]
    tags = keys >> TAG_SHIFT
    # The jitter breaks ties, so that new keys in one bucket do not all choose the same empty entry.
    jitter = (tags.view(np.int64)[:, None] + np.arange(NUM_WAYS)) % NUM_WAYS
    ages = signed(tick - entries.view(np.int64)) * NUM_WAYS + jitter
    ways = np.where(entries >> TAG_SHIFT == tags[:, None], 1 << 62, ages).argmax(axis=1)
    marked = np.frombuffer(marks, np.uint8).astype(np.uint64) << MARK_SHIFT
    rows.history[buckets, ways] = (tags << TAG_SHIFT) | marked | (tick & CLOCK_MASK)
