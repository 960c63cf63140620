"""Checks that a hit is safe for an engine at all. Wherever vLLM turns its own prefix cache off, we share nothing."""

from collections.abc import Iterable
from typing import Any

from vllm import envs

from ..common.errors import UnsupportedError
from . import compat, patches
from .launch import GIVEN_SETTINGS, USER_DISABLED_CACHING

_NOT_CAUSAL = "this model is not causal, so the KV of a prefix depends on what follows it"

# vLLM's attention layers make this check themselves, and only while prefix caching is on.
_BACKENDS_WITHOUT_INVARIANT_HITS = frozenset({"FLASHINFER", "TRITON_MLA"})


def check_config(config: Any) -> None:
    """Raise UnsupportedError if a hit could change an answer. Call it once the model is loaded.

    The scheduler and each worker have their own copy of the configuration, and vLLM turns prefix caching off in just
    one of them for some models. So all of them check.
    """
    patches.CHECKED_SETTINGS.read(config)
    _check_parallelism(config)
    _check_model(config.model_config, is_caching=config.cache_config.enable_prefix_caching)
    if config.aux_output_config.enabled:
        raise UnsupportedError(
            "it returns each token's routed experts, which the pool does not keep. Turn "
            "--enable-return-routed-experts off to share KV"
        )
    _check_launch(config)


def check_layers(specs: Iterable[Any], modules: Iterable[Any]) -> None:
    """Make the checks that vLLM bases on a worker's layers, which --no-enable-prefix-caching would skip."""
    if any(map(compat.is_non_causal, specs)):
        raise UnsupportedError(_NOT_CAUSAL)
    for backend in {module.get_attn_backend() for module in modules}:
        name = backend.get_name()
        if not backend.supports_kv_connector():
            raise UnsupportedError(f"the attention backend {name} does not support KV connectors")
        if envs.VLLM_BATCH_INVARIANT and name in _BACKENDS_WITHOUT_INVARIANT_HITS:
            raise UnsupportedError(f"hits would break batch invariance with {name}. Use another attention backend")


def _check_parallelism(config: Any) -> None:
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        raise UnsupportedError("prefill context parallelism is not supported. Turn it off to share KV")
    if compat.skips_saves_in_early_stages(config):
        raise UnsupportedError("this model runner cannot save from a pipeline with speculation. Turn either off")


def _check_model(model: Any, *, is_caching: bool) -> None:
    if model.attn_type in ("encoder_only", "encoder_decoder") or model.is_diffusion:
        raise UnsupportedError(_NOT_CAUSAL)
    if model.is_prefix_caching_supported:
        return
    if model.runner_type == "pooling":
        # This holds even if the user forces prefix caching on: vLLM then warns of crashes and wrong outputs.
        raise UnsupportedError(
            "vLLM does not support prefix caching for this model's pooling: MEAN, CLS and STEP need the output of "
            "every token, and a hit would skip some"
        )
    if not is_caching:
        raise UnsupportedError("vLLM caches this model's prefixes only on request. Use --enable-prefix-caching")


def _check_launch(config: Any) -> None:
    model = config.model_config
    if getattr(model, GIVEN_SETTINGS, None) is None:
        allows_bare_media = model.multimodal_config and model.multimodal_config.allow_missing_mm_embeddings
        danger = ", and vLLM now accepts media embeddings from any client" if allows_bare_media else ""
        raise UnsupportedError(
            f"this plugin did not see the engine's settings{danger}. Build the configuration from EngineArgs, and add "
            "mooncake_conn to VLLM_PLUGINS if that is set"
        )
    if config.cache_config.enable_prefix_caching or getattr(model, USER_DISABLED_CACHING):
        return
    raise UnsupportedError(
        f"vLLM allows no prefix caching for {model.architecture} with this device and these options, so a hit could "
        "change an answer"
    )
