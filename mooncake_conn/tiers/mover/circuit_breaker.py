"""Whether a tier is used: one that fails, or is slower than its timeout, is skipped until it works again."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ...counters import Counters
from ...errors import FaultLog, logger
from ..base import TOO_SLOW, RefusedError, Tier, TierError, describe
from ..blocks import Name

T = TypeVar("T")

CONNECT_SECONDS = 10.0
MIN_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 10.0


class Watchdog:
    """Keeps the deadline of each call that is under way, since a call that hangs cannot say so itself."""

    def __init__(self) -> None:
        self._due_by_thread: dict[int, float] = {}

    @contextlib.contextmanager
    def due_in(self, seconds: float) -> Iterator[None]:
        self._due_by_thread[threading.get_ident()] = time.monotonic() + seconds
        try:
            yield
        finally:
            del self._due_by_thread[threading.get_ident()]

    def is_any_overdue(self) -> bool:
        now = time.monotonic()
        return any(due_at < now for due_at in self._due_by_thread.copy().values())


class CircuitBreaker:
    """Tracks whether a tier is connected. Its own thread reconnects a skipped tier, so that no request has to."""

    def __init__(self, tier: Tier, counters: Counters, on_change: Callable[[], None]) -> None:
        self.tier = tier
        self.label = tier.url.label
        self.is_live = False
        self.is_starting = True  # Its first connection is under way, and worth waiting for.
        self.num_outages = 0
        self.changed = threading.Condition()
        self.on_change = on_change
        self._counters = counters
        self._faults = FaultLog()
        self.watchdog = Watchdog()
        self._retry_seconds = MIN_RETRY_SECONDS
        self._retry_at = 0.0

    @property
    def is_wanted(self) -> bool:
        """Whether requests should wait for this tier."""
        return self.is_live or self.is_starting

    def start(self) -> None:
        threading.Thread(target=self._keep_connected, daemon=True).start()

    def count(self, **increases: float) -> None:
        """Add to this tier's counters, named without their prefix."""
        for name, amount in increases.items():
            self._counters.add(f"tier_{name}", amount, self.label)

    def warn(self, kind: str, message: str) -> None:
        self._faults.warn(kind, f"Tier {self.label} {message}")

    def wait_for_start(self, timeout: float) -> bool:
        """Wait for the first attempt to connect, and return whether the tier is connected."""
        with self.changed:
            self.changed.wait_for(lambda: not self.is_starting, timeout)
        return self.is_live

    def check_overdue(self) -> None:
        if self.watchdog.is_any_overdue():
            self._skip(TierError(TOO_SLOW))

    def retry_now(self) -> None:
        with self.changed:
            self._retry_at = 0.0
            self.changed.notify_all()

    def ask(self, method: Callable[[Sequence[str]], Sequence[T]], names: Sequence[Name]) -> Sequence[T] | None:
        """Return a method's answer for each block, or None if the tier is skipped. A fault makes it skipped."""
        if not self.is_live:
            return None
        try:
            with self.watchdog.due_in(self.tier.url.timeout):
                answers = list(method([name.key for name in names]))
            if len(answers) != len(names):
                raise TierError(f"it gave {len(answers)} answers for {len(names)} keys")
        except Exception as error:  # Client libraries raise errors of every kind.
            self.count(errors=1)
            self._skip(error)
            return None
        return answers

    def _skip(self, error: Exception) -> None:
        with self.changed:
            if not self.is_wanted:
                return
            now = time.monotonic()
            # A tier that fails again soon after its last outage is flapping, and its pauses go on growing.
            if now - self._retry_at > 2 * MAX_RETRY_SECONDS:
                self._retry_seconds = MIN_RETRY_SECONDS
            self.is_live = False
            self.is_starting = False
            self._retry_at = now + self._retry_seconds
            self.num_outages += 1
            self.count(outages=1)
            self.changed.notify_all()
        self._warn_of(error)
        self.on_change()

    def _warn_of(self, error: Exception) -> None:
        # An outage gets one warning, however its symptoms change. Each new reason for a refusal gets its own.
        kind = str(error) if isinstance(error, RefusedError) else "outage"
        self.warn(kind, f"is skipped, so its blocks miss until it works again: {describe(error)}.")

    def _keep_connected(self) -> None:
        while True:
            with self.changed:
                while self.is_live or time.monotonic() < self._retry_at:
                    self.changed.wait(None if self.is_live else self._retry_at - time.monotonic())
                self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            try:
                with self.watchdog.due_in(max(CONNECT_SECONDS, self.tier.url.timeout)):
                    self.tier.connect()
                if self.watchdog.is_any_overdue():  # An earlier call still holds its thread.
                    raise TierError(TOO_SLOW)
            except Exception as error:
                self.count(errors=1)
                self._skip(error)
                self._warn_of(error)
                self._retry_at = time.monotonic() + self._retry_seconds
                continue
            logger.info("Tier %s is connected.", self.label)
            with self.changed:
                self.is_live = True
                self.is_starting = False
                self._retry_at = time.monotonic()
                self.changed.notify_all()
            self.on_change()
