"""The leader's cache for an engine with ranks on several hosts. Each rank keeps its parts in its own host's pool.

The leader sees only its own host's table, and takes the others to have the same blocks. A failed load or save shows
where they do not. Hits then end there, and the next request stores the rest again on every host.
"""

import sys
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..pool.eviction.chain import Demand
from ..pool.index.table import Integers, Table
from .mirror import Action, PrefixUpdate
from .model_cache import BlockIds, ModelCache, SavePlan
from .prefix import Prefix
from .tenancy import DEFAULT_TENANCY, Tenancy

MAX_GAPS = 1 << 16
GAP_SECONDS = 600  # Another engine may fill a gap, and one that only loads would never know.


@dataclass
class _Followed:
    tenancy: Tenancy
    num_sent: int = 0  # Of its hashes.
    save_from: int = sys.maxsize  # Its blocks are saved from here on, even if this host has them.


class SpreadCache(ModelCache):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_tails = False
        self.hit_unit = self.alignment
        self.updates: list[PrefixUpdate] = []  # For the other hosts' mirrors. The caller takes them out.
        self._followed: weakref.WeakKeyDictionary[Prefix, _Followed] = weakref.WeakKeyDictionary()
        self._gaps: dict[bytes, dict[bytes, float]] = {}  # By namespace: the hashes that a host lacks, and since when.

    def note_gap(self, prefix: Prefix, block_hash: bytes, *, saves_again: bool) -> None:
        """Some host lacks a block. After a failed load it may lack the earlier ones too, so all are saved again."""
        gaps = self._gaps.setdefault(prefix.namespace, {})
        gaps.pop(block_hash, None)
        gaps[block_hash] = time.monotonic()
        if len(gaps) > MAX_GAPS:
            del gaps[next(iter(gaps))]
        if saves_again:
            self._followed[prefix].save_from = 0
            prefix.num_stored = 0

    def note_stored(self, prefix: Prefix, hashes: Iterable[bytes]) -> None:
        gaps = self._gaps.get(prefix.namespace)
        if gaps:
            for block_hash in hashes:
                gaps.pop(block_hash, None)

    def new_prefix(self, variant: object = None, tenancy: Tenancy = DEFAULT_TENANCY) -> Prefix:
        prefix = super().new_prefix(variant, tenancy)
        self._followed[prefix] = _Followed(tenancy)
        weakref.finalize(prefix, self.updates.append, PrefixUpdate(prefix.id, Action.FORGET)).atexit = False
        return prefix

    def match(self, prefix: Prefix, start: int, limit: int) -> int:
        gaps = self._gaps.get(prefix.namespace)
        if gaps:
            oldest = time.monotonic() - GAP_SECONDS
            for position, block_hash in enumerate(prefix.hashes[start:limit], start):
                if gaps.get(block_hash, oldest) > oldest:
                    followed = self._followed[prefix]
                    followed.save_from = min(followed.save_from, position)
                    limit = position
                    break
        return super().match(prefix, start, limit)

    def touch(self, prefix: Prefix, end: int, prompt_end: int, demand: Demand | None = None) -> None:
        super().touch(prefix, end, prompt_end, demand)
        prefix.num_stored = min(prefix.num_stored, self._followed[prefix].save_from)
        self._tell(prefix, Action.ADMIT, end, prompt_end, demand or Demand(0, 1))

    def plan_save(
        self, prefix: Prefix, blocks: Mapping[int, BlockIds], start: int, end: int, prompt_end: int | None
    ) -> SavePlan | None:
        if prompt_end is not None:
            self._tell(prefix, Action.ADVANCE, end, prompt_end)
        plan = super().plan_save(prefix, blocks, start, end, prompt_end)
        if not plan:
            self._unpin_if_done(prefix)
        return plan

    def retain(self, prefix: Prefix) -> None:
        super().retain(prefix)
        if prefix.asks_for_retention:
            self._tell(prefix, Action.RETAIN)

    def _unpin_if_done(self, prefix: Prefix) -> None:
        super()._unpin_if_done(prefix)
        if prefix.is_prefilled and not prefix.num_open_saves:
            self._tell(prefix, Action.UNPIN)

    def _are_missing(self, table: Table, prefix: Prefix, group_index: int, indices: Integers) -> NDArray[np.bool_]:
        is_after_gap = indices >= self._followed[prefix].save_from // self.groups[group_index].group.stride
        return super()._are_missing(table, prefix, group_index, indices) | is_after_gap

    def _tell(
        self, prefix: Prefix, action: Action, end: int = 0, prompt_end: int = 0, demand: Demand | None = None
    ) -> None:
        followed = self._followed[prefix]
        hashes = prefix.hashes[followed.num_sent :]
        followed.num_sent = len(prefix)
        ends = min(end, len(prefix)), prompt_end - prompt_end % self.alignment
        state = prefix.namespace, followed.tenancy, hashes, prefix.num_open_saves
        self.updates.append(PrefixUpdate(prefix.id, action, *state, *ends, demand))
