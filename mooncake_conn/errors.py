"""The errors that we raise, and the log for faults that we survive."""

import enum
import logging
import re
import time

logger = logging.getLogger("mooncake_conn")

_DIGEST = re.compile("[0-9a-f]{32}")
REPEAT_AFTER_SECONDS = 3600


class SettingError(ValueError):
    """A setting is unknown or has a wrong value."""


class PoolError(OSError):
    """The pool cannot be used. The message names the cause and the fix."""


class MissReason(enum.StrEnum):
    """Why a block was not loaded or stored. The values are the labels of metrics."""

    MISSING = "missing"  # It was evicted after the lookup.
    BUSY = "busy"  # A writer has its slot.
    DAMAGED = "damaged"
    UNTRUSTED = "untrusted"  # Its file has the wrong owner or mode.
    FULL = "full"
    STAGING = "staging"  # Its save was still waiting for the GPU's staging when a request needed the block.
    CANCELLED = "cancelled"  # A reset, a sleep or a pause needed its blocks.
    ADAPTER = "adapter"  # The LoRA adapter's files are not what the engine has loaded.
    UNPLANNED = "unplanned"  # A block went between the lookup and the plan of the load.
    OFF = "off"  # The engine has stopped sharing.
    ERROR = "error"


def printable(text: object, limit: int = 200) -> str:
    """Make foreign text fit one line of a log or a terminal, with control characters escaped."""
    whole = str(text)
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in whole[:limit])
    return escaped + "..." if len(whole) > limit else escaped


class FaultLog:
    """Warns of each kind of fault once an hour at most, so that a lasting one cannot flood the log."""

    def __init__(self) -> None:
        self._warned_at: dict[str, float] = {}

    def mute(self, *kinds: str) -> None:
        """Never warn of these kinds of fault, because another process does."""
        self._warned_at.update(dict.fromkeys(kinds, float("inf")))

    def warn(self, kind: str, message: str) -> None:
        kind = _DIGEST.sub("", kind)  # A training loop has new ones at every step.
        now = time.monotonic()
        if kind not in self._warned_at or now - self._warned_at[kind] >= REPEAT_AFTER_SECONDS:
            self._warned_at[kind] = now
            logger.warning("%s", printable(message, limit=2000))
