"""The engine's handle on the tiers. A child process does all of their work, so that the engine never waits on it."""

import contextlib
import itertools
import logging
import queue
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...counters import Counters
from ...errors import FaultLog, SettingError, logger, printable
from ...identity import Fixes, encode_facts
from ...pool.index import PrefixIndex
from ...settings import Settings
from ..base import Context, describe, make_tier
from .ipc import DRAIN_SECONDS, HEARTBEAT_SECONDS, MAX_QUEUED_BLOCKS, Link, start_child

MAX_PENDING_FETCHES = 1024
START_SECONDS = 10.0  # Requests wait for a first child that is still starting, but not for longer than this.
QUIET_SECONDS = 4 * HEARTBEAT_SECONDS  # Requests do not wait for a child that has been silent this long,
STUCK_SECONDS = 20.0  # and after this long it is replaced.
MIN_RESTART_SECONDS, MAX_RESTART_SECONDS = 0.2, 30.0


@dataclass(frozen=True)
class FetchRequest:
    """What a request could use. Lengths count hashes."""

    hashes: Sequence[bytes]  # The request's whole chain.
    start: int  # The engine has everything before this.
    limit: int  # The longest hit that it can use.
    index: PrefixIndex
    may_write: bool = True  # Whether the tiers then get the blocks of this prefix that they lack.


class FetchHandle(NamedTuple):
    number: int
    deadline: float


class Mover:
    """Making one raises SettingError for a tier that can never work. After that nothing raises for a fault of a tier
    or of the child, and only `close` waits.
    """

    def __init__(self, settings: Settings, counters: Counters) -> None:
        tiers = [make_tier(url, Context(settings.group)) for url in settings.tiers]
        if settings.listen:
            _check_listen(settings)
        self._settings = settings
        self._written_labels = [tier.url.label for tier in tiers if tier.is_writable]
        self._counters = counters
        self._faults = FaultLog()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._identity: tuple[bytes | None, Fixes] | None = None  # None until it is first set.
        self._pending: set[int] = set()
        self._num_unsent_blocks = 0
        self._outbox: queue.SimpleQueue[tuple[object, ...] | None] | None = queue.SimpleQueue()
        self._wait_seconds = max((url.timeout for url in settings.tiers), default=0.0)
        self._trusted_until = time.monotonic() + START_SECONDS
        self._is_closed = threading.Event()
        self.process: subprocess.Popen[bytes] | None = None
        self.live_tiers: Sequence[str] = ()  # The labels of those that are connected.
        self._supervisor = threading.Thread(target=self._supervise, name="mooncake-conn-mover", daemon=True)
        self._supervisor.start()

    @property
    def num_pending_fetches(self) -> int:
        return len(self._pending)

    def set_identity(self, facts: Mapping[str, object] | None, fixes: Fixes) -> None:
        """Nothing moves before the first call. None says that this engine has stopped sharing."""
        with self._lock:
            self._identity = (None if facts is None else encode_facts(facts), dict(fixes))
            self._post("identity", *self._identity)

    def offer(self, namespace: bytes, hashes: Sequence[bytes]) -> None:
        """Write these blocks of the pool to the tiers, some time soon."""
        if not (hashes and self._written_labels and self._is_sharing()):
            return
        with self._lock:
            has_room = self._outbox is not None and self._num_unsent_blocks < MAX_QUEUED_BLOCKS
            if has_room:
                self._num_unsent_blocks += len(hashes)
                self._post("offer", namespace, list(hashes))
        if not has_room:
            self._count_dropped(len(hashes))

    def fetch(self, request: FetchRequest) -> FetchHandle | None:
        """Start to copy the longest hit into the pool. None if there is nothing worth waiting for."""
        limit, now = min(request.limit, len(request.hashes)), time.monotonic()
        if limit <= request.start or not request.index.groups or not self._is_sharing():
            return None
        with self._lock:
            if not self._wait_seconds or now > self._trusted_until or len(self._pending) >= MAX_PENDING_FETCHES:
                return None
            handle = FetchHandle(next(self._numbers), now + self._wait_seconds)
            self._pending.add(handle.number)
            groups = [
                (group.stride, group.window, layouts)
                for group, layouts in zip(request.index.groups, request.index.layouts, strict=True)
            ]
            self._post("fetch", *handle, list(request.hashes[:limit]), request.start, groups, request.may_write)
        return handle

    def is_pending(self, handle: FetchHandle) -> bool:
        """Once this is false, look in the pool again."""
        return handle.number in self._pending and time.monotonic() < handle.deadline

    def cancel(self, handle: FetchHandle) -> None:
        with self._lock:
            if handle.number in self._pending:
                self._pending.remove(handle.number)
                self._post("cancel", handle.number)

    def close(self) -> None:
        """End the child. It gets a moment to write what is queued."""
        with self._lock:
            self._is_closed.set()
            self._post("close")
        self._supervisor.join(DRAIN_SECONDS + 1)
        if self.process:
            self.process.kill()
        self._supervisor.join(1)

    def _is_sharing(self) -> bool:
        return self._identity is not None and self._identity[0] is not None and not self._is_closed.is_set()

    def _post(self, *message: object) -> None:
        if self._outbox is not None:
            self._outbox.put(message)

    def _count_dropped(self, num_blocks: int) -> None:
        for label in self._written_labels:
            self._counters.add("tier_dropped_blocks", num_blocks, label)

    def _supervise(self) -> None:
        pause = MIN_RESTART_SECONDS
        while True:
            started = time.monotonic()
            try:
                ending = self._run_child()
            except (OSError, RuntimeError) as error:
                ending = f"could not start ({describe(error)})"
            self._forget_child()
            if self._is_closed.is_set():
                return
            self._faults.warn(
                "child",
                f"The process for the tiers {ending}. They miss until it has been restarted, "
                "and the blocks that it had yet to write stay on this host only.",
            )
            pause = MIN_RESTART_SECONDS if time.monotonic() - started > MAX_RESTART_SECONDS else pause
            if self._is_closed.wait(pause):
                return
            pause = min(2 * pause, MAX_RESTART_SECONDS)

    def _run_child(self) -> str:
        """Return how it ended."""
        self.process, link = process, _ = start_child(f"{__package__}.process", self._settings)
        try:
            with self._lock:
                if self._outbox is None:
                    self._outbox = queue.SimpleQueue()
                    if self._identity:
                        self._post("identity", *self._identity)
                    if self._is_closed.is_set():
                        self._post("close")
                arguments = (link, self._outbox)
            threading.Thread(target=self._send, args=arguments, name="mooncake-conn-sender", daemon=True).start()
            with contextlib.suppress(EOFError, OSError):
                while message := link.receive(STUCK_SECONDS):
                    self._handle(message)
                return "stopped answering"
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            return f"ended with status {process.returncode}"
        finally:
            process.kill()
            self._forget_child()
            with contextlib.suppress(subprocess.TimeoutExpired):  # A hung mount can keep it from dying.
                process.wait(1)
            link.close()

    def _forget_child(self) -> None:
        with self._lock:
            if self._outbox is not None:
                self._outbox.put(None)
            self._outbox, self._wait_seconds, self.live_tiers = None, 0.0, ()
            self._pending.clear()

    def _send(self, link: Link, outbox: "queue.SimpleQueue[tuple[object, ...] | None]") -> None:
        while message := outbox.get():
            num_blocks = len(message[2]) if message[0] == "offer" else 0  # type: ignore[arg-type]
            try:
                link.send(*message)
            except OSError:
                self._count_dropped(num_blocks)
            with self._lock:
                self._num_unsent_blocks -= num_blocks

    def _handle(self, message: list[object]) -> None:
        match message:
            case ["log", int(level), str(text)] if level >= logging.WARNING:
                self._faults.warn(text, text)  # A restarted child would say it all again.
            case ["log", int(level), str(text)]:
                logger.log(level, "%s", printable(text, 2000))
            case ["state", float(wait_seconds), list(live_tiers), list(counts), list(finished)]:
                for name, label, increase in counts:
                    self._counters.add(name, increase, label)
                with self._lock:
                    self._wait_seconds, self.live_tiers = wait_seconds, live_tiers
                    self._trusted_until = time.monotonic() + QUIET_SECONDS
                    self._pending.difference_update(finished)


def _check_listen(settings: Settings) -> None:
    from ..backends.peer.protocol import read_secret

    try:
        if settings.listen:
            read_secret(settings.listen)
    except ValueError as error:
        raise SettingError(f"mooncake-conn cannot listen on {settings.listen}: {error}.") from None
