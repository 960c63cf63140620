"""Every place where the plugin reaches past vLLM's connector interface: stack walks, wrapped methods and fields.

Each is a guard. If a name in these tables has gone, using its entry raises, and the engine then does not share. The
entry point imports this file in every vLLM process, so it imports only the standard library.
"""

import argparse
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import USE_A_TESTED_RELEASE

_ENGINE_ARGS = "vllm.engine.arg_utils:EngineArgs"
_CONFIG = "vllm.config:VllmConfig"
_CORE = "vllm.v1.engine.core:EngineCore"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_CACHE_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_LORA_MANAGER = "vllm.lora.worker_manager:WorkerLoRAManager"
_ATTENTION = "vllm.model_executor.layers.attention.attention:Attention"
_REBUILD = "vllm.model_executor.model_loader.reload.types:LayerReloadingInfo"
_ANY_MODEL = "vllm.model_executor.models.llama:LlamaForCausalLM"


class MissingNameError(Exception):
    """This release of vLLM lacks something that a guard needs."""

    def __init__(self, owner: str, name: str) -> None:
        super().__init__(
            f"this vLLM has no {owner.partition(':')[2]}.{name}, which a guard against wrong hits needs. "
            f"{USE_A_TESTED_RELEASE}, or upgrade mooncake-conn"
        )


def _callers() -> Iterator[Any]:
    """Yield the object of each method on the stack, the nearest first."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def outer_connector() -> Any:
    """Return the outermost connector that is calling ours, such as a MultiConnector, or None."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    ours, *others = (caller for caller in _callers() if isinstance(caller, KVConnectorBase_V1))
    return others[-1] if others and others[-1] is not ours else None


class Caller(NamedTuple):
    """An object that vLLM does not hand to a connector, but that is on the stack while it calls one."""

    owner: str  # The class in vLLM, as module:name.
    names: tuple[str, ...]  # The attributes by which we know it.

    def find(self) -> Any:
        """Return the nearest such object on the stack, or None."""
        matches = (caller for caller in _callers() if all(hasattr(caller, name) for name in self.names))
        return next(matches, None)

    def require(self) -> Any:
        caller = self.find()
        if caller is None:
            raise MissingNameError(self.owner, " and ".join(self.names))
        return caller


class Methods(NamedTuple):
    """Methods that we wrap for one purpose."""

    owner: str
    names: tuple[str, ...]

    def wrap(self, target: Any, wrapper: Callable[..., Any]) -> None:
        """Make each of these methods of one object, or of a class, call `wrapper(method, *arguments)` instead."""
        for name in self.names:
            method = getattr(target, name, None)
            if not callable(method):
                raise MissingNameError(self.owner, name)
            setattr(target, name, _wrapped(method, wrapper))


class Fields(NamedTuple):
    """Attributes that we read and that no interface promises. A name may have dots."""

    owner: str
    names: tuple[str, ...]

    def read(self, target: Any) -> dict[str, Any]:
        values = {}
        for name in self.names:
            try:
                values[name] = operator.attrgetter(name)(target)
            except AttributeError:
                raise MissingNameError(self.owner, name) from None
        return values


# While vLLM builds its configuration. These wrap classes and a module, and do nothing unless we are selected.
CREATE_CONFIG = Methods(_ENGINE_ARGS, ("create_engine_config",))
RESOLVE_MEDIA_INPUTS = Methods(_CONFIG, ("_resolve_mm_embedding_inputs",))
ACCEPTS_TOKEN_IDS = Methods("vllm.renderers:online_renderer", ("_has_prompt_token_id_reuse_connector",))
ENGINE_ARGS = Caller(_ENGINE_ARGS, ("create_engine_config",))
CONFIG = Caller(_CONFIG, ("try_verify_and_update_config",))

# In the scheduler's process.
ENGINE_CORE = Caller(_CORE, ("model_executor",))
SCHEDULER = Caller(_SCHEDULER, ("make_stats", "kv_event_publisher"))
CALL_WORKERS = Methods(_CORE, ("collective_rpc",))
EXECUTOR_CALLS_WORKERS = Methods(_EXECUTOR, ("collective_rpc",))
RESET_ENCODER_CACHE = Methods(_SCHEDULER, ("reset_encoder_cache",))
RESET_PREFIX_CACHE = Methods(_CACHE_MANAGER, ("reset_prefix_cache",))
ALLOCATE_BLOCKS = Methods(_CACHE_MANAGER, ("allocate_slots",))
WAITING_BLOCKS = Fields(_SCHEDULER, ("running", "deferred_frees", "failed_recving_kv_req_ids"))
RESERVATIONS = Fields(_SCHEDULER, ("_inflight_prefills",))
PARKED_RESERVATIONS = Fields(_SCHEDULER, ("_unreserve_parked",))  # From 0.34 on.
EVENT_METADATA = Fields(_CACHE_MANAGER, ("kv_cache_event_metadata",))

# In each worker.
WORKER = Caller(_WORKER, ("model_runner", "get_model"))
WORKER_REPLACES_MODEL = Methods(_WORKER, ("load_model",))
RUNNER_REPLACES_MODEL = Methods(_RUNNER, ("load_model",))
RUNNER_RELOADS_WEIGHTS = Methods(_RUNNER, ("reload_weights",))
WORKER_STARTS_UPDATE = Methods(_WORKER, ("start_weight_update",))
WORKER_UPDATES_WEIGHTS = Methods(_WORKER, ("update_weights",))
WORKER_FINISHES_UPDATE = Methods(_WORKER, ("finish_weight_update",))
WORKER_SPOILS_WEIGHTS = Methods(_WORKER, ("reset_weights",))
MODEL_LOADS_WEIGHTS = Methods(_ANY_MODEL, ("load_weights",))
WORKER_MAY_CHANGE_WEIGHTS = Methods(_WORKER, ("apply_model", "wake_up"))
WORKER_SLEEPS = Methods(_WORKER, ("sleep",))
REBUILD = Fields(_REBUILD, ("restore_metadata", "kernel_tensors"))
LORA_MANAGER = Fields(_RUNNER, ("lora_manager",))
LOAD_ADAPTER = Methods(_LORA_MANAGER, ("_load_adapter",))
KV_SCALES = Fields(_ATTENTION, ("_k_scale", "_v_scale"))

# Settings that change KV, and so belong to an identity.
LORA_SETTINGS = Fields("vllm.config:LoRAConfig", ("lora_dtype", "target_modules", "enable_tower_connector_lora"))
MULTIMODAL_SETTINGS = Fields(
    "vllm.config:MultiModalConfig",
    (
        "media_io_kwargs",
        "mm_processor_kwargs",
        "mm_device_do_normalize",
        "mm_hasher_algorithm",
        "mm_encoder_attn_dtype",
        "mm_encoder_fp8_scale_path",
        "video_pruning_rate",
        "video_pruning_method",
    ),
)

# Settings that decide whether a hit is safe at all.
VERDICT_SETTINGS = Fields(
    _CONFIG,
    (
        "aux_output_config.enabled",
        "cache_config.enable_prefix_caching",
        "model_config.attn_type",
        "model_config.is_diffusion",
        "model_config.is_prefix_caching_supported",
        "model_config.quantization_config",
        "model_config.runner_type",
    ),
)


def server_port() -> int | None:
    """Return the port of the server that is building its configuration. It names the engine, and guards nothing."""
    frame = inspect.currentframe()
    while frame:
        if "args" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            args = frame.f_locals.get("args")
            if isinstance(args, argparse.Namespace) and hasattr(args, "port"):
                has_no_port = getattr(args, "uds", None) or getattr(args, "headless", False)
                return None if has_no_port else args.port or None
        frame = frame.f_back
    return None


def _wrapped(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)  # vLLM reads the signature of a method that a client calls.
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    return call
