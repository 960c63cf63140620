"""A request's chain of block hashes, and its standing in the order of eviction."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..pool.eviction.chain import Chain, Demand
from ..pool.eviction.policy import MAX_CHAIN_BLOCKS, Policy, Priorities
from ..pool.index.prefix_index import Layout
from ..pool.index.table import Field, Integers, Keys, Table
from ..pool.slots.allocator import Slots
from .layout import ModelLayout

RECORDED_BLOCKS = 16  # Generated blocks enter the history so many at a time, so that a decode step stays cheap.

_ids = itertools.count()


class Prefix:
    """Comes from `ModelCache.new_prefix`. A plugin only extends it, and hands it back. Lengths count hashes."""

    def __init__(self, chain: Chain, namespace: bytes, layout: ModelLayout) -> None:
        self.namespace = namespace  # The model's, or that of one of its variants, such as a LoRA adapter.
        self.index = layout.index(namespace)
        self.id = next(_ids)
        self.hashes: list[bytes] = []
        self.num_open_saves = 0
        self.num_stored = 0  # At admission the pool had all blocks of full attention before this.
        self._layout = layout
        self.is_reserved = False  # It stays pinned until a decoder has loaded it.
        self.is_prefilled = True  # Nothing of its prompt is yet to be loaded or computed.
        self._chain = chain
        self._touched_end = 0  # A hit of this length has the chain's tick.
        self._passed_end = 0  # Windows have let go of all that a hit of this length does not need.

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def keys(self) -> Keys:
        return self._chain.keys

    @property
    def tenant(self) -> bytes:
        return self._chain.tenant

    @property
    def ticks(self) -> tuple[int, int]:
        """When its request began, and when that was last renewed."""
        return self._chain.request, self._chain.tick

    @property
    def asks_for_retention(self) -> bool:
        return self._chain.retain_seconds is not None

    @property
    def is_pinned(self) -> bool:
        return self._chain.is_pinned

    def extend(self, hashes: Sequence[bytes]) -> None:
        """Add the hashes that come next. Those past MAX_CHAIN_BLOCKS are left out."""
        self.hashes += hashes[: MAX_CHAIN_BLOCKS - len(self.hashes)]
        self._chain.follow(self.hashes)

    def admit(self, slots: Slots, end: int, prompt_end: int, demand: Demand | None) -> None:
        """Count a request, and protect what a hit of length `end` needs, or the same prompt up to `prompt_end`."""
        if self.hashes:
            self.is_prefilled = False
            self._chain.use(slots.table)
            self._record(slots.policy, demand)
            self._chain.count_hit(slots.policy, end if demand else 0, is_handoff=bool(demand and demand.is_handoff))
            self._chain.pin(slots.policy)
            slots.policy.density.update_if_due()
            self._touched_end = 0
            self.num_stored = self._touch(slots.table, end, prompt_end)

    def advance(self, slots: Slots, end: int, prompt_end: int) -> None:
        """Protect the blocks that a running request has gained. The others are touched only once they have aged."""
        table = slots.table
        if not self._chain.has_begun(table):
            self.admit(slots, end, prompt_end, None)
        slots.policy.set_abandoned(self._chain.request, False)  # Another request has only branched off its prompt.
        if not self.is_prefilled:
            self._chain.pin(slots.policy)
            self.is_prefilled = end >= prompt_end
        if self._chain.num_unrecorded >= RECORDED_BLOCKS:
            self._record(slots.policy, None)
        head_end = 0
        # Chunks that are being saved together keep one rank, or a later one could evict an earlier one.
        if not self.num_open_saves:
            if self._chain.has_aged(table):
                self._chain.renew(table)
                head_end = self._fresh_end(table, end)
                self._touched_end = 0
            self._let_go(table, end, prompt_end)
        if self._chain.must_outrun_expiry(table):
            head_end = self._touched_end = 0
        self._touch(table, end, prompt_end, head_end)

    def touch_tail(self, table: Table, end: int) -> None:
        """Protect the blocks with which a hit ends inside a block."""
        for layouts in self.index.layouts:
            self._refresh(table, layouts, slice(end - 1, end))

    def touch_again(self, table: Table) -> None:
        """Take over the blocks that another request has saved since, and count the retention from now."""
        end = self._touched_end
        self._touched_end = 0
        self._touch(table, end, end)

    def priorities(self, positions: Sequence[int]) -> Priorities:
        return self._chain.priorities(positions)

    def pin_for_fetch(self, policy: Policy) -> int:
        """Return a new request's number, under which the blocks from the tiers stay until this one is admitted."""
        policy.table.header[Field.CLOCK] += 1
        request: int = policy.table.header[Field.CLOCK]
        self._chain.pin(policy, request)
        return request

    def pin_writer(self, policy: Policy, end: int) -> None:
        self._chain.pin_writer(policy, end - 1)

    def unpin_if_done(self, policy: Policy) -> None:
        if self.is_prefilled and not self.is_reserved and not self.num_open_saves:
            self._chain.unpin(policy)

    def unpin_prefill(self, policy: Policy) -> None:
        """End the pin of the request that computed this prompt on another engine."""
        policy.unpin(self._chain.previous_request)

    def _record(self, policy: Policy, demand: Demand | None) -> None:
        # A request leaves about one recurrent state, which is spread over its blocks.
        self._chain.record(policy, self._layout.position_bytes + self._layout.state_bytes / len(self), demand)

    def _fresh_end(self, table: Table, end: int) -> int:
        """Return how much of full attention has the present tick. Requests on one document refresh it once for all."""
        ends = [
            self._chain.num_fresh(table, layouts[0], group.positions(group.needed(end))) * group.stride
            for group, layouts in zip(self.index.groups, self.index.layouts, strict=True)
            if group.window is None
        ]
        return min(ends, default=0)

    def _touch(self, table: Table, end: int, prompt_end: int, head_end: int = 0) -> int:
        """Refresh what was not touched yet. Return where the first gap is among those blocks of full attention.

        Full attention needs none before `head_end`.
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
        """Refresh the blocks where a load would find them, and return the slots of the engine's own layout."""
        own_layout, *other_layouts = layouts
        own_slots = self._chain.refresh(table, own_layout, positions)
        if other_layouts and own_slots.min() < 0:
            # Without its first part, no block is whole in another engine's layout.
            first_slots = self._chain.refresh(table, [layout[0] for layout in other_layouts], positions)
            for layout, slots in zip(other_layouts, first_slots.reshape(len(other_layouts), -1), strict=True):
                if len(layout) > 1 and slots.max() >= 0:
                    self._chain.refresh(table, layout[1:], positions)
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
