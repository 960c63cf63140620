"""What one fetch knows about where the blocks of a cache group are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...pool.index.prefix_index import Group, Layout, are_listed
from ...pool.index.table import Keys, Table
from ..blocks import Name

# The states of a block, from worst to best. They are compared as numbers.
ABSENT, UNKNOWN, IN_TIER, IN_POOL = range(4)
MAX_KEYS_PER_LOOKUP = 256


class Part(NamedTuple):
    """One namespace's share of a block, such as one rank's."""

    name: Name
    position: int  # In the request's chain of hashes.
    block_index: int  # Among its group's blocks.
    states: NDArray[np.int8]  # Of all the blocks in its namespace.

    @property
    def state(self) -> int:
        return self.states.item(self.block_index)

    def mark(self, state: int) -> None:
        self.states[self.block_index] = state


class BlockStates:
    """The state of each block of a group, in each namespace of each of its layouts."""

    def __init__(self, group: Group, layouts: Sequence[Layout], hashes: Sequence[bytes], start: int) -> None:
        self.group = group
        self.layouts = layouts
        self._hashes = hashes
        self._num_blocks = len(hashes) // group.stride
        self._num_in_engine = start // group.stride
        # Each layout has a matrix, with a row for each namespace and a column for each block.
        self._matrices = [np.full((len(layout), self._num_blocks), UNKNOWN, np.int8) for layout in layouts]
        self._rows = [
            list(zip(layout, matrix, strict=True)) for layout, matrix in zip(layouts, self._matrices, strict=True)
        ]

    def look_in_pool(self, table: Table, keys: Keys) -> None:
        """Look up the blocks that are not yet known to be in the engine or in the pool."""
        missing = np.flatnonzero(~self.are_at_least(IN_POOL))
        missing_keys = keys[self.group.positions(range(self._num_blocks))][missing]
        for rows in self._rows:
            for namespace, states in rows:
                states[missing[are_listed(table, [namespace], missing_keys)]] = IN_POOL

    def are_at_least(self, state: int) -> NDArray[np.bool_]:
        """Return which blocks have this state, or a better one, in some layout."""
        best: NDArray[np.int8] = self._by_layout().max(axis=0)
        return best >= state

    def parts_to_look_up(self, end: int, max_blocks: int) -> list[Part]:
        """Return the parts to ask the tiers about next, or none if all that a hit of this length needs is known."""
        states = self._by_layout()
        needed = self.group.needed(end)
        unknown = np.flatnonzero(states.max(axis=0)[: needed.stop] == UNKNOWN)
        if not len(unknown) or unknown[-1] < needed.start:
            return []
        if self.group.window is not None:
            unknown = unknown[::-1]  # A window needs the last blocks of the hit, so those are asked about first.
        block_indices = unknown[:max_blocks]
        # The layout that had the most blocks so far probably has the next, so it is asked about alone first.
        num_found = (states >= IN_TIER)[:, self._num_in_engine :].sum(axis=1)
        likely_layout = int(num_found.argmax()) if num_found.any() else None
        parts: list[Part] = []
        for block_index, column in zip(block_indices.tolist(), states[:, block_indices].T.tolist(), strict=True):
            layout_indices = [index for index, state in enumerate(column) if state == UNKNOWN]
            if likely_layout is not None and likely_layout in layout_indices:
                layout_indices = [likely_layout]
            for layout_index in layout_indices:
                parts += self._parts(layout_index, block_index, UNKNOWN)
            if len(parts) >= MAX_KEYS_PER_LOOKUP:
                break
        return parts

    def parts_to_copy(self, end: int) -> list[Part]:
        """Return the parts of a hit that were found in a tier, taking each block from its best layout."""
        needed = self.group.needed(end)
        states = self._by_layout()[:, needed.start : needed.stop]
        offsets = np.flatnonzero(states.max(axis=0) == IN_TIER)
        best_layouts = states[:, offsets].argmax(axis=0)
        parts = []
        for offset, layout_index in zip(offsets.tolist(), best_layouts.tolist(), strict=True):
            parts += self._parts(layout_index, needed.start + offset, IN_TIER)
        return parts

    def mark_unknown_as_absent(self) -> None:
        for matrix in self._matrices:
            matrix[matrix == UNKNOWN] = ABSENT

    def _by_layout(self) -> NDArray[np.int8]:
        """Return each block's state in each layout, which is that of its worst part."""
        states: NDArray[np.int8] = np.stack([matrix.min(axis=0) for matrix in self._matrices])
        states[0, : self._num_in_engine] = IN_POOL
        return states

    def _parts(self, layout_index: int, block_index: int, state: int) -> list[Part]:
        position = (block_index + 1) * self.group.stride - 1
        return [
            Part(Name(namespace, self._hashes[position]), position, block_index, states)
            for namespace, states in self._rows[layout_index]
            if states.item(block_index) == state
        ]
