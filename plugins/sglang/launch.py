"""What SGLang's arguments mean for us: our settings, the page size, and the options that rule sharing out."""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from mooncake_conn.errors import SettingError
from mooncake_conn.settings import Settings

from . import BACKEND_NAME

PAGE_SIZE = 16  # SGLang's default of one token would make a segment of each.
SETTINGS_KEY = "linker_extra_config"

# The options that we do not share with, each with the value that leaves it off.
_CONFLICTS = {
    "disable_radix_cache": False,
    "enable_hierarchical_cache": False,
    "enable_lmcache": False,
    "enable_flexkv": False,
    "enable_unified_cache_external_linker": False,  # The tree has room for one linker.
    "enable_hisparse": False,
    "enable_unified_memory": False,
    "enable_page_major_kv_layout": False,
    "enable_prefill_weight_versions": False,
    "enable_encoder_swa_bounded_replay": False,
    "enable_decoder_swa_bounded_replay": False,
    "enable_mis": False,
    "pp_size": 1,
    "dcp_size": 1,
    "attn_cp_size": 1,
    "enable_prefill_cp": False,
    "disaggregation_mode": "null",
    "speculative_algorithm": None,
    "dllm_algorithm": None,
    "elastic_ep_backend": None,
    # These return something of every token, which SGLang keeps beside the KV and we do not.
    "enable_return_routed_experts": False,
    "enable_return_indexer_topk": False,
    "enable_return_aux_hidden_states": False,
    # With these, the checkpoint's files do not tell which weights run.
    "kt_weight_path": None,
    "quantization_param_path": None,
    "startup_weight_load_mode": "serial",
    "weight_cache_mode": "off",
    "forward_hooks": [],  # A hook can replace a layer's output.
}


def prepare(server_args: Any) -> None:
    """Refuse wrong settings before anything is loaded, and choose a page size if nobody has."""
    arguments = resolving_view(server_args)
    read_settings(arguments.unified_cache_external_linker_config)
    has_conflict = find_conflict(lambda name: getattr(arguments, name, None))
    if arguments.page_size is None and not has_conflict and not arguments.uses_mamba_radix_cache:
        declare_resolution(server_args, BACKEND_NAME, page_size=PAGE_SIZE)


def read_settings(config: object) -> Settings:
    """Read the value of --unified-cache-external-linker-config. The settings may also stand in it directly."""
    if isinstance(config, Mapping) and set(config) == {SETTINGS_KEY}:
        config = config[SETTINGS_KEY]
    config = {} if config is None else config
    if not isinstance(config, Mapping) or SETTINGS_KEY in config:
        raise SettingError(
            "Give mooncake-conn's settings, and nothing else, as in --unified-cache-external-linker-config "
            """'{"linker_extra_config": {"capacity": "8GiB"}}'."""
        )
    return Settings.parse(config)


def find_conflict(value_of: Callable[[str], object]) -> str | None:
    """Return the first flag that keeps the engine from sharing."""
    for name, off in _CONFLICTS.items():
        if value_of(name) not in (off, None):
            return "--" + name.replace("_", "-")
    return None
