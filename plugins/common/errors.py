"""Why an engine does not share."""

from mooncake_conn.errors import logger, printable


class UnsupportedError(Exception):
    """This engine cannot share safely. The message says why, and how to fix it if there is a way."""


def explain(error: Exception) -> str:
    """Return why the cache is off. An error that we did not foresee is logged with its traceback."""
    if isinstance(error, UnsupportedError):
        return printable(error, limit=2000)
    logger.error("Unexpected error.", exc_info=error)
    return f"it met an unexpected error, {printable(repr(error))}. Use a tested release of the engine, or report this"
