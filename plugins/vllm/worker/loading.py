"""How vLLM loads weights into a live model, as far as naming them needs it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MMEncoderAttention
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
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
_NOT_FROM_WEIGHTS = ("kv_cache", "lora_")  # How the names of such tensors begin.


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
        return False

    def obstacle(self) -> str | None:
        """Return why no update of this engine can be named, if none can."""
        config = self._config
        if drafter_with_kv(config):
            return "its drafter keeps KV, and has weights of its own"
        if config.parallel_config.enable_eplb or offloads_by_prefetching(config):
            return "it moves its weights while it runs"
        if config.parallel_config.data_parallel_size > 1:
            return "other data parallel ranks hold some of its experts"
        return self._why_reloads_may_differ()

    def _why_reloads_may_differ(self) -> str | None:
        """What vLLM derives from weights may outlast a reload, so that the model is not as a start would make it."""
        model_config = self._config.model_config
        if model_config.quantization or model_config.use_mla:
            return "an update may leave old values in what vLLM derives from quantized weights, or for MLA"
        if any(map(_has_packed_experts, self._model.modules())):
            return "vLLM packs its experts' weights only at the start, except on CUDA with --moe-backend triton"
        runs_hooks = compat.reload_runs_model_hooks()
        if not runs_hooks and any(map(_has_own_hook, self._model.modules())):
            return "this release of vLLM does not update what this model derives from its weights"
        name = next(_loose_tensors(self._model), None)
        return name and f"its model keeps the tensor {name}, which an update does not renew"

    @functools.cached_property
    def _derives_weights(self) -> bool:
        model_config = self._config.model_config
        if model_config.quantization or model_config.use_mla:
            return True
        return any(_has_own_hook(each) or _has_experts(each) or _has_sinks(each) for each in self._model.modules())


def _has_own_hook(module: torch.nn.Module) -> bool:
    """Return whether the module derives something from weights, besides what every release's reload renews."""
    is_renewed = isinstance(module, Attention | MMEncoderAttention | QuantizeMethodBase)
    return hasattr(module, "process_weights_after_loading") and not is_renewed


def _has_sinks(module: torch.nn.Module) -> bool:
    """FlashInfer computes with a copy of the attention sinks."""
    return getattr(getattr(module, "impl", None), "sinks", None) is not None


def _has_experts(module: torch.nn.Module) -> bool:
    return _experts_backend(module) is not None


def _experts_backend(module: torch.nn.Module) -> Any:
    method = getattr(module, "quant_method", None)
    method = getattr(method, "old_quant_method", method)  # LoRA wraps it.
    return getattr(method, "unquantized_backend", None)


def _has_packed_experts(module: torch.nn.Module) -> bool:
    """An update skips the hook of an unquantized MoE kernel. Only Triton's on CUDA takes the weights as they come."""
    if not _has_experts(module):
        return False
    return not (current_platform.is_cuda() and _experts_backend(module).name in _PLAIN_MOE_BACKENDS)


def _loose_tensors(model: torch.nn.Module) -> Iterator[str]:
    """Yield the names of tensors that are neither parameters nor buffers, nor views of those.

    One may be a copy of old weights, such as the gates that 0.32 joins in its first forward pass. A level 2 sleep may
    also have discarded it.
    """
    owned = {each.untyped_storage().data_ptr() for each in itertools.chain(model.parameters(), model.buffers())}
    for path, module in model.named_modules():
        if hasattr(module, "process_weights_after_loading"):
            continue  # That renews them.
        if not getattr(module, "has_weight", True):
            continue  # A norm with no weight keeps ones.
        for name, value in vars(module).items():
            if not isinstance(value, torch.Tensor) or name.startswith(_NOT_FROM_WEIGHTS):
                continue
            if value.is_floating_point() and value.numel() > 1 and value.untyped_storage().data_ptr() not in owned:
                yield f"{path}.{name}".lstrip(".")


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
