"""The entry point. It runs in every SGLang process, so it leaves the rest of our code unimported."""

import time
from typing import Any

BACKEND_NAME = "mooncake-conn"


def register() -> None:
    """Make `--radix-cache-backend mooncake-conn` selectable. SGLang logs an error in here, and goes on."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    load_start_ns = time.time_ns()  # Plugins are loaded before the model is.

    def build_tree(context: Any) -> Any:
        from . import backend

        return backend.build_tree(context, load_start_ns)

    def prepare(server_args: Any, step: Any) -> None:
        step(server_args)
        if resolving_view(server_args).radix_cache_backend == BACKEND_NAME:
            from . import launch

            launch.prepare(server_args)

    register_radix_cache_backend(BACKEND_NAME, build_tree)
    # This is the last step before the page size gets its default. Models have made their own choices by then.
    register_resolution_hook("handle_platform_kv_cache_dtype_compatibility")(prepare)
