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
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 10.0


class Calls:
    """The calls that are under way, since one that hangs cannot say so itself."""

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
        return min(self._due_by_thread.copy().values(), default=float("inf")) < time.monotonic()


class CircuitBreaker:
    """A thread retries a skipped tier, so that no request has to."""

    def __init__(self, tier: Tier, counts: Counters, on_change: Callable[[], None]) -> None:
        self.tier = tier
        self.label = tier.url.label
        self.is_live = False
        self.is_starting = True  # Its first connection is under way, and worth waiting for.
        self.num_outages = 0
        self.changed = threading.Condition()
        self.on_change = on_change
        self._counts = counts
        self._faults = FaultLog()
        self._calls = Calls()
        self._retry_seconds = MIN_RETRY_SECONDS
        self._retry_at = 0.0

    @property
    def is_wanted(self) -> bool:
        return self.is_live or self.is_starting

    def start(self) -> None:
        threading.Thread(target=self._keep_connected, daemon=True).start()

    def count(self, **increases: float) -> None:
        for name, amount in increases.items():
            self._counts.add(f"tier_{name}", amount, self.label)

    def warn(self, kind: str, message: str) -> None:
        self._faults.warn(kind, f"Tier {self.label} {message}")

    def wait_for_start(self, timeout: float) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: not self.is_starting, timeout)
        return self.is_live

    def check_overdue(self) -> None:
        if self._calls.is_any_overdue():
            self._skip(TierError(TOO_SLOW))

    def retry_now(self) -> None:
        with self.changed:
            self._retry_at = 0.0
            self.changed.notify_all()

    def watched(self, call: Callable[[], T], timeout: float) -> T:
        with self._calls.due_in(timeout):
            return call()

    def ask(self, method: Callable[[Sequence[str]], Sequence[T]], names: Sequence[Name]) -> Sequence[T] | None:
        if not self.is_live:
            return None
        try:
            answers = self.watched(lambda: list(method([name.key for name in names])), self.tier.url.timeout)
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
            if now - self._retry_at > 2 * MAX_RETRY_SECONDS:  # Otherwise it is flapping, and the pauses go on growing.
                self._retry_seconds = MIN_RETRY_SECONDS
            self.is_live = self.is_starting = False
            self._retry_at = now + self._retry_seconds
            self.num_outages += 1
            self.count(outages=1)
            self.changed.notify_all()
        self._warn_of(error)
        self.on_change()

    def _warn_of(self, error: Exception) -> None:
        # An outage is one warning, however its symptoms change. A refusal says something new.
        kind = str(error) if isinstance(error, RefusedError) else "outage"
        self.warn(kind, f"is skipped, so its blocks miss until it works again: {describe(error)}.")

    def _keep_connected(self) -> None:
        while True:
            with self.changed:
                while self.is_live or time.monotonic() < self._retry_at:
                    self.changed.wait(None if self.is_live else self._retry_at - time.monotonic())
                self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            try:
                self.watched(self.tier.connect, max(CONNECT_SECONDS, self.tier.url.timeout))
                if self._calls.is_any_overdue():  # An earlier call still holds its thread.
                    raise TierError(TOO_SLOW)
            except Exception as error:
                self.count(errors=1)
                self._skip(error)
                self._warn_of(error)
                self._retry_at = time.monotonic() + self._retry_seconds
                continue
            logger.info("Tier %s is connected.", self.label)
            with self.changed:
                self.is_live, self.is_starting, self._retry_at = True, False, time.monotonic()
                self.changed.notify_all()
            self.on_change()
