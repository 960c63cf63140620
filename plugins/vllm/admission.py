"""Decides how much of a request can be shared, and under which namespace."""

import sys
from typing import Any

from mooncake_conn.errors import FaultLog, printable
from mooncake_conn.identity import part_digest
from mooncake_conn.pool.eviction import Chain
from mooncake_conn.weights import UnknownWeightsError

from . import compat, patches
from .adapters import AdapterFiles
from .catalog import Tracked
from .membership import Membership
from .metrics import Counts


class Admission:
    def __init__(self, config: Any, membership: Membership, counts: Counts) -> None:
        self._config, self._membership, self._counts = config, membership, counts
        self._adapter_files = AdapterFiles()
        self._faults = FaultLog()
        self._shift = compat.num_unhashed_lookahead_blocks(config)
        multimodal = config.model_config.multimodal_config
        has_media_cache = multimodal is not None and multimodal.mm_processor_cache_gb > 0
        self._media_has_counted_names = not (config.cache_config.enable_prefix_caching or has_media_cache)

    def track(self, request: Any, hash_block_size: int) -> Tracked:
        base = self._membership.base
        tracked = Tracked(request, base, Chain(base), shift=self._shift)
        tracked.max_load_tokens = self._token_limit(request, "max_load_tokens")
        tracked.max_save_tokens = self._token_limit(request, "max_offload_tokens")
        if request.resumable:
            self._restrict(tracked, 0, "streaming", "A request with streamed input may rewrite its tokens.")
        elif request.lora_request:
            self._add_adapter(tracked)
        if request.mm_features and self._media_has_counted_names:
            num_tokens = min(each.mm_position.offset for each in request.mm_features)
            length = (num_tokens - self._config.num_prefill_lookahead_tokens) // hash_block_size - self._shift
            reason = (
                "vLLM names media by a counter, not by content, so only the text before the first is shared. Use "
                "--enable-prefix-caching, or a --mm-processor-cache-gb above 0."
            )
            self._restrict(tracked, length, "media", reason)
        return tracked

    def _token_limit(self, request: Any, name: str) -> int:
        """Read one of the limits that vLLM's own offloading takes from a request."""
        params = request.kv_transfer_params
        limit = params.get(name) if isinstance(params, dict) else None
        if type(limit) is int and limit >= 0:
            return limit
        if limit is not None:
            shown = printable(repr(limit), limit=80)
            self._faults.warn(name, f"A request's {name} of {shown} is ignored. Use a whole number from 0.")
        return sys.maxsize

    def _add_adapter(self, tracked: Tracked) -> None:
        try:
            tracked.adapter = self._adapter_files.identify(tracked.request.lora_request)
        except UnknownWeightsError as error:
            self._restrict(tracked, 0, "adapter", f"Its LoRA adapter cannot be identified: {error}.")
            return
        settings = [repr(value) for value in patches.LORA_SETTINGS.read(self._config.lora_config).values()]
        tracked.base = part_digest(tracked.base, {"adapter": tracked.adapter.digest, "settings": settings})

    def _restrict(self, tracked: Tracked, length: int, kind: str, reason: str) -> None:
        tracked.max_length = max(0, min(tracked.max_length, length))
        self._counts.add("unshared_requests", 1, kind)
        self._faults.warn(kind, f"A request is served {'partly ' if length > 0 else ''}without the cache. {reason}")
