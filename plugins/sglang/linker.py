"""Our end of SGLang's interface for an external store. Every rank's scheduler makes the same calls in the same order.

The leader alone reads the pool's table and plans. It sends each job to all ranks, and learns what each made of it.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from mooncake_conn.client import Outcome
from mooncake_conn.errors import MissReason

from ..common.errors import explain
from ..common.jobs import combine_ranks
from .copies import Copies, Copy, Slots
from .kv_pools import FULL, CacheGroup
from .membership import Membership
from .planner import Load, Lookup, Planner, RequestState

T = TypeVar("T")


class Linker(UnifiedCacheLinker):
    # In SGLang's other mode, a failed read fails its request.
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    layer_done_counter = None

    def __init__(self, tree: Any, membership: Membership, groups: Mapping[int, CacheGroup], copies: Copies) -> None:
        self.pools = {group.pool_name: group_id for group_id, group in groups.items()}
        self.prefetch_async_lookup = bool(membership.client.settings.tiers)
        # SGLang's calls name neither their request nor the pages before their own, so TreeLink sets these first.
        self.request: Any = None
        self.node: Any = None
        self.states: weakref.WeakKeyDictionary[Any, RequestState] = weakref.WeakKeyDictionary()  # Of those that share.
        self._tree = tree
        self._membership = membership
        self._ranks = membership.ranks
        self._copies = copies
        self._planner = Planner(membership.client, tree.page_size)
        self._fetches: dict[Future[list[Lookup]], Lookup] = {}
        self._saves: deque[Copy | None] = deque()  # None where the pool had it all.
        self._is_closed = False

    # Loads.

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[Lookup]:
        """SGLang only hands the result on to `select_prefetch_path`."""
        lookup = self._as_leader(self._look_up, transfers[0].keys)
        return [lookup] if lookup else []

    def submit_lookup(self, rid: str, transfers: Sequence[Any]) -> Future[list[Lookup]]:
        future: Future[list[Lookup]] = Future()
        lookups = self.lookup(rid, transfers)
        if lookups and lookups[0].fetch:
            self._fetches[future] = lookups[0]
        else:
            future.set_result(lookups)
        return future

    def select_prefetch_path(self, lookups: Sequence[Lookup], *_: object) -> tuple[int, Any]:
        """Return how many pages to load, and the call that loads them once SGLang has found slots."""
        load = self._as_leader(self._planner.plan_load, lookups[0]) if lookups else None
        load = self._ranks.from_leader(load)
        if not load:
            return 0, None
        return load.end - load.start, functools.partial(self._start_load, load)

    def touch_unless_looked_up(self) -> None:
        state = self.states[self.request]
        if state.prefix is None:
            self._as_leader(lambda: self._planner.touch(state, self._keys_through(self.request.last_node)))

    def end_load(self, copy: Copy | None, num_tokens: int, tenant: bytes, *, is_used: bool) -> None:
        """Count a planned load that has ended on every rank. It has no copy if SGLang found no slots for it."""
        if self._is_closed:
            return
        outcome = combine_ranks(self._ranks.gather(copy.outcome if copy else Outcome()))
        if not is_used:
            outcome.reason = outcome.reason or MissReason.CANCELLED
        self._as_leader(self._membership.client.stats.count_load, outcome, num_tokens if is_used else 0, tenant)

    # Saves.

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Start to save a node. If this declines, SGLang offers it again with the next request that uses it."""
        state = self.states.get(self.request) if self.request else None
        if not state or not self._membership.is_sharing:
            return False
        keys = self._keys_through(self.node)
        end = len(keys)
        held = {self.pools[each.name]: range(end - len(each.keys), end) for each in transfers}
        if FULL not in held:
            return False
        start = held[FULL].start
        # SGLang offers a node once, but the pool may have lost it since. The lock on this one holds its ancestors.
        held[FULL] = range(end)
        job = self._ranks.from_leader(self._as_leader(self._planner.plan_save, state, keys, start, held))
        if not job:
            self._saves.append(None)
            return True
        slots = self._slots(transfers, end)
        slots[FULL] = Slots(self._tree.path_device_indices(self.node), end)
        self._saves.append(self._copies.save(job, slots))
        return True

    def num_completed_offloads(self) -> int:
        self._copies.poll()
        running = (index for index, copy in enumerate(self._saves) if copy and not copy.done())
        return next(running, len(self._saves))

    def pop_completed_offload(self) -> bool:
        copy = self._saves.popleft()
        if not copy:
            return True
        outcome = combine_ranks(self._ranks.gather(copy.outcome))
        self._as_leader(self._planner.end_save, copy.job, outcome)
        return outcome.reason is None

    # Each step, and the end.

    def poll(self) -> None:
        self._copies.poll()
        for future, lookup in list(self._fetches.items()):
            assert lookup.fetch
            if future.cancelled():
                self._as_leader(lookup.fetch.cancel)
            elif self._as_leader(lookup.fetch.is_pending):
                continue
            else:
                future.set_result([lookup])
            del self._fetches[future]
        self._as_leader(self._membership.export_metrics)

    def drain(self) -> None:
        self._copies.drain()

    def reset(self) -> None:
        """SGLang flushes its own cache. The pool keeps its blocks."""
        self._cancel_fetches()
        self._copies.drain()
        while self._saves:
            self.pop_completed_offload()

    def close(self) -> None:
        """Other ranks may be gone by now, so nothing from here on waits for them."""
        self._is_closed = True
        self._cancel_fetches()
        self._copies.close()
        self._membership.client.close()

    # SGLang requires these, which belong to its other mode.

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False

    def _look_up(self, new_keys: Sequence[str]) -> Lookup | None:
        local_keys = self._keys_through(self.request.last_node)
        if len(local_keys) * self._tree.page_size != self.request.prefix_len:
            return None  # A part of SGLang's own hit is outside its tree.
        return self._planner.look_up(self.states[self.request], [*local_keys, *new_keys], len(local_keys))

    def _keys_through(self, node: Any) -> list[str]:
        core = self._tree.tree_core
        return [*core.get_prefix_hash_values(node), *core.get_hash_values(node)]

    def _start_load(self, load: Load, transfers: Sequence[Any]) -> Copy:
        if sum(len(each.keys) for each in transfers) != load.job.num_blocks:
            raise ValueError("SGLang expects other pages than mooncake-conn has planned.")  # It computes them then.
        return self._copies.load(load.job, self._slots(transfers, load.end))

    def _slots(self, transfers: Sequence[Any], end: int) -> dict[int, Slots]:
        return {self.pools[each.name]: Slots(each.device_indices, end) for each in transfers}

    def _cancel_fetches(self) -> None:
        for future in self._fetches:
            future.cancel()
        self.poll()

    def _as_leader(self, action: Callable[..., T], *arguments: object) -> T | None:
        """Act on the leader alone. An error must not keep it from the next call that the ranks make together."""
        if not self._ranks.is_leader:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self._membership.stop_planning(explain(error))
            return None
