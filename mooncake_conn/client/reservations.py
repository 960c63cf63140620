"""Keeps the blocks that a prefill has stored until its decoder has loaded them.

A reserved block is stamped as if it were used some requests from now. It is no lock: if the decoder never comes, the
block ages like any other. So does one that two requests have reserved, since nothing counts their decoders.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..pool.eviction.policy import GAP_SCALE, MAX_COUNT, POSITION_BITS, RESERVED_POSITION, positions_of
from ..pool.index.table import Field, Integers, Table, namespace_key
from .prefix import Prefix

RESERVED_REQUESTS = 256  # Beyond the largest bonus that a popular block can have.
SHARED_POSITION = RESERVED_POSITION // 2  # Added to a reserved block's position, it marks a second reservation.


def reserve(table: Table, prefix: Prefix) -> None:
    """Raise the rank of the prefix's blocks, both those in the pool and those that it has yet to save."""
    largest_bonus = math.log2(MAX_COUNT) * table.header[Field.GAP] / GAP_SCALE
    num_ticks = int(largest_bonus) + RESERVED_REQUESTS
    prefix.reserved_rank = (num_ticks << POSITION_BITS) - RESERVED_POSITION
    extend(table, prefix)


def extend(table: Table, prefix: Prefix) -> None:
    """Apply a prefix's reservation to the blocks that are in the pool now."""
    rows = table.rows
    for slots, stamps in _stored_parts(table, prefix):
        old_stamps = rows.stamp[slots]
        is_ahead = (old_stamps >> POSITION_BITS) > table.header[Field.CLOCK]
        is_reserved = is_ahead & (positions_of(old_stamps) >= RESERVED_POSITION) & (old_stamps != stamps)
        # With a tick more, a shared head still outlasts the tails.
        shared_stamps = stamps + (1 << POSITION_BITS) - SHARED_POSITION
        rows.stamp[slots] = np.where(is_reserved, shared_stamps, np.maximum(old_stamps, stamps))


def release(table: Table, prefix: Prefix) -> None:
    """Give the prefix's blocks no more than the rank of its own request, unless another has reserved them too."""
    prefix.reserved_rank = 0
    rows = table.rows
    for slots, stamps in _stored_parts(table, prefix):
        old_stamps = rows.stamp[slots]
        is_shared = positions_of(old_stamps) >= RESERVED_POSITION + SHARED_POSITION
        rows.stamp[slots] = np.where(is_shared, old_stamps, np.minimum(old_stamps, stamps))


def _stored_parts(table: Table, prefix: Prefix) -> Iterator[tuple[Integers, Integers]]:
    """Yield, for each namespace that holds some of the prefix, the slots and the stamps that the prefix gives them."""
    stamps = np.array(prefix.priorities(range(len(prefix))).stamps, np.int64)
    for layouts in prefix.index.layouts:
        for layout in layouts:
            for namespace in layout:
                slots = table.rows.find(prefix.keys ^ namespace_key(namespace))
                is_stored = slots >= 0
                if not is_stored.any():
                    break  # No block is whole in this layout.
                yield slots[is_stored], stamps[is_stored]
