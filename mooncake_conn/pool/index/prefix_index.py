"""Prefix matching: which blocks of each cache group a hit needs, and the longest prefix that all groups can serve.

Lengths count block hashes. A group's own blocks may be a multiple of that size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .table import Integers, Keys, Table, namespace_key

Layout = Sequence[bytes]
"""One way of storing a block: the namespaces that must each hold a part of it, such as one for every rank."""


@dataclass(frozen=True)
class Group:
    stride: int = 1  # Hashes per block. A block is named by the last of them.
    window: int | None = None  # The trailing blocks that a hit needs: 1 for a recurrent state, None for all.

    def needed(self, end: int) -> range:
        """The blocks that a hit of this length needs."""
        stop = end // self.stride
        return range(0 if self.window is None else max(0, stop - self.window), stop)

    def positions(self, blocks: range) -> slice:
        """Where the names of some blocks stand in a chain of hashes."""
        return slice((blocks.start + 1) * self.stride - 1, blocks.stop * self.stride, self.stride)


def alignment(groups: Sequence[Group]) -> int:
    """A hit ends on a multiple of this."""
    return math.lcm(*(group.stride for group in groups))


def longest_prefix(groups: Sequence[Group], present: Sequence[NDArray[np.bool_]], limit: int) -> int:
    """Return the longest hit up to `limit`, given for each group which of its blocks up to there are present."""
    ends = np.arange(0, limit + 1, alignment(groups))
    is_served = np.ones(len(ends), np.bool_)
    for group, blocks in zip(groups, present, strict=True):
        num_missing = np.concatenate([[0], np.cumsum(~blocks)])
        stops = ends // group.stride
        starts = 0 if group.window is None else np.maximum(0, stops - group.window)
        is_served &= num_missing[stops] == num_missing[starts]
    return int(ends[is_served][-1])


def are_listed(table: Table, namespaces: Sequence[bytes], keys: Keys) -> NDArray[np.bool_]:
    """Return which blocks the table lists in all of the namespaces. Changes nothing, and makes no call per block."""
    candidates = np.arange(len(keys))
    for namespace in namespaces:
        if len(candidates):
            candidates = candidates[table.find_fresh(keys[candidates] ^ namespace_key(namespace)) >= 0]
    listed = np.zeros(len(keys), np.bool_)
    listed[candidates] = True
    return listed


class PrefixIndex:
    """Finds one model's blocks in the table. Engines, the mover, the command and the Python API all match with it.

    `layouts[g]` lists the ways in which the blocks of group g may be stored, the preferred one first.
    """

    def __init__(self, groups: Sequence[Group], layouts: Sequence[Sequence[Layout]]) -> None:
        self.groups = groups
        self.layouts = layouts

    def locate(self, table: Table, keys: Keys, group_index: int, blocks: range) -> Integers:
        """Return for each block the index of the first layout that has all of its parts, or -1."""
        block_keys = keys[self.groups[group_index].positions(blocks)]
        found = np.full(len(block_keys), -1)
        for layout_index, layout in enumerate(self.layouts[group_index]):
            missing = np.flatnonzero(found < 0)
            if not len(missing):
                break
            found[missing[are_listed(table, layout, block_keys[missing])]] = layout_index
        return found

    def longest_hit(self, table: Table, keys: Keys, start: int, limit: int) -> int:
        """Return the longest cached prefix up to `limit`, counting the blocks before `start` as present."""
        present = []
        for group_index, group in enumerate(self.groups):
            blocks = range(start // group.stride, limit // group.stride)
            found = self.locate(table, keys, group_index, blocks)
            present.append(np.concatenate([np.ones(blocks.start, np.bool_), found >= 0]))
        return longest_prefix(self.groups, present, limit)
