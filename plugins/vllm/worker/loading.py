"""How vLLM loads weights into a live model, as far as naming them needs it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MMEncoderAttention
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform

from ...common.checksums import TensorRef
from .. import compat, patches
from .fingerprint import drafter_with_kv

# A checkpoint may leave these out. The monitor compares their values with those at the start.
KV_SCALES = ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")
_OPTIONAL = frozenset(
    {*KV_SCALES, "q_scale", "k_scale", "v_scale", "prob_scale"}
    # These follow from the parallel layout.
    | {"_expert_map", "expert_mask", "expert_global_to_physical", "expert_physical_to_global", "expert_local_to_global"}
)
_NEVER_REBUILT = ("bias", "e_score_correction_bias")

# They hand whole tensors of a checkpoint to `load_weights`, unless they follow a plan that bypasses it.
_PLAIN_TRANSFER_ENGINES = frozenset({"NCCLWeightTransferEngine", "IPCWeightTransferEngine"})
_PLAIN_MOE_BACKENDS = ("TRITON", "BATCHED_TRITON")


class VllmLoading:
    """Implements the ledger's `Loading`."""

    def __init__(self, model: torch.nn.Module, config: Any) -> None:
        self._model = model
        self._config = config

    def loadable(self) -> Iterator[TensorRef]:
        for module in self._model.modules():
            # vLLM remembers each module's tensors as they were before it processed them.
            parameters, buffers = patches.REBUILD.read(layerwise.get_layerwise_info(module))["restore_metadata"]
            live = dict(module.named_parameters(recurse=False))
            names = [*parameters, *(name for name in buffers if name not in module._non_persistent_buffers_set)]
            names += [name for name in live if name in _NEVER_REBUILT or not (parameters or buffers)]
            sizes = {name: tensor.numel() for name, tensor in (live | parameters | buffers).items()}
            yield from (TensorRef(module, name) for name in names if name not in _OPTIONAL and sizes[name])

    def num_bytes(self, tensor: torch.Tensor) -> int:
        return int(getattr(tensor, "weight_loader_numel", tensor.numel())) * tensor.element_size()

    def rebuild_of(self, module: torch.nn.Module) -> object | None:
        token: object | None = layerwise.get_layerwise_info(module).kernel_tensors
        return token

    def is_rebuilding(self) -> bool:
        return any(self.rebuild_of(module) is not None for module in self._model.modules())

    def takes_plain_writes(self, module: torch.nn.Module) -> bool:
        if self._derives_weights:
            return False
        method: Any = getattr(module, "quant_method", None)
        kind = type(method).__name__
        if method is None or kind == "UnquantizedEmbeddingMethod":
            return True  # A CPU keeps a packed copy of the head, but that has no part in KV.
        if kind == "UnquantizedLinearMethod":
            # A CPU packs a linear layer's weight and drops it, or packs a convolution's in place.
            weight: Any = module.weight
            return bool(current_platform.is_cuda_alike() or (current_platform.is_cpu() and weight.ndim == 2))
        backend = getattr(getattr(method, "unquantized_backend", None), "name", None)
        return kind == "UnquantizedFusedMoEMethod" and backend in _PLAIN_MOE_BACKENDS and current_platform.is_cuda()

    def obstacle(self) -> str | None:
        """Return why no update of this engine can be named, if none can."""
        config = self._config
        if drafter_with_kv(config):
            return "its drafter keeps KV, and has weights of its own"
        if config.parallel_config.enable_eplb or offloads_by_prefetching(config):
            return "it moves its weights while it runs"
        if config.parallel_config.data_parallel_size > 1:
            return "other data parallel ranks hold some of its experts"
        if hasattr(self._model, "process_weights_after_loading") and not compat.reload_runs_model_hooks():
            return "this release of vLLM does not update what this model derives from its weights"
        if any(map(_packs_experts_once, self._model.modules())):
            return "vLLM packs its experts' weights at the start, and not after an update"
        return None

    @functools.cached_property
    def _derives_weights(self) -> bool:
        hooked = (module for module in self._model.modules() if hasattr(module, "process_weights_after_loading"))
        has_hook = any(not isinstance(module, Attention | MMEncoderAttention) for module in hooked)
        model_config = self._config.model_config
        return bool(has_hook or model_config.quantization or model_config.use_mla)


def _packs_experts_once(module: torch.nn.Module) -> bool:
    """An update skips the hook of an unquantized MoE kernel. A CPU's then computes with weights that are not packed."""
    method = getattr(module, "quant_method", None)
    if not hasattr(method, "unquantized_backend"):
        return False
    experts = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
    hook = getattr(experts, "process_weights_after_loading", None)
    return hook is None or not hook.__module__.endswith(".modular_kernel")  # That one does nothing.


def offloads_by_prefetching(config: Any) -> bool:
    prefetch = getattr(getattr(config, "offload_config", None), "prefetch", None)
    return bool(getattr(prefetch, "offload_group_size", 0))


def transfer_doubt(worker: Any) -> str | None:
    """Return why the worker's transfer engine may write more than `load_weights` sees, if it may."""
    engine = getattr(worker, "weight_transfer_engine", None)
    kinds = {each.__name__ for each in type(engine).__mro__}
    if kinds.isdisjoint(_PLAIN_TRANSFER_ENGINES) or getattr(engine, "_plan", None) is not None:
        return f"its {type(engine).__name__} does not send whole tensors through `load_weights`"
    return None
