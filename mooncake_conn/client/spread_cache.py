"""The leader's cache for an engine with ranks on several hosts. Each rank keeps its parts in its own host's pool.

The leader sees only its own host's table, and no request waits to hear of the others. It asks them as it admits a
request, and notes where one has less. Later hits end at such a gap, and their requests store the rest on every host.
"""

import sys
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..pool.eviction.chain import Demand
from ..pool.index.table import Integers, Table
from .mirror import Action, PrefixUpdate, ProbeAnswer, probe
from .model_cache import BlockIds, ModelCache, SavePlan
from .prefix import Prefix
from .tenancy import DEFAULT_TENANCY, Tenancy

MAX_GAPS = 4096


class Gap(NamedTuple):
    """A hit that includes a certain block must end early."""

    end: int
    kind: Action  # Of the probe that found it.
    hosts: list[int]  # Those that have less than ours.
    found_at: float


@dataclass
class _Followed:
    tenancy: Tenancy
    num_sent: int = 0  # Of its hashes.
    prompt_end: int = 0
    save_from: int = sys.maxsize  # Its blocks are saved from here on, even if this host has them.
    is_cut: bool = False  # A gap has made its hit shorter.
    needs_probe: bool = False  # Once its saves have ended.


@dataclass
class _Probe:
    prefix: Prefix
    kind: Action
    own_end: int
    ends: dict[int, int] = field(default_factory=dict)  # By host.


class SpreadCache(ModelCache):
    def __init__(self, num_hosts: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_tails = False
        self.hit_unit = self.alignment
        self.updates: list[PrefixUpdate] = []  # For the other hosts' mirrors. The caller takes them out.
        self.gaps: dict[bytes, Gap] = {}  # By the block's hash.
        self._num_hosts = num_hosts
        self._has_windows = any(each.group.window is not None for each in self.groups)
        self._followed: weakref.WeakKeyDictionary[Prefix, _Followed] = weakref.WeakKeyDictionary()
        self._probes: dict[tuple[int, Action], _Probe] = {}  # By the prefix's id.

    @property
    def awaits_answers(self) -> bool:
        return bool(self._probes)

    def on_answers(self, answers: Iterable[ProbeAnswer]) -> None:
        for prefix_id, kind, host, end in answers:
            asked = self._probes.get((prefix_id, kind))
            if asked:
                asked.ends[host] = end
                if len(asked.ends) == self._num_hosts - 1:
                    self._conclude(self._probes.pop((prefix_id, kind)))

    def on_failure(self, prefix: Prefix, *, is_load: bool) -> None:
        """Call this before `end_save`. After a failed load any block may be gone, so all are saved again."""
        self._followed[prefix].needs_probe = True
        if is_load:
            self._save_from(prefix, 0)

    def new_prefix(self, variant: object = None, tenancy: Tenancy = DEFAULT_TENANCY) -> Prefix:
        prefix = super().new_prefix(variant, tenancy)
        self._followed[prefix] = _Followed(tenancy)
        weakref.finalize(prefix, self.updates.append, PrefixUpdate(prefix.id, Action.FORGET)).atexit = False
        return prefix

    def match(self, prefix: Prefix, start: int, limit: int) -> int:
        end = super().match(prefix, start, limit)
        gap_end = self._gap_end(prefix, end)
        if gap_end >= end or end == start:
            return end
        self._followed[prefix].is_cut = True
        return super().match(prefix, start, max(gap_end, start))

    def touch(self, prefix: Prefix, end: int, prompt_end: int, demand: Demand | None = None) -> None:
        super().touch(prefix, end, prompt_end, demand)
        followed = self._followed[prefix]
        followed.prompt_end = prompt_end
        if followed.is_cut:
            explanation = "One of the engine's hosts lacks blocks that this one has. `mooncake-conn doctor` names it."
            self.stats.count_unshared("hosts", explanation, is_partly_shared=end > 0)
        gap_end = self._gap_end(prefix, len(prefix))
        if gap_end < len(prefix):
            self._save_from(prefix, gap_end)
        self._tell(prefix, Action.ADMIT, end, prompt_end, demand or Demand(0, 1))
        self._probe(prefix)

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
            self._tell(prefix, Action.TOUCH_AGAIN)

    def end_handoff(self, prefix: Prefix) -> None:
        super().end_handoff(prefix)
        self._tell(prefix, Action.END_HANDOFF)

    def _extend_reservations(self, prefixes: set[Prefix]) -> None:
        super()._extend_reservations(prefixes)
        for prefix in prefixes:
            self._tell(prefix, Action.TOUCH_AGAIN)

    def _unpin_if_done(self, prefix: Prefix) -> None:
        super()._unpin_if_done(prefix)
        followed = self._followed[prefix]
        if prefix.is_prefilled and not prefix.num_open_saves:
            if not prefix.is_reserved:
                self._tell(prefix, Action.UNPIN)
            if followed.needs_probe and not any(asked.prefix is prefix for asked in self._probes.values()):
                followed.needs_probe = False
                self._probe(prefix)

    def _are_missing(self, table: Table, prefix: Prefix, group_index: int, indices: Integers) -> NDArray[np.bool_]:
        is_after_gap = indices >= self._followed[prefix].save_from // self.groups[group_index].group.stride
        return super()._are_missing(table, prefix, group_index, indices) | is_after_gap

    def _gap_end(self, prefix: Prefix, end: int) -> int:
        """Return where the gaps end a hit that would otherwise end here."""
        found = filter(None, map(self.gaps.get, prefix.hashes[:end])) if self.gaps else ()
        return min((gap.end for gap in found), default=end)

    def _save_from(self, prefix: Prefix, start: int) -> None:
        followed = self._followed[prefix]
        followed.save_from = min(followed.save_from, start)
        followed.needs_probe = True
        prefix.num_stored = min(prefix.num_stored, start)

    def _probe(self, prefix: Prefix) -> None:
        """Ask the other hosts how much of a prefix they hold."""
        limits = {Action.PROBE_FULL: len(prefix)}
        if self._has_windows:
            limits[Action.PROBE_ALL] = min(self._followed[prefix].prompt_end, len(prefix))
        for kind, limit in limits.items():
            own_end = probe(self._store, prefix, kind, limit - limit % self.alignment)
            if own_end and (prefix.id, kind) not in self._probes:
                self._probes[prefix.id, kind] = _Probe(prefix, kind, own_end)
                self._tell(prefix, kind, own_end)

    def _conclude(self, asked: _Probe) -> None:
        hashes = asked.prefix.hashes[: asked.own_end]
        for block_hash in self.gaps.keys() & hashes:
            if self.gaps[block_hash].kind == asked.kind:
                del self.gaps[block_hash]
        end = min(asked.ends.values())
        if end < asked.own_end:
            # With windows, a prompt that parts from this one earlier needs other blocks, which may well be there.
            marked = hashes[end if asked.kind == Action.PROBE_FULL else -1]
            hosts = [host for host, each in asked.ends.items() if each < asked.own_end]
            self.gaps[marked] = Gap(end, asked.kind, hosts, time.monotonic())
            if len(self.gaps) > MAX_GAPS:
                del self.gaps[next(iter(self.gaps))]

    def _tell(
        self, prefix: Prefix, action: Action, end: int = 0, prompt_end: int = 0, demand: Demand | None = None
    ) -> None:
        followed = self._followed[prefix]
        hashes = prefix.hashes[followed.num_sent :]
        followed.num_sent = len(prefix)
        ends = min(end, len(prefix)), prompt_end - prompt_end % self.alignment
        state = prefix.namespace, followed.tenancy, hashes, prefix.num_open_saves
        self.updates.append(PrefixUpdate(prefix.id, action, *state, *ends, demand))
