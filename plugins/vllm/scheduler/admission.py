"""Makes the state for each new request, and decides how much of it may be shared at all."""

import sys
import time
from typing import Any

import numpy as np
import xxhash
from vllm.lora.request import LoRARequest

from mooncake_conn.client import RETAIN_PARAMETER, ModelCache, SpreadCache, Stats, read_tenancy
from mooncake_conn.errors import FaultLog, printable
from mooncake_conn.weights import UnknownWeightsError

from ...common.jobs import Adapter
from ...common.weights.files import AdapterDigests
from .. import compat, media, patches, user_settings
from ..launch import GIVEN_SETTINGS
from ..settings_table import Effect
from .request_state import RequestState

MAX_DIGEST_SECONDS = 5.0  # After this, a request no longer waits for its adapter's digest.
NUM_MEDIA_BUCKETS = 1 << 23
DEFAULT_HINT_SECONDS = 300  # As in vLLM's own offloading.

_CLIENT_NAMED_MEDIA = (
    "A medium is not known to be named by its content, so only what comes before it is shared. Send it without a "
    "uuid, and use --enable-prefix-caching or a --mm-processor-cache-gb above 0."
)
_AMBIGUOUS_EMBEDDINGS = (
    "A prompt's embeddings did not show which of its positions are tokens, and vLLM does not hash that. Send rows of "
    "zeros for tokens, and for nothing else."
)


class Admission:
    def __init__(self, config: Any, cache_config: Any, stats: Stats) -> None:
        self._config = config
        self._cache_config = cache_config
        self._stats = stats
        self._adapter_digests = AdapterDigests()
        self._faults = FaultLog()
        # vLLM's own caches keep what a request brought under its names, and give it to later requests with those names.
        self._client_named_media = np.zeros(NUM_MEDIA_BUCKETS, np.bool_)
        self._had_ambiguous_embeddings = False

    def inspect(self, request: Any) -> None:
        """Note what a request may leave in vLLM's own caches. Call it also for requests that are not shared."""
        if request.mm_features:
            by_content = media.content_named(request)
            for index, feature in enumerate(request.mm_features):
                self._client_named_media[_bucket(feature)] |= index not in by_content
        if request.prompt_embeds is not None and not self._had_ambiguous_embeddings:
            self._had_ambiguous_embeddings = self._config.cache_config.enable_prefix_caching and _is_ambiguous(request)

    def admit(self, request: Any, cache: ModelCache) -> RequestState:
        variant: dict[str, object] = dict(user_settings.of_request(request))
        for name in variant:
            if user_settings.effect_of(name) is None:
                self._faults.warn(name, f"The field {name} is unknown here, so only requests that agree on it share.")
        tenancy = read_tenancy(request.cache_salt, _retain_seconds(request), self._faults)
        state = RequestState(
            request,
            cache,
            cache.new_prefix(variant or None, tenancy),
            self._cache_config.hash_block_size,
            lookahead_blocks=compat.num_unhashed_lookahead_blocks(self._config),
            variant=variant,
            tenancy=tenancy,
            max_load_tokens=self._token_limit(request, "max_load_tokens"),
            max_save_tokens=self._token_limit(request, "max_offload_tokens"),
        )
        if request.resumable:
            self._restrict(state, 0, "streaming", "A request with streamed input may rewrite its tokens.")
        elif request.lora_request and isinstance(cache, SpreadCache):
            # One host would have stored its parts by the time that another found other files.
            self._restrict(state, 0, "adapter", "Its LoRA adapter cannot be checked on all of the engine's hosts.")
        elif request.lora_request:
            self._start_digest(state)
        if request.prompt_embeds is not None and (self._had_ambiguous_embeddings or _is_ambiguous(request)):
            self._restrict(state, 0, "media", _AMBIGUOUS_EMBEDDINGS)
        self._stop_before_client_named_media(state)
        return state

    def is_ready(self, state: RequestState) -> bool:
        """Return whether a request can be looked up. One with a new adapter waits for its digest."""
        digest = state.pending_digest
        if digest is None:
            return True
        if not digest.done() and time.monotonic() < state.digest_deadline:
            return False
        try:
            self._add_adapter(state, digest.result(timeout=0))
        except UnknownWeightsError as error:
            self._leave_unshared(state, error)
        except TimeoutError:
            self._leave_unshared(state, f"its files took over {MAX_DIGEST_SECONDS:g} s to read")
        state.pending_digest = None
        return True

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

    def _start_digest(self, state: RequestState) -> None:
        lora = state.request.lora_request
        if type(lora) is not LoRARequest:
            self._leave_unshared(state, f"a {type(lora).__name__} may bring other tensors than its files have")
            return
        state.digest_deadline = time.monotonic() + MAX_DIGEST_SECONDS
        try:
            state.pending_digest = self._adapter_digests.digest(lora.lora_path)
        except UnknownWeightsError as error:
            self._leave_unshared(state, error)

    def _leave_unshared(self, state: RequestState, cause: object) -> None:
        self._restrict(state, 0, "adapter", f"Its LoRA adapter cannot be identified: {cause}.")

    def _add_adapter(self, state: RequestState, files_digest: str) -> None:
        """Key the blocks by the adapter's content. vLLM hashes only its name and path, and files can change."""
        lora = state.request.lora_request
        lora_config = self._config.lora_config
        state.adapter = Adapter(lora.lora_int_id, lora.lora_path, user_settings.adapter_name(lora, files_digest))
        settings = [repr(value) for value in patches.LORA_SETTINGS.read(lora_config).values()]
        state.variant |= {"adapter": state.adapter.name, "settings": settings, **compat.adapter_facts(lora_config)}
        for name, digest in getattr(self._config.model_config, GIVEN_SETTINGS).items():
            if user_settings.effect_of(name) == Effect.CHANGES_ADAPTERS:
                state.variant[name] = digest
        state.prefix = state.cache.new_prefix(state.variant, state.tenancy)

    def _stop_before_client_named_media(self, state: RequestState) -> None:
        features = state.request.mm_features or ()
        offsets = [each.mm_position.offset for each in features if self._client_named_media[_bucket(each)]]
        if offsets:
            num_tokens = min(offsets) - self._config.num_prefill_lookahead_tokens
            self._restrict(
                state, num_tokens // state.hash_block_size - state.lookahead_blocks, "media", _CLIENT_NAMED_MEDIA
            )

    def _restrict(self, state: RequestState, length: int, kind: str, explanation: str) -> None:
        state.max_length = max(0, min(state.max_length, length))
        self._stats.count_unshared(kind, explanation, is_partly_shared=length > 0)


def _retain_seconds(request: Any) -> object:
    """Return the request's own parameter, or else the time in the last of its hints for vLLM's offloading."""
    params = request.kv_transfer_params
    if isinstance(params, dict) and params.get(RETAIN_PARAMETER) is not None:
        return params[RETAIN_PARAMETER]
    for action in reversed(request.kv_hints.actions if request.kv_hints else ()):
        match action.action_type, action.action_version.partition(".")[0], action.payload.get("ttl_s"):
            case "cpu.retain", "1", seconds:
                return DEFAULT_HINT_SECONDS if seconds is None else seconds
            case "cpu.release", "1", _:
                return 0
    return None


def _bucket(feature: Any) -> int:
    """Names that meet in one bucket can only cost a miss."""
    name = feature.mm_hash or feature.identifier
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace")) % NUM_MEDIA_BUCKETS


def _is_ambiguous(request: Any) -> bool:
    """The hash covers the embeddings, and so the mask too if the tokens' rows are those of zeros."""
    is_zero = (~request.prompt_embeds.any(dim=1)).tolist()
    return bool(is_zero != list(request.prompt_is_token_ids or [False] * len(is_zero)))
