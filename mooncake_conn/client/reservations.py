"""Keeps the blocks that a prefill has stored until its decoder has loaded them.

A reserved block is stamped as if it were used some requests from now. It is no lock: if the decoder never comes, the
block ages like any other.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..pool.eviction import GAP_SCALE, MAX_COUNT, POSITION_BITS, RESERVED_POSITION
from ..pool.table import Field, Integers, Table, namespace_key
from .prefix import Prefix

RESERVED_REQUESTS = 256  # Beyond the largest bonus that a popular block can have.


def reserve(table: Table, prefix: Prefix) -> None:
    """Raise the rank of the prefix's blocks, both those in the pool and those that it has yet to save."""
    largest_bonus = math.log2(MAX_COUNT) * table.header[Field.GAP] / GAP_SCALE
    num_ticks = int(largest_bonus) + RESERVED_REQUESTS
    prefix.reserved_rank = (num_ticks << POSITION_BITS) - RESERVED_POSITION
    rows = table.rows
    for slots, stamps in _stored_parts(table, prefix):
        rows.stamp[slots] = np.maximum(rows.stamp[slots], stamps)


def release(table: Table, prefix: Prefix) -> None:
    """Give the prefix's blocks no more than the rank of its own request."""
    prefix.reserved_rank = 0
    rows = table.rows
    for slots, stamps in _stored_parts(table, prefix):
        rows.stamp[slots] = np.minimum(rows.stamp[slots], stamps)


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
