"""Puts our messages in the engine's log, which prints only loggers under `vllm.`."""

import logging

from mooncake_conn.errors import logger, printable

from .jobs import UnsupportedError
from .patches import MissingNameError

_engine_logger = logging.getLogger("vllm.mooncake_conn")


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _engine_logger.isEnabledFor(record.levelno):
            record.name, record.msg, record.args = _engine_logger.name, f"mooncake-conn: {record.getMessage()}", None
            _engine_logger.handle(record)


_FORWARDER = _Forwarder()


def forward_to_engine() -> None:
    logger.addHandler(_FORWARDER)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def explain(error: Exception) -> str:
    """Say why the cache is off. An error that we did not foresee is logged with its traceback."""
    if isinstance(error, UnsupportedError | MissingNameError):
        return printable(error, limit=2000)
    logger.error("Unexpected error.", exc_info=error)
    return f"it met an unexpected error, {printable(repr(error))}. Use a tested release of vLLM, or report this"
