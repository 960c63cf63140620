"""A request's chain of block hashes, and its standing in the order of eviction."""

from collections.abc import Sequence

from ..pool.eviction import MAX_CHAIN_BLOCKS, Chain, Priorities
from ..pool.index import PrefixIndex
from ..pool.table import Keys, Table


class Prefix:
    """Comes from `ModelCache.new_prefix`. A host only extends it, and hands it back. Lengths count hashes."""

    def __init__(self, model_namespace: bytes, namespace: bytes, index: PrefixIndex) -> None:
        self.namespace = namespace  # The model's, or that of one of its variants, such as a LoRA adapter.
        self.index = index
        self.hashes: list[bytes] = []
        self.num_open_saves = 0
        self._chain = Chain(model_namespace)
        self._num_ranked = 0

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def keys(self) -> Keys:
        return self._chain.keys

    def extend(self, hashes: Sequence[bytes]) -> None:
        """Add the hashes that come next. Those past MAX_CHAIN_BLOCKS are left out."""
        self.hashes += hashes[: MAX_CHAIN_BLOCKS - len(self.hashes)]
        self._chain.follow(self.hashes)

    def touch(self, table: Table, end: int, prompt_end: int) -> None:
        """Count a use, and protect what a hit of length `end` needs. So does the same prompt, up to `prompt_end`."""
        # Chunks that are being saved together keep one rank, or a later one could evict an earlier one.
        if len(self.hashes) > self._num_ranked or not self.num_open_saves:
            self._chain.use(table)
            self._num_ranked = len(self.hashes)
        for group, layouts in zip(self.index.groups, self.index.layouts, strict=True):
            ends = {end} if group.window is None else {end, min(end, prompt_end)}
            for blocks in filter(None, map(group.needed, ends)):
                for layout_index, layout in enumerate(layouts):
                    self._refresh(table, layout, group.positions(blocks), is_own=layout_index == 0)

    def priorities(self, positions: Sequence[int]) -> Priorities:
        """Return the rank that the last `touch` gave to the blocks at these positions."""
        return self._chain.priorities(positions)

    def _refresh(self, table: Table, layout: Sequence[bytes], positions: slice, *, is_own: bool) -> None:
        for namespace in layout:
            slots = self._chain.refresh(table, namespace, positions)
            if not is_own and slots.max() < 0:
                return  # No block is whole in this other engine's layout.
