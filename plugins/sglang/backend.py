"""The radix cache backend. It imports little, so that it can still say why another release of SGLang does not share."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.mem_cache.registry import default_radix_cache_factory

from mooncake_conn.errors import logger

from ..common.errors import UnsupportedError, explain

RELEASE = "1.0"


def build_tree(context: Any, load_start_ns: int) -> Any:
    """Return the tree that SGLang would have built. We attach later in the scheduler's start, where we can reach it."""
    logger.addFilter(_add_our_name)
    tree = default_radix_cache_factory(context)
    try:
        if not sglang.__version__.startswith(f"{RELEASE}."):
            raise UnsupportedError(
                f"it runs SGLang {sglang.__version__}. Use SGLang {RELEASE}, or upgrade mooncake-conn"
            )
        from sglang.srt.managers.scheduler import Scheduler

        from .attachment import start

        _run_before(Scheduler, "init_weight_updater", functools.partial(start, context, load_start_ns))
    except Exception as error:
        if context.tp_rank == 0:
            logger.warning("This engine serves without the cache, because %s.", explain(error))
    return tree


def _run_before(owner: Any, name: str, action: Callable[[Any], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(instance: Any) -> Any:
        setattr(owner, name, method)
        action(instance)
        return method(instance)

    setattr(owner, name, call)


def _add_our_name(record: logging.LogRecord) -> bool:
    record.msg = f"mooncake-conn: {record.getMessage()}"
    record.args = None
    return True
