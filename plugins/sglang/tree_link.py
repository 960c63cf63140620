"""Connects our linker to SGLang's radix tree."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from mooncake_conn.client import RETAIN_PARAMETER, read_tenancy, tenant_of
from mooncake_conn.errors import FaultLog

from ..common.errors import UnsupportedError
from .linker import Linker
from .membership import Membership
from .planner import RequestState, reason_not_to_share
from .weight_updates import WeightGate

# A request waits this long for its load, beyond the tiers' timeouts, and then computes. These are SGLang's defaults.
WAIT_SECONDS = 1.0
WAIT_SECONDS_PER_TOKEN = 0.25 / 1024

_OVERRIDDEN = ("prefetch", "check_prefetch_events", "offload_nodes", "_finish_prefetch")


class TreeLink(UnifiedCacheLinkerWrapper):
    """SGLang's driver of a linker, which here also tells the linker whom a call is for."""

    cache_linker: Linker

    def __init__(
        self, tree: Any, linker: Linker, membership: Membership, gate: WeightGate, *, has_adapters: bool
    ) -> None:
        super().__init__(tree, linker)
        self._membership = membership
        self._gate = gate
        self._has_adapters = has_adapters
        self._faults = FaultLog()

    @staticmethod
    def check_hooks() -> None:
        """Without these, we could not tell which requests may share."""
        missing = [name for name in _OVERRIDDEN if not hasattr(UnifiedCacheLinkerWrapper, name)]
        missing += [name for name in ["checkpoint_into_tree"] if not hasattr(UnifiedRadixCache, name)]
        if missing:
            raise UnsupportedError(f"this SGLang has no {missing[0]}, by which to follow requests. Use SGLang 1.0")

    def attach(self) -> None:
        tree = self.cache
        tiers = self._membership.client.settings.tiers
        tree.prefetch_stop_policy = "timeout"
        tree.prefetch_timeout_base = WAIT_SECONDS + sum(tier.timeout for tier in tiers)
        tree.prefetch_timeout_per_page = WAIT_SECONDS_PER_TOKEN * tree.page_size
        tree.checkpoint_into_tree = functools.partial(self._insert_request, tree.checkpoint_into_tree)
        tree.linker = self
        tree.linker_attachment = self

    def update(self, attach: bool) -> tuple[bool, str]:
        """Answer SGLang's request to attach or detach its linker."""
        return False, "mooncake-conn stays attached. To serve without it, restart without --radix-cache-backend."

    def end_copies(self) -> None:
        """Wait for the copies under way, and give their slots back to SGLang."""
        for request, state in self.prefetches.items():
            if state.lookup_future is not None:  # It would go on to start a load.
                self._cancel_prefetch(request, reason="released")
        self.cache_linker.drain()
        self.cache.check_hicache_events()

    def step_while_paused(self) -> None:
        self._gate.on_pause()
        self.cache.check_hicache_events()

    def prefetch(self, req: Any) -> None:
        if self._membership.is_sharing:
            # A running request holds a row of this pool, on every rank alike.
            rows = self.cache.req_to_token_pool
            self._gate.check(is_idle=rows.available_size() >= rows.size)
        if self._membership.is_sharing and self._may_share(req):
            with self._acting_for(req):
                super().prefetch(req)
                self.cache_linker.touch_unless_looked_up()

    def check_prefetch_events(self) -> None:
        self.cache_linker.poll()
        super().check_prefetch_events()

    def offload_nodes(self, node_ids: Sequence[Any]) -> None:
        for node_id in node_ids:
            self.cache_linker.node = node_id
            super().offload_nodes([node_id])

    def _finish_prefetch(self, request: Any, *, publish: bool) -> None:
        state = self.prefetches.get(request)
        if state and state.lookup_future is None:  # It has got past its lookup.
            num_tokens = len(state.key) - state.device_hit_len
            tenant = tenant_of(state.key.request_cache_salt)
            self.cache_linker.end_load(state.load_future, num_tokens, tenant, is_used=publish)
        super()._finish_prefetch(request, publish=publish)

    def _insert_request(self, insert: Callable[..., None], req: Any, **options: Any) -> None:
        with self._acting_for(req):
            insert(req, **options)

    @contextlib.contextmanager
    def _acting_for(self, req: Any) -> Iterator[None]:
        self.cache_linker.request = req
        try:
            yield
        finally:
            self.cache_linker.request = None

    def _may_share(self, req: Any) -> bool:
        """Judge a request as it is queued, since SGLang drops its media before its last insert."""
        reason = reason_not_to_share(req, has_adapters=self._has_adapters)
        if not reason:
            prompt_end = (len(req.origin_input_ids) - 1) // self.cache.page_size
            retain_seconds = (req.sampling_params.custom_params or {}).get(RETAIN_PARAMETER)
            tenancy = read_tenancy(req._user_cache_salt, retain_seconds, self._faults)
            self.cache_linker.states.setdefault(req, RequestState(req.rid, prompt_end, tenancy))
        elif self._membership.ranks.is_leader and not req.is_retracted:
            self._membership.client.stats.count_unshared(*reason)
        return not reason
