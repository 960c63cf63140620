"""All that differs between vLLM's releases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import vllm
from vllm.v1.core import kv_cache_utils

from mooncake_conn.client import BlockIds, Group

from ..common.errors import UnsupportedError
from . import patches

VERSION: str = vllm.__version__.partition("+")[0]
RELEASE = ".".join(VERSION.split(".")[:2])
RESERVES_FOR_PARKED = RELEASE not in ("0.32", "0.33")
CONNECTORS_UNLOCK_TOKEN_IDS = RELEASE not in ("0.32", "0.33", "0.34", "0.35")
NULL_BLOCK = 0

FULL = "full_attention"
SLIDING = "sliding_window"
CHUNKED = "chunked_local_attention"
RECURRENT = "mamba"

# By exact class, since a subclass keeps other things in its blocks. 0.32 tells the kind by spec, 0.35 by manager.
_KINDS = {
    "FullAttentionSpec": FULL,
    "MLAAttentionSpec": FULL,
    "SlidingWindowSpec": SLIDING,
    "SlidingWindowMLASpec": SLIDING,
    "ChunkedLocalAttentionSpec": CHUNKED,
    "MambaSpec": RECURRENT,
    "FullAttentionManager": FULL,
    "SlidingWindowManager": SLIDING,
    "ChunkedLocalAttentionManager": CHUNKED,
    "MambaManager": RECURRENT,
}
# vLLM keeps these out of its own prefix cache too. A ring is empty at the end of a block, and a window is replayed.
_REBUILT_KINDS = ("CircularBufferSpec", "CircularBufferManager", "SlidingWindowMLASpec", "SlidingWindowManager")


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table."""

    kind: str
    block_size: int  # The tokens that a block spans, on all context parallel ranks together.
    window_tokens: int | None  # How far back the next token looks.
    specs: dict[str, Any]  # By layer, of this pipeline stage.

    def in_hashes(self, hash_block_size: int) -> Group:
        stride = self.block_size // hash_block_size
        if self.window_tokens is None:
            return Group(stride)
        return Group(stride, window=max(1, math.ceil(self.window_tokens / self.block_size)))


class _GroupView(NamedTuple):
    """A cache group of any release."""

    name: str  # Of the class that tells its kind.
    traits: Any  # Has the block size, and says whether vLLM caches the group.
    rules: Any  # Has the window.
    specs: dict[str, Any]
    keeps_states: bool


def cache_groups(config: Any, cache_config: Any) -> dict[int, CacheGroup]:
    """Return, by id, the groups that a hit needs. vLLM itself rebuilds its ring and replay groups after any hit."""
    groups = {}
    num_context_ranks = config.parallel_config.decode_context_parallel_size
    for group_id, group in enumerate(cache_config.kv_cache_groups):
        view = _view_of(group)
        if not view.keeps_states:
            raise UnsupportedError("vLLM keeps no recurrent state at the ends of blocks. Use --enable-prefix-caching")
        is_cached = view.traits.prefix_cacheable
        is_known = view.name in (_KINDS if is_cached else _REBUILT_KINDS)
        if not is_known or group.host_resident or (is_cached and not group.enable_kv_transfer):
            raise UnsupportedError(f"this model has a kind of KV cache ({view.name}) that is not supported")
        if num_context_ranks > 1 and not (is_cached and _KINDS[view.name] == FULL and view.traits.dcp_sharded):
            raise UnsupportedError(
                "context parallelism is supported only if it splits every layer, and all have full attention. Turn "
                "it off to share KV"
            )
        if is_cached:
            kind = _KINDS[view.name]
            block_size = view.traits.block_size * num_context_ranks
            groups[group_id] = CacheGroup(kind, block_size, _window_tokens(kind, view.rules), view.specs)
    if not groups:
        raise UnsupportedError("this model keeps no KV")
    return groups


def scheduler_block_size(config: Any, cache_config: Any) -> int:
    """Return the number of tokens on whose multiples the blocks of all groups end."""
    block_size = math.lcm(*(_view_of(group).traits.block_size for group in cache_config.kv_cache_groups))
    return int(block_size * config.parallel_config.decode_context_parallel_size)


def num_replayed_tokens(cache_config: Any) -> int:
    """Return how many of a hit's last tokens vLLM computes again, to rebuild a window that it does not cache."""
    views = map(_view_of, cache_config.kv_cache_groups)
    return int(max((view.traits.prefix_replay_tokens for view in views), default=0))


def min_computed_tokens(cache_config: Any) -> int:
    """Return how many tokens a hit must leave to a model that is not all full attention.

    Under batch invariance, recurrent layers must not end a prefill with one token: that runs on the decode kernels.
    """
    views = map(_view_of, cache_config.kv_cache_groups)
    return 2 if any(getattr(view.rules, "prefill_chunk_alignment", 1) > 1 for view in views) else 1


def _view_of(group: Any) -> _GroupView:
    if hasattr(group, "manager_config"):
        rules = group.manager_config.params
        keeps_states = getattr(rules, "enable_prefix_caching", True)
        return _GroupView(group.manager_cls.__name__, group, rules, dict(group.kv_cache_specs), keeps_states)
    traits = group.kv_cache_spec
    specs_by_layer = getattr(traits, "kv_cache_specs", {})
    specs = {layer: specs_by_layer.get(layer, traits) for layer in group.layer_names}
    rules = next(iter(specs_by_layer.values()), traits)
    keeps_states = getattr(rules, "mamba_cache_mode", "align") == "align"
    return _GroupView(type(rules).__name__, traits, rules, specs, keeps_states)


def _window_tokens(kind: str, rules: Any) -> int | None:
    if kind == SLIDING:
        return int(rules.sliding_window - 1 + rules.extra_retained_tokens)
    if kind == CHUNKED:
        return int(rules.attention_chunk_size)
    return 1 if kind == RECURRENT else None


def held_blocks(block_table: Sequence[Any], group: Group, start: int, end: int) -> BlockIds:
    """Return the blocks between two lengths in hashes, less those that a sliding window has passed."""
    indices = range(start // group.stride, end // group.stride)
    return {index: block_table[index].block_id for index in indices if block_table[index].block_id != NULL_BLOCK}


def num_ranks(config: Any) -> int:
    parallel = config.parallel_config
    return int(parallel.tensor_parallel_size * parallel.pipeline_parallel_size)


def num_unhashed_lookahead_blocks(config: Any) -> int:
    """A drafter's KV at the end of a block depends on the next token. From 0.35 on vLLM hashes that token too."""
    return int(config.num_prefill_lookahead_tokens > getattr(config, "num_hash_lookahead_tokens", 0))


def skips_saves_in_early_stages(config: Any) -> bool:
    """With speculation, the older of 0.32's two model runners calls `wait_for_save` in the last stage alone."""
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1
    return bool(is_pipeline and config.speculative_config and not getattr(config, "use_v2_model_runner", True))


def load_start_ns(config: Any) -> int:
    """vLLM names each config by the time at which it was made, which is before any loading. Ray adds a suffix."""
    return int(config.instance_id.partition("_")[0])


def refuses_hits(request: Any) -> bool:
    """Such as a request for the prompt's log-probabilities."""
    name = "skip_reading_external_kv" if hasattr(request, "skip_reading_external_kv") else "skip_reading_prefix_cache"
    return bool(getattr(request, name))


def effective_seed() -> str:
    """Right only once the engine core has started: until then vLLM reports its public default."""
    return str(kv_cache_utils.get_none_hash_seed())


def is_cached_as(block_pool: Any, block_id: int, block_hash: bytes, group: int) -> bool:
    return bool(
        block_pool.blocks[block_id].block_hash == kv_cache_utils.make_block_hash_with_group_id(block_hash, group)
    )


def check_reservations(scheduler: Any) -> None:
    """Raise unless `drop_reservation` can work. Finding out after a failed load would leave the engine stalled."""
    patches.RESERVATIONS.read(scheduler)
    if RESERVES_FOR_PARKED:
        patches.PARKED_RESERVATIONS.read(scheduler)


def drop_reservation(scheduler: Any, request: Any) -> None:
    """From the start of a load, vLLM keeps other loads from the blocks that its request will need."""
    scheduler._inflight_prefills.discard(request)
    if RESERVES_FOR_PARKED:
        scheduler._unreserve_parked(request)
    request.has_failed_kv_load = False  # From 0.36 on, vLLM would ignore our deferral and any later hit.


def is_non_causal(spec: Any) -> bool:
    """From 0.35 on a spec no longer says, and vLLM turns prefix caching off while it builds the configuration."""
    return bool(getattr(spec, "non_causal", False))


def consumer_allows_bare_media(multimodal: Any) -> bool:
    """Return the value that vLLM would give `allow_missing_mm_embeddings` for a KV consumer."""
    return bool(RELEASE == "0.32" or not multimodal.language_model_only or multimodal.enable_mm_embeds)


def adapter_facts(lora_config: Any) -> dict[str, Any]:
    """From 0.35 on a switch drops an adapter's embeddings. Blocks that were stored without this fact may be wrong."""
    return {} if RELEASE in ("0.32", "0.33", "0.34") else patches.LORA_EMBEDDINGS.read(lora_config)


def reads_shards_in_subfolders() -> bool:
    return RELEASE not in ("0.32", "0.33", "0.34")


def request_event_fields(block_pool: Any, request: Any, start: int, end: int) -> dict[str, Any]:
    """Return the fields of the KV event for one block that follow from its request, as vLLM fills them in."""
    if hasattr(block_pool, "generate_event_extra_keys"):
        extra_keys, _ = block_pool.generate_event_extra_keys(request, start, end, 0)
    else:
        extra_keys, _ = kv_cache_utils.generate_block_hash_extra_keys(request, start, end, 0)
    fields = {"extra_keys": kv_cache_utils.to_event_extra_keys([extra_keys]), "session_id": request.session_id}
    if num_lookahead_tokens := getattr(block_pool, "num_hash_lookahead_tokens", 0):
        fields["lookahead_token_ids"] = [request.all_token_ids[end : end + num_lookahead_tokens]]
    return fields
