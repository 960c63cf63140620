"""A request's chain of block hashes, and its standing in the order of eviction."""

from collections.abc import Sequence

import numpy as np

from ..pool.eviction.policy import MAX_CHAIN_BLOCKS, Chain, Priorities
from ..pool.eviction.shadow_file import Demand
from ..pool.index.prefix_index import Layout
from ..pool.index.table import Integers, Keys, Table, namespace_key
from ..pool.slots.allocator import Slots
from .layout import ModelLayout


class Prefix:
    """Comes from `ModelCache.new_prefix`. A plugin only extends it, and hands it back. Lengths count hashes."""

    def __init__(self, model_namespace: bytes, namespace: bytes, layout: ModelLayout) -> None:
        self.namespace = namespace  # The model's, or that of one of its variants, such as a LoRA adapter.
        self.index = layout.index(namespace)
        self.hashes: list[bytes] = []
        self.num_open_saves = 0
        self.num_stored = 0  # At admission the pool had all blocks of full attention before this.
        self._layout = layout
        self._key = int(namespace_key(namespace))
        self.reserved_rank = 0  # Added to the stamps of the blocks that it saves.
        self._chain = Chain(model_namespace)
        self._noted_end = 0  # The shadow caches know of the blocks before this.
        self._touched_end = 0  # A hit of this length has the chain's tick.
        self._passed_end = 0  # Windows have let go of all that a hit of this length does not need.

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def keys(self) -> Keys:
        return self._chain.keys

    def extend(self, hashes: Sequence[bytes]) -> None:
        """Add the hashes that come next. Those past MAX_CHAIN_BLOCKS are left out."""
        self.hashes += hashes[: MAX_CHAIN_BLOCKS - len(self.hashes)]
        self._chain.follow(self.hashes)

    def admit(self, slots: Slots, end: int, prompt_end: int, demand: Demand | None) -> None:
        """Count a request, and protect what a hit of length `end` needs, or the same prompt up to `prompt_end`."""
        self._noted_end = 0
        if self.hashes:
            self._chain.use(slots.table)
            self._touched_end = 0
            self.num_stored = self._touch(slots.table, end, prompt_end)
        self._note(slots, demand)

    def advance(self, slots: Slots, end: int, prompt_end: int) -> None:
        """Protect the blocks that a running request has gained. The others are touched only once they have aged."""
        table = slots.table
        if not self._chain.is_ranked(table):
            self.admit(slots, end, prompt_end, None)
            return
        head_end = 0
        # Chunks that are being saved together keep one rank, or a later one could evict an earlier one.
        if not self.num_open_saves:
            if self._chain.has_aged(table):
                self._chain.renew(table)
                head_end = self._fresh_end(table, end)
                self._touched_end = 0
                self._noted_end = head_end
            self._let_go(table, end, prompt_end)
        self._touch(table, end, prompt_end, head_end)
        self._note(slots, None)

    def touch_tail(self, table: Table, end: int) -> None:
        """Protect the blocks with which a hit ends inside a block."""
        for layouts in self.index.layouts:
            self._refresh(table, layouts, slice(end - 1, end))

    def priorities(self, positions: Sequence[int]) -> Priorities:
        """Return the rank of the blocks at these positions."""
        tick, stamps = self._chain.priorities(positions)
        return Priorities(tick, [stamp + self.reserved_rank for stamp in stamps])

    def _note(self, slots: Slots, demand: Demand | None) -> None:
        # A request leaves about one recurrent state, which is spread over its blocks.
        size = self._layout.position_bytes + self._layout.state_bytes / max(len(self), 1)
        slots.shadows.note(self._chain, self._key, range(self._noted_end, len(self)), size, demand, may_defer=True)
        self._noted_end = len(self)

    def _fresh_end(self, table: Table, end: int) -> int:
        """Return how much of full attention has the present tick. Requests on one document stamp it once for all."""
        ends = [
            self._chain.num_fresh(table, layouts[0], group.positions(group.needed(end))) * group.stride
            for group, layouts in zip(self.index.groups, self.index.layouts, strict=True)
            if group.window is None
        ]
        return min(ends, default=0)

    def _touch(self, table: Table, end: int, prompt_end: int, head_end: int = 0) -> int:
        """Stamp what was not touched yet. Return where the first gap is among those blocks of full attention.

        Full attention needs no stamp before `head_end`.
        """
        first_gap = end
        for group, layouts in zip(self.index.groups, self.index.layouts, strict=True):
            ends = {end} if group.window is None else {end, min(end, prompt_end)}
            start = max(self._touched_end, head_end if group.window is None else 0)
            for needed in map(group.needed, ends):
                blocks = range(max(needed.start, start // group.stride), needed.stop)
                if not blocks:
                    continue
                gaps = np.flatnonzero(self._refresh(table, layouts, group.positions(blocks)) < 0) % len(blocks)
                if len(gaps) and group.window is None:
                    first_gap = min(first_gap, blocks[gaps.min()] * group.stride)
        self._touched_end = end
        return first_gap

    def _refresh(self, table: Table, layouts: Sequence[Layout], positions: slice) -> Integers:
        """Stamp the blocks where a load would find them, and return the slots of the engine's own layout."""
        own_layout, *other_layouts = layouts
        own_slots = self._chain.refresh_parts(table, own_layout, positions)
        if other_layouts and own_slots.min() < 0:
            # Without its first part, no block is whole in another engine's layout.
            first_slots = self._chain.refresh_parts(table, [layout[0] for layout in other_layouts], positions)
            for layout, slots in zip(other_layouts, first_slots.reshape(len(other_layouts), -1), strict=True):
                if len(layout) > 1 and slots.max() >= 0:
                    self._chain.refresh_parts(table, layout[1:], positions)
        return own_slots

    def _let_go(self, table: Table, end: int, prompt_end: int) -> None:
        """Stop protecting the blocks that a window has passed, but for those that the same prompt would hit."""
        for group, layouts in zip(self.index.groups, self.index.layouts, strict=True):
            start = group.needed(self._passed_end).start
            stop = group.needed(end).start
            kept = group.needed(min(end, prompt_end))
            for blocks in (range(start, min(stop, kept.start)), range(max(start, kept.stop), stop)):
                if blocks:
                    self._chain.let_go(table, layouts[0], group.positions(blocks))
        # The blocks after the last touch are not in the pool yet, so the next call comes back for them.
        self._passed_end = self._touched_end
