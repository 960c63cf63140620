"""The facts that decide whether two engines' KV bytes are interchangeable, as one rank sees them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from vllm import envs
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from mooncake_conn.client import FORMAT_VERSION
from mooncake_conn.identity import MODEL_ID_PREFIX
from mooncake_conn.settings import Settings
from mooncake_conn.weights import UnknownWeightsError

from ...common.errors import UnsupportedError
from ...common.facts import plain
from .. import compat, patches
from ..compat import CacheGroup
from ..metadata import HeadSharding
from . import checkpoints

# These keep each head's bytes within that head's range of the tensor. Others may spread a head over the page.
_BACKENDS_THAT_SPLIT = frozenset({"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "CPU_ATTN"})
# These follow the tensor parallel size or the allocation, and change no byte of a block.
_SPEC_NOISE = frozenset({"num_kv_heads", "page_size_padded", "block_stride_alignment", "num_speculative_blocks"})


def model_facts(config: Any, settings: Settings, model: torch.nn.Module | None) -> dict[str, Any]:
    """Return the facts that hold for every rank, less the model's weights. One rank on each host calls it."""
    model_config = config.model_config
    cache = config.cache_config
    multimodal = model_config.multimodal_config
    facts = {
        "load format": "files" if checkpoints.reads_files(config.load_config) else config.load_config.load_format,
        "model config": model_config.hf_config.to_dict(),
        "model implementation": model_config.model_impl,
        "long rope": _long_rope(model_config, model),
        "multimodal": multimodal and _multimodal_settings(multimodal),
        "media processor": multimodal and _processor(config, settings),
        "dtype": model_config.dtype,
        "quantization": model_config.quantization,
        "quantization config": model_config.quantization_config,
        "KV cache dtype": cache.cache_dtype,
        "KV sharing fast prefill": cache.kv_sharing_fast_prefill,
        "block size": cache.block_size,
        "layout": cache.get_resolved_kv_cache_layout(),
        "pipeline parallel size": config.parallel_config.pipeline_parallel_size,
        "vLLM version": compat.VERSION,
        "format": FORMAT_VERSION,
    }
    package = type(model).__module__
    if ".transformers" in package:
        facts["transformers version"] = transformers.__version__  # Its code runs the model.
    elif not package.startswith("vllm."):
        facts["model class"] = f"{package}.{type(model).__qualname__}"  # A plugin has registered it.
    if envs.VLLM_BATCH_INVARIANT:
        facts["batch invariance"] = True  # Such an engine promises the same bits, which others' KV would break.
    drafter = drafter_with_kv(config)
    if drafter:
        is_own_checkpoint = drafter.model != model_config.model
        facts["drafter"] = {
            "method": config.speculative_config.method,
            "lookahead": config.num_prefill_lookahead_tokens,
            "config": drafter.hf_config.to_dict(),
            "quantization": drafter.quantization,
            "weights": _weights(config, drafter, settings, None) if is_own_checkpoint else None,
        }
    return {name: plain(value) for name, value in facts.items()}


def context_parallel_facts(config: Any) -> dict[str, int]:
    """vLLM may change the interleaving until it has made its KV cache."""
    parallel = config.parallel_config
    size = parallel.decode_context_parallel_size
    interleaving = parallel.cp_kv_cache_interleave_size
    return {"context parallel size": size, "context parallel interleaving": interleaving} if size > 1 else {}


def starting_weights(config: Any, settings: Settings, model: torch.nn.Module | None) -> str:
    """Return the fact "weights" for what the engine has loaded at its start. This reads the files."""
    return _weights(config, config.model_config, settings, model)


def device_fact(tensors: Sequence[torch.Tensor], *, is_quantized: bool) -> str | None:
    """Return the kind of GPU if it decides the bytes of KV: kinds differ in how they encode and pack quantized KV."""
    if not tensors or not (is_quantized or envs.VLLM_BATCH_INVARIANT):
        return None
    capability = current_platform.get_device_capability(tensors[0].device.index or 0)
    return capability and f"{current_platform.device_name} {capability.major}.{capability.minor}"


def _multimodal_settings(multimodal: Any) -> dict[str, Any]:
    # The last one changes no KV, but stored blocks carry it. It is a consumer's value whatever the engine's role.
    settings = patches.MULTIMODAL_SETTINGS.read(multimodal)
    return settings | {"allow_missing_mm_embeddings": compat.consumer_allows_bare_media(multimodal)}


def drafter_with_kv(config: Any) -> Any:
    speculation = config.speculative_config
    has_kv = speculation and (config.num_prefill_lookahead_tokens or config.num_lookahead_tokens)
    return speculation.draft_model_config if has_kv else None


def _weights(config: Any, model_config: Any, settings: Settings, model: torch.nn.Module | None) -> str:
    is_drafter = model_config is not config.model_config
    if settings.model_id and not is_drafter:
        return MODEL_ID_PREFIX + settings.model_id
    try:
        return checkpoints.model_digest(model_config, config.load_config, compat.load_start_ns(config), model)
    except UnknownWeightsError as error:
        if settings.model_id:
            return MODEL_ID_PREFIX + settings.model_id
        raise UnsupportedError(
            f"the {'drafter' if is_drafter else 'model'}'s weights cannot be identified: {error}. Restart on files "
            "that stay as they are, or vouch for the weights with the setting 'model_id'"
        ) from None


def _processor(config: Any, settings: Settings) -> str | None:
    """vLLM hashes media as they arrive, before these files decide what the model sees of them."""
    try:
        return checkpoints.processor_digest(config.model_config, compat.load_start_ns(config))
    except UnknownWeightsError as error:
        if settings.model_id:
            return None
        raise UnsupportedError(f"its media processor cannot be identified: {error}. Restart it") from None


def _long_rope(model_config: Any, model: torch.nn.Module | None) -> bool | list[bool]:
    """LongRoPE takes its long or its short factors for all positions, by max_model_len. Layers may differ in that."""
    modules = model.modules() if model else ()
    switches = [bool(module.use_long_rope) for module in modules if hasattr(module, "use_long_rope")]
    text = model_config.hf_text_config
    rope = getattr(text, "rope_parameters", None) or {}
    ropes_by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    for each in ropes_by_layer_type or ([] if switches else [rope]):
        if each.get("rope_type") == "longrope":
            short = each.get("original_max_position_embeddings") or getattr(text, "original_max_position_embeddings", 0)
            switches.append(model_config.max_model_len > short)
    return switches if len(set(switches)) > 1 else any(switches)


def sharding(group: CacheGroup, config: Any, model: torch.nn.Module | None) -> HeadSharding:
    """Under context parallelism, ranks with the same heads hold other tokens."""
    by_head = _head_sharding(group, config, model)
    num_ranks = config.parallel_config.tensor_parallel_size
    size = config.parallel_config.decode_context_parallel_size
    if size == 1:
        return by_head
    if parallel_state.get_dcp_group().rank_in_group != parallel_state.get_tp_group().rank_in_group % size:
        raise UnsupportedError("its context parallel ranks are in an unknown order. Upgrade mooncake-conn")
    if num_ranks % (by_head.num_shards * size):
        return HeadSharding(num_ranks, num_heads=0)
    return HeadSharding(by_head.num_shards * size, by_head.num_heads, token_shards=size)


def _head_sharding(group: CacheGroup, config: Any, model: torch.nn.Module | None) -> HeadSharding:
    modules = config.compilation_config.static_forward_context
    num_ranks = config.parallel_config.tensor_parallel_size
    if group.kind == compat.RECURRENT:
        return HeadSharding(1 if all(spec.tp_replicated for spec in group.specs.values()) else num_ranks, num_heads=0)
    # With more ranks than heads, neighbouring ranks hold the same one. The most heads of any layer is the safe count.
    owners = [each for each in (config.model_config, drafter_with_kv(config)) if each]
    totals = [each.get_total_num_kv_heads() for each in owners]
    for module in model.modules() if model else ():
        if any(getattr(child, "layer_name", None) in group.specs for child in module.children()):
            totals.append(getattr(module, "total_num_kv_heads", 1))
    most = max(
        spec.max_tp_shards or (max(totals) if spec.num_kv_heads == 1 else num_ranks) for spec in group.specs.values()
    )
    num_shards = most if most < num_ranks and num_ranks % most == 0 else num_ranks
    if all(_splits_by_head(spec, modules[name]) for name, spec in group.specs.items()):
        return HeadSharding(num_shards, math.gcd(*(spec.num_kv_heads * num_shards for spec in group.specs.values())))
    return HeadSharding(num_shards, num_heads=0)


def _splits_by_head(spec: Any, module: Any) -> bool:
    return spec.max_tp_shards == 1 or (  # MLA: every rank has it all.
        spec.num_head_slots is None
        and spec.state_content_bytes is None
        and spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR")
        and all(isinstance(scale, float) for scale in _scales(module))
        and module.get_attn_backend().get_name() in _BACKENDS_THAT_SPLIT
    )


def layer_facts(group: CacheGroup, tensors: Mapping[str, torch.Tensor], num_shards: int, config: Any) -> dict[str, Any]:
    """Describe a cache group's layers in a way that does not depend on how their heads are split."""
    modules = config.compilation_config.static_forward_context
    layers = []
    for name, spec in group.specs.items():
        fields = {each.name: getattr(spec, each.name) for each in dataclasses.fields(spec)}
        _, num_heads, *rest = tensors[name].shape
        layers.append(
            {key: plain(value) for key, value in fields.items() if key not in _SPEC_NOISE}
            | {"name": name, "heads": num_heads * num_shards, "kernel block": rest, "scales": _scales(modules[name])}
        )
    keys = dict.fromkeys(key for layer in layers for key in layer)
    described = {key: _collapsed([layer.get(key) for layer in layers]) for key in keys}
    return {
        "layers": described | {"kind": group.kind, "window": group.window_tokens},
        "attention": _collapsed([_backend(modules[name]) for name in group.specs]),
    }


def _scales(module: Any) -> list[float | list[float]]:
    if isinstance(module, Attention):
        patches.KV_SCALES.read(module)  # Other kinds of layer may have none.
    scales = [getattr(module, name, None) for name in patches.KV_SCALES.names]
    return [float(each) if each.numel() == 1 else each.flatten().tolist() for each in scales if each is not None]


def _backend(module: Any) -> str:
    """On a CPU, each instruction set packs the same shape in its own way."""
    return f"{module.get_attn_backend().get_name()} {getattr(module, 'isa', '')}".strip()


def _collapsed(values: Sequence[object]) -> object:
    return values[0] if all(value == values[0] for value in values) else list(values)
