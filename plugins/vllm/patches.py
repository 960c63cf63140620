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
        """Make these methods of an object, a class or a module call `wrapper(method, *arguments)` instead."""
        for name in self.names:
            if not callable(getattr(target, name, None)):
                raise MissingNameError(self.owner, name)
            setattr(target, name, _wrapped(target, name, wrapper))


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


# While vLLM builds its configuration. The first two are always wrapped, and the others once we are selected.
CREATE_CONFIG = Methods(_ENGINE_ARGS, ("create_engine_config",))
RESOLVE_MEDIA_INPUTS = Methods(_CONFIG, ("_resolve_mm_embedding_inputs",))
ACCEPTS_TOKEN_IDS = Methods("vllm.renderers:online_renderer", ("_has_prompt_token_id_reuse_connector",))
HASH_MEDIA = Methods("vllm.multimodal.processing.inputs:ProcessorInputs", ("get_mm_hashes",))
MAKE_REQUEST = Methods("vllm.v1.engine.input_processor:InputProcessor", ("process_inputs",))
ENGINE_ARGS = Caller(_ENGINE_ARGS, ("create_engine_config",))
CONFIG = Caller(_CONFIG, ("try_verify_and_update_config",))

# In the scheduler's process.
ENGINE_CORE = Caller(_CORE, ("model_executor",))
SCHEDULER = Caller(_SCHEDULER, ("make_stats", "kv_event_publisher"))
CALL_WORKERS = Methods(_EXECUTOR, ("collective_rpc",))
RESET_PREFIX_CACHE = Methods(_CACHE_MANAGER, ("reset_prefix_cache",))
FIND_LOCAL_HIT = Methods(_CACHE_MANAGER, ("get_computed_blocks",))
ALLOCATE_BLOCKS = Methods(_CACHE_MANAGER, ("allocate_slots",))
WAITING_BLOCKS = Fields(_SCHEDULER, ("running", "deferred_frees", "failed_recving_kv_req_ids"))
RESERVATIONS = Fields(_SCHEDULER, ("_inflight_prefills",))
PARKED_RESERVATIONS = Fields(_SCHEDULER, ("_unreserve_parked",))  # From 0.34 on.
EVENT_METADATA = Fields(_CACHE_MANAGER, ("kv_cache_event_metadata",))

# In each worker.
WORKER = Caller(_WORKER, ("model_runner", "get_model", "get_draft_model"))
LORA_MANAGER = Fields(_RUNNER, ("lora_manager",))
ADD_ADAPTER = Methods(_LORA_MANAGER, ("add_adapter",))
ADAPTER_SLOTS = Fields(
    _LORA_MANAGER, ("_adapter_manager.list_adapters", "_adapter_manager.lora_index_to_id", "_adapter_manager.modules")
)
KV_SCALES = Fields(_ATTENTION, ("_k_scale", "_v_scale"))

# Settings that change KV, and so belong to an identity.
LORA_SETTINGS = Fields("vllm.config:LoRAConfig", ("lora_dtype", "target_modules", "enable_tower_connector_lora"))
LORA_EMBEDDINGS = Fields("vllm.config:LoRAConfig", ("enable_embedding_modules",))  # From 0.35 on.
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
CHECKED_SETTINGS = Fields(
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


def _wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    method = getattr(target, name)
    is_inherited = not inspect.isclass(target) and name not in vars(target)

    @functools.wraps(method)  # vLLM reads the signature of a method that a client calls.
    def call(*args: Any, **kwargs: Any) -> Any:
        # Look in the class each time, so that the object's wrapper does not hide a user's later patch there.
        current = getattr(type(target), name).__get__(target) if is_inherited else method
        return wrapper(current, *args, **kwargs)

    return call
