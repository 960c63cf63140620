"""Hits that end inside a block, for models whose recurrent states make their blocks huge.

A tail is one more block in every group, named by the hash at which it ends: the recurrent state there, and the
attention block that is filled up to there. It continues the full blocks before it. Lengths count hashes.
"""

from collections.abc import Sequence

from ..pool.eviction.policy import Priorities
from ..pool.index.prefix_index import Group, PrefixIndex
from ..pool.index.table import Table
from ..pool.store import Store
from .layout import GroupLayout, Transfer
from .prefix import Prefix

_TAIL = Group(stride=1, window=1)


def can_have_tails(groups: Sequence[GroupLayout], alignment: int) -> bool:
    is_simple = all(each.group.stride == alignment and (each.is_recurrent or not each.group.window) for each in groups)
    return is_simple and alignment > 1 and any(each.is_recurrent for each in groups)


def longest_hit(store: Store, prefix: Prefix, start: int, end: int, limit: int) -> int:
    """Extend a hit of whole blocks from `start` to `end` to the furthest tail up to `limit`."""
    index = prefix.index
    full = [number for number, group in enumerate(index.groups) if group.window is None]
    if full and end < limit:
        attention = PrefixIndex([index.groups[each] for each in full], [index.layouts[each] for each in full])
        full_end = store.longest_hit(attention, prefix.keys, start, limit)
        limit = min(limit, full_end + attention.groups[0].stride - 1)
    return store.longest_hit(_tail_index(prefix), prefix.keys, end, limit)


def locate(table: Table, prefix: Prefix, end: int) -> list[int]:
    """Return for each group the index of the layout in which the pool has a tail, or -1."""
    index = _tail_index(prefix)
    return [index.locate(table, prefix.keys, number, range(end - 1, end)).item() for number in range(len(index.groups))]


def transfer(
    layout: GroupLayout, layout_index: int, prefix: Prefix, end: int, block_id: int, priorities: Priorities | None
) -> Transfer:
    return Transfer(layout.id, layout.shard_counts[layout_index], [prefix.hashes[end - 1]], [block_id], priorities)


def _tail_index(prefix: Prefix) -> PrefixIndex:
    return PrefixIndex([_TAIL] * len(prefix.index.groups), prefix.index.layouts)
