"""Keeps the choice of our connector from changing anything else while vLLM builds an engine's configuration.

The entry point imports this file in every vLLM process. It imports the rest of our code only once we are selected.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from . import CONNECTOR_NAME, patches

# Set on the model's configuration, which travels to every process of the engine. It is True if prefix caching is off
# only because the user said so.
USER_DISABLED_CACHING = "mooncake_conn_user_disabled_caching"
# Set there too: the digests of the settings that the user gave, and that may change KV.
GIVEN_SETTINGS = "mooncake_conn_given_settings"
# Set there too, since only the server's own process knows its port.
SERVER_PORT = "mooncake_conn_server_port"

# These refuse our connector only while their weights load, which is too late to step aside.
_REFUSING_ARCHITECTURES = ("Step5",)
_REFUSING_WHEN_SPLIT = ("DeepseekV41",)
_REFUSING_DRAFTERS = ("dfly",)

_logger = logging.getLogger("vllm.mooncake_conn")
_is_installed = False


def install() -> None:
    """Wrap the two methods of vLLM that build a configuration."""
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    create_config: Callable[..., Any] = _create_config
    try:
        patches.RESOLVE_MEDIA_INPUTS.wrap(VllmConfig, _resolve_media_inputs)
    except patches.MissingNameError as error:
        create_config = _stepping_aside(str(error))
    with contextlib.suppress(patches.MissingNameError):  # `support_checks` then keeps the engine out.
        patches.CREATE_CONFIG.wrap(EngineArgs, create_config)


def catch_up() -> None:
    """Do late what `install` does, for a user who names our module and keeps vLLM from loading our entry point.

    vLLM then imports the connector while it builds the configuration, after it has allowed media embeddings.
    """
    _wrap_front_end()  # A front end that was handed its configuration meets us only here.
    if _is_installed:
        return
    install()
    args = patches.ENGINE_ARGS.find()
    config = patches.CONFIG.find()
    if args is None or config is None or not _our_settings(config.kv_transfer_config):
        return
    _check_settings(config.kv_transfer_config)
    if config.model_config.multimodal_config:
        config.model_config.multimodal_config.enable_mm_embeds = args.enable_mm_embeds
        config._resolve_mm_embedding_inputs()
    _leave_notes(config, args, type(args).create_engine_config, _read_settings(args))


def _resolve_media_inputs(resolve: Callable[[Any], None], config: Any) -> None:
    """Hide our role. vLLM takes any consumer for a decoder, and lets its clients send unchecked embeddings."""
    transfer = config.kv_transfer_config
    if not _our_settings(transfer):
        resolve(config)
        return
    _wrap_front_end()
    other_roles = {each.get("kv_role") for each in _leaves(transfer) if each.get("kv_connector") != CONNECTOR_NAME}
    config.kv_transfer_config = transfer if other_roles & {"kv_consumer", "kv_both"} else None
    try:
        resolve(config)
    finally:
        config.kv_transfer_config = transfer


@functools.cache
def _wrap_front_end() -> None:
    from vllm.multimodal.processing.inputs import ProcessorInputs
    from vllm.renderers import online_renderer
    from vllm.v1.engine.input_processor import InputProcessor

    from . import compat, media

    if compat.CONNECTORS_UNLOCK_TOKEN_IDS:
        patches.ACCEPTS_TOKEN_IDS.wrap(online_renderer, _accepts_token_ids)
    with contextlib.suppress(patches.MissingNameError):  # Then no medium is marked, and none is shared.
        patches.HASH_MEDIA.wrap(ProcessorInputs, media.note_content_names)
        patches.MAKE_REQUEST.wrap(InputProcessor, media.mark_request)


def _accepts_token_ids(accepts: Callable[[Any], bool], renderer: Any) -> bool:
    """Hide our connector. From 0.36 on, one that vLLM does not know lets clients replace a chat with token ids."""
    transfer = renderer.config.kv_transfer_config
    if _our_settings(transfer):
        others = _without_us(transfer)
        renderer = SimpleNamespace(config=SimpleNamespace(kv_transfer_config=others and SimpleNamespace(**others)))
    return accepts(renderer)


def _create_config(create: Callable[..., Any], args: Any, *rest: Any, **options: Any) -> Any:
    if not _our_settings(args.kv_transfer_config):
        return create(args, *rest, **options)
    _check_settings(args.kv_transfer_config)

    def create_from(some_args: Any) -> Any:
        return create(some_args, *rest, **options)

    original_args = _copy_args(args)  # Building a configuration fills in their defaults.
    given_settings = _read_settings(args)
    try:
        config = create_from(args)
    except Exception as error:
        try:
            return _create_without_us(create_from, original_args, f"vLLM refuses a KV connector here: {_gist(error)}")
        except Exception:
            raise error from error.__cause__  # The connector was not the cause.
    if reason := _later_refusal(config):
        return _create_without_us(create_from, original_args, reason)
    if not _our_settings(config.kv_transfer_config):
        _warn("--kv-offloading-size replaces the connector. To use both, list them under a MultiConnector")
        return config
    _leave_notes(config, original_args, create_from, given_settings)
    return config


def _read_settings(args: Any) -> dict[str, str] | None:
    from . import user_settings

    try:
        return user_settings.of_engine(args)
    except Exception:
        _logger.exception("mooncake-conn: The engine's settings cannot be read.")
        return None  # `support_checks` then keeps the engine out.


def _leave_notes(config: Any, args: Any, create: Callable[[Any], Any], given_settings: dict[str, str] | None) -> None:
    setattr(config.model_config, USER_DISABLED_CACHING, _did_user_disable_caching(args, create))
    setattr(config.model_config, GIVEN_SETTINGS, given_settings)
    setattr(config.model_config, SERVER_PORT, patches.server_port())


def _check_settings(transfer: Any) -> None:
    """A wrong setting must not cost the user a model's loading time."""
    from mooncake_conn.settings import Settings

    for settings in _our_settings(transfer):
        Settings.parse(settings)


def _stepping_aside(reason: str) -> Callable[..., Any]:
    """Return a wrapper that builds every configuration without our connector."""

    def create_config(create: Callable[..., Any], args: Any, *rest: Any, **options: Any) -> Any:
        if not _our_settings(args.kv_transfer_config):
            return create(args, *rest, **options)
        return _create_without_us(lambda some_args: create(some_args, *rest, **options), args, reason)

    return create_config


def _later_refusal(config: Any) -> str | None:
    """Return why vLLM would refuse our connector after it has accepted this configuration."""
    model = config.model_config
    if model.is_encoder_decoder:
        return "vLLM takes no KV connector for an encoder-decoder model"
    if str(model.architecture).startswith(_REFUSING_ARCHITECTURES):
        return f"vLLM does not take this KV connector for {model.architecture}"
    if config.speculative_config and config.speculative_config.method in _REFUSING_DRAFTERS:
        return f"vLLM does not take this KV connector with {config.speculative_config.method} speculation"
    parallel = config.parallel_config
    is_split_by_layer_or_token = parallel.pipeline_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
    if str(model.architecture).startswith(_REFUSING_WHEN_SPLIT) and is_split_by_layer_or_token:
        return f"vLLM takes no KV connector for {model.architecture} with pipeline or prefill context parallelism"
    if "CUDACheckpointExecutor" in str(parallel.distributed_executor_backend):
        return "vLLM takes no KV connector with CUDA checkpoints"
    return None


def _create_without_us(create: Callable[[Any], Any], args: Any, reason: str) -> Any:
    from vllm.config import KVTransferConfig

    args = _copy_args(args)
    others = _without_us(args.kv_transfer_config)
    args.kv_transfer_config = others and KVTransferConfig(**others)
    config = create(args)
    _warn(reason)
    return config


def _did_user_disable_caching(args: Any, create: Callable[[Any], Any]) -> bool:
    """Several of vLLM's checks run only while prefix caching is on, so build the configuration again with it on."""
    if args.enable_prefix_caching is not False:
        return False
    trial_args = _copy_args(args)
    trial_args.enable_prefix_caching = True
    trial_args.kv_transfer_config = None
    muted_level = logging.root.manager.disable
    logging.disable()
    try:
        return bool(create(trial_args).cache_config.enable_prefix_caching)
    except Exception:
        return False  # vLLM refuses prefix caching for this engine.
    finally:
        logging.disable(muted_level)


def _our_settings(transfer: Any) -> list[dict[str, Any]]:
    """Return our settings for each time that a KV transfer configuration selects us."""
    ours = [each for each in _leaves(transfer) if each.get("kv_connector") == CONNECTOR_NAME]
    return [each.get("kv_connector_extra_config") or {} for each in ours]


def _fields(transfer: Any) -> dict[str, Any]:
    """vLLM takes a KV transfer configuration as its own class or as a dictionary."""
    if dataclasses.is_dataclass(transfer):
        return {field.name: getattr(transfer, field.name) for field in dataclasses.fields(transfer) if field.init}
    return dict(transfer or {})


def _leaves(transfer: Any) -> list[dict[str, Any]]:
    """Return the configuration of each connector that is no MultiConnector, however deep it is nested."""
    fields = _fields(transfer)
    if fields.get("kv_connector") != "MultiConnector":
        return [fields]
    return [leaf for child in _children(fields) for leaf in _leaves(child)]


def _without_us(transfer: Any) -> dict[str, Any] | None:
    """Return a configuration less our connector, or None if it has no other."""
    fields = _fields(transfer)
    if fields.get("kv_connector") != "MultiConnector":
        return None if fields.get("kv_connector") == CONNECTOR_NAME else fields
    others = [other for other in map(_without_us, _children(fields)) if other]
    if not others:
        return None
    return fields | {"kv_connector_extra_config": fields["kv_connector_extra_config"] | {"connectors": others}}


def _children(fields: dict[str, Any]) -> list[Any]:
    return list((fields.get("kv_connector_extra_config") or {}).get("connectors") or [])


def _copy_args(args: Any) -> Any:
    """Copy the arguments and the containers in them, which vLLM changes in place."""
    duplicate = copy.copy(args)
    for name, value in vars(args).items():
        if isinstance(value, dict) or dataclasses.is_dataclass(value):
            setattr(duplicate, name, copy.copy(value))
    return duplicate


def _gist(error: Exception) -> str:
    """Return an error's own words on one line. pydantic wraps those of a configuration in a report."""
    text = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
    return " ".join(text.removeprefix("Value error, ").split()).rstrip(".")


def _warn(reason: str) -> None:
    _logger.warning("mooncake-conn: This engine serves without the cache, because %s.", reason)
