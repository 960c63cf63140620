"""Puts our messages in the engine's log, which prints only loggers under `vllm.`."""

import logging

from mooncake_conn.errors import logger

from ..common import errors
from .patches import MissingNameError

_engine_logger = logging.getLogger("vllm.mooncake_conn")


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _engine_logger.isEnabledFor(record.levelno):
            record.msg = f"mooncake-conn: {record.getMessage()}"
            record.args = None
            record.name = _engine_logger.name
            _engine_logger.handle(record)


_FORWARDER = _Forwarder()


def forward_to_engine() -> None:
    logger.addHandler(_FORWARDER)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def explain(error: Exception) -> str:
    """Return why the cache is off."""
    return str(error) if isinstance(error, MissingNameError) else errors.explain(error)
