"""What the connector remembers of a request, and how much of a request may be shared at all."""

import sys
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from mooncake_conn.client import MAX_CHAIN_BLOCKS, ModelCache, Prefetch, Prefix, Stats
from mooncake_conn.errors import FaultLog, printable
from mooncake_conn.weights import UnknownWeightsError

from ...common.files import AdapterDigests
from ...common.jobs import Adapter
from .. import compat, patches

MAX_DIGEST_SECONDS = 5.0  # After this, a request no longer waits for its adapter's digest.


@dataclass(eq=False)
class RequestState:
    """Lengths count block hashes, unless their names say otherwise."""

    request: Any
    cache: ModelCache  # The identity that it was admitted under.
    prefix: Prefix
    hash_block_size: int
    lookahead_blocks: int = 0  # A block is named by the hash this far after its own.
    adapter: Adapter | None = None
    pending_digest: Future[str] | None = None  # Of its adapter. Until then its blocks have no names.
    digest_deadline: float = 0
    max_length: int = MAX_CHAIN_BLOCKS
    max_load_tokens: int = sys.maxsize  # Beyond what vLLM's own cache has.
    max_save_tokens: int = sys.maxsize  # From the start of the prompt.
    may_save: bool = True
    num_holds: int = 0  # Its saves that hold blocks.
    weights_report: int = 0  # The workers' last report of their weights when it was admitted.
    is_for_decoder: bool = False  # Another engine will load its prompt, and go on.
    is_prefilled: bool = False  # Another engine has computed its prompt, which it has yet to load.

    # Its progress. A preemption starts it over, with a new lookup and new saves.
    num_preemptions: int = 0
    num_local_tokens: int = 0  # What vLLM's own cache had at the last lookup.
    oldest_step: int = 0  # None of its KV was computed before this step.
    is_admitted: bool = False
    has_loaded: bool = False
    is_parked: bool = False  # Its last blocks were allocated for our load, and not to run or for another connector's.
    has_prefetched: bool = False
    prefetch: Prefetch | None = None
    num_planned: int = 0  # The blocks before this have been considered for saving.
    num_announced: int = 0
    has_failed_load: bool = False
    copied_block_index: int | None = None  # The block that began as a copy of another request's.

    @property
    def length(self) -> int:
        """How many of its blocks have a name, and may be shared."""
        if self.pending_digest:
            return 0
        return max(0, min(len(self.request.block_hashes) - self.lookahead_blocks, self.max_length))

    @property
    def prompt_end(self) -> int:
        """The longest hit that leaves a token of the prompt to compute."""
        return int(self.request.num_prompt_tokens - 1) // self.hash_block_size - self.lookahead_blocks

    def update_prefix(self) -> Prefix:
        """Return the prefix, with the hashes that vLLM has added since the last call."""
        start = self.lookahead_blocks + len(self.prefix)
        stop = self.lookahead_blocks + self.length
        if stop > start:
            self.prefix.extend(self.request.block_hashes[start:stop])
        return self.prefix

    def start_over_if_preempted(self) -> None:
        if self.num_preemptions != self.request.num_preemptions:
            self.num_preemptions = self.request.num_preemptions
            self.start_over()

    def start_over(self) -> None:
        self.num_planned = 0
        self.is_admitted = False
        self.has_loaded = False
        self.is_parked = False
        self.has_prefetched = False


class Admission:
    """Makes the state for each new request."""

    def __init__(self, config: Any, cache_config: Any, stats: Stats) -> None:
        self._config = config
        self._cache_config = cache_config
        self._stats = stats
        self._adapter_digests = AdapterDigests()
        self._faults = FaultLog()

    def admit(self, request: Any, cache: ModelCache) -> RequestState:
        state = RequestState(
            request,
            cache,
            cache.new_prefix(),
            self._cache_config.hash_block_size,
            lookahead_blocks=compat.num_unhashed_lookahead_blocks(self._config),
            max_load_tokens=self._token_limit(request, "max_load_tokens"),
            max_save_tokens=self._token_limit(request, "max_offload_tokens"),
        )
        if request.resumable:
            self._restrict(state, 0, "streaming", "A request with streamed input may rewrite its tokens.")
        elif request.lora_request:
            self._start_digest(state)
        if request.mm_features and self._names_media_by_counter():
            self._stop_before_media(state)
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
        state.digest_deadline = time.monotonic() + MAX_DIGEST_SECONDS
        try:
            state.pending_digest = self._adapter_digests.digest(state.request.lora_request.lora_path)
        except UnknownWeightsError as error:
            self._leave_unshared(state, error)

    def _leave_unshared(self, state: RequestState, cause: object) -> None:
        self._restrict(state, 0, "adapter", f"Its LoRA adapter cannot be identified: {cause}.")

    def _add_adapter(self, state: RequestState, digest: str) -> None:
        """Key the blocks by the adapter's content. vLLM hashes only its name and path, and files can change."""
        lora = state.request.lora_request
        settings = [repr(value) for value in patches.LORA_SETTINGS.read(self._config.lora_config).values()]
        state.adapter = Adapter(lora.lora_int_id, lora.lora_path, digest)
        state.prefix = state.cache.new_prefix({"adapter": digest, "settings": settings})

    def _names_media_by_counter(self) -> bool:
        multimodal = self._config.model_config.multimodal_config
        has_media_cache = multimodal is not None and multimodal.mm_processor_cache_gb > 0
        return not (self._config.cache_config.enable_prefix_caching or has_media_cache)

    def _stop_before_media(self, state: RequestState) -> None:
        first_media = min(feature.mm_position.offset for feature in state.request.mm_features)
        num_text_tokens = first_media - self._config.num_prefill_lookahead_tokens
        explanation = (
            "vLLM names media by a counter, not by content, so only the text before the first is shared. Use "
            "--enable-prefix-caching, or a --mm-processor-cache-gb above 0."
        )
        self._restrict(state, num_text_tokens // state.hash_block_size - state.lookahead_blocks, "media", explanation)

    def _restrict(self, state: RequestState, length: int, kind: str, explanation: str) -> None:
        state.max_length = max(0, min(state.max_length, length))
        self._stats.count_unshared(kind, explanation, is_partly_shared=length > 0)
