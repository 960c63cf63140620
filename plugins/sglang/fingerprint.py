"""The facts that decide whether two engines' KV bytes are interchangeable, and the flags that make them agree."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt.model_loader.loader import DefaultModelLoader

from mooncake_conn.client import FORMAT_VERSION
from mooncake_conn.identity import ALGORITHM_FACT, ENGINE_FACT, MODEL_ID_PREFIX
from mooncake_conn.settings import Settings
from mooncake_conn.weights import UnknownWeightsError, digest_files, matching_files

from ..common.errors import UnsupportedError
from ..common.facts import plain
from ..common.weights.files import local_copy
from .kv_pools import FULL, CacheGroup

ENGINE_KIND = "SGLang"
HASH_ALGORITHM = "sglang-sha256"

# The options that change KV, and that show in no other fact.
_OPTIONS = (
    "training_free_loop",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "modelopt_quant",
    "rl_quant_profile",
    "prefill_kv_cache_dequant_dtype",
    "enable_quant_communications",
    "enable_w4a4_mxfp4_megamoe",
    "flashinfer_mxfp4_moe_precision",
    "flashinfer_a2a_dispatch_type",
    "deepep_dispatcher_output_dtype",
    "enable_deterministic_inference",
    "rl_on_policy_target",
)

# Messages list differences in this order.
FIXES = {
    "weights": "serve the same checkpoint, with the same updates since the start",
    "dtype": "use the same --dtype",
    "block size": "use the same --page-size",
    "KV cache dtype": "use the same --kv-cache-dtype",
    "quantization": "use the same --quantization",
    "load format": "use the same --load-format",
    "SGLang version": "run the same version of SGLang",
    "model config": "use the same config.json and --json-model-override-args",
    "model implementation": "use the same --model-impl",
    "window pool": "give --disable-hybrid-swa-memory to every engine, or to none",
    **{name: f"use the same --{name.replace('_', '-')}" for name in _OPTIONS},
    "tensor parallel size": "use the same --tp-size, since inference is deterministic",
    "kind of GPU": "use the same kind of GPU, or KV that is neither quantized nor deterministic",
    "attention": "use the same --attention-backend",
}


def model_facts(
    runner: Any, arguments: Mapping[str, Any], groups: Mapping[int, CacheGroup], weights: str
) -> dict[str, Any]:
    config = runner.model_config
    facts = {
        ENGINE_FACT: ENGINE_KIND,
        ALGORITHM_FACT: HASH_ALGORITHM,
        "weights": weights,
        "load format": "files" if type(runner.loader) is DefaultModelLoader else arguments["load_format"],
        "model config": config.hf_config.to_dict(),
        "model implementation": type(runner.model).__name__,
        "dtype": config.dtype,
        "quantization": config.quantization,
        "KV cache dtype": groups[FULL].facts["dtype"],
        "block size": runner.page_size,
        "window pool": len(groups) > 1,
        "layers": {f"group {group_id}": group.facts for group_id, group in groups.items()},
        "attention": [runner.prefill_attention_backend_str, runner.decode_attention_backend_str],
        "SGLang version": sglang.__version__,
        "format": FORMAT_VERSION,
        **{name: arguments[name] for name in _OPTIONS},
    }
    # Such an engine promises the same bits, which KV from other hardware would break.
    is_deterministic = arguments["enable_deterministic_inference"]
    if is_deterministic:
        facts["tensor parallel size"] = arguments["tp_size"]
    device = groups[FULL].tensors.device
    is_quantized = any(group.facts["dtype"].itemsize == 1 for group in groups.values())
    if device.type == "cuda" and (is_quantized or is_deterministic):
        major, minor = torch.cuda.get_device_capability(device)
        facts["kind of GPU"] = f"{'rocm' if torch.version.hip else 'cuda'} {major}.{minor}"
    return {name: plain(value) for name, value in facts.items()}


def check_model(runner: Any) -> None:
    """Refuse the models whose KV does not follow from the tokens before it."""
    config = runner.model_config
    if config.is_encoder_decoder or not config.is_generation:
        raise UnsupportedError("its model is not a decoder that generates text")
    text = config.hf_text_config
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    kinds = {rope.get("rope_type"), rope.get("type")}
    has_two_tables = any(hasattr(module, "long_short_cos_sin_cache") for module in runner.model.modules())
    if has_two_tables or kinds & {"longrope", "su"}:
        raise UnsupportedError("SGLang chooses this model's LongRoPE factors by the other requests in a batch")


def loaded_weights(runner: Any, settings: Settings, load_start_ns: int) -> str:
    if settings.model_id:
        return MODEL_ID_PREFIX + settings.model_id
    try:
        if type(runner.loader) is not DefaultModelLoader:
            raise UnknownWeightsError(f"{type(runner.loader).__name__} does not read them from plain files")
        return checkpoint_digest(runner, load_start_ns)
    except UnknownWeightsError as error:
        raise UnsupportedError(
            f"the model's weights cannot be identified: {error}. Restart on files that stay as they are, or vouch "
            "for the weights with the setting 'model_id'"
        ) from None


def checkpoint_digest(runner: Any, load_start_ns: int) -> str:
    """Digest the files that the runner has loaded last. SGLang's own loader says which they are."""
    config = runner.model_config
    if getattr(runner.model, "secondary_weights", None):
        raise UnknownWeightsError("this model takes some of them from a second checkpoint")
    folder = local_copy(config.model_path, config.revision, runner.load_config.download_dir)
    commit = getattr(config.hf_config, "_commit_hash", None)
    if commit and not os.path.exists(config.model_path) and folder.name != commit:
        raise UnknownWeightsError(f"{config.model_path} is not at the revision that the engine started with")
    source = DefaultModelLoader.Source.init_new(config, runner.model)
    try:
        _, names, _ = DefaultModelLoader(runner.load_config)._prepare_weights(
            str(folder),
            None,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
            source.safetensors_index_file,
            verify_checksum=False,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise UnknownWeightsError(f"its files cannot be listed ({error})") from None
    files = sorted(map(Path, names))
    if config.quantization:
        files += matching_files(folder, "*quant*config.json")
    return digest_files([*files, *matching_files(folder, "*.py")], load_start_ns)
