"""The engine's handle on the tiers. A child process does all of their work, so that the engine never waits on it."""

import contextlib
import itertools
import logging
import queue
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...counters import Counters
from ...errors import FaultLog, SettingError, logger, printable
from ...identity import Fixes, encode_facts
from ...settings import Address, Settings
from ..base import Context, describe, make_tier
from .ipc import DRAIN_SECONDS, HEARTBEAT_SECONDS, MAX_QUEUED_BLOCKS, Channel, FetchRequest, start_child

MAX_PENDING_FETCHES = 1024
START_SECONDS = 10.0  # Requests wait for a first child that is still starting, but not for longer than this.
QUIET_SECONDS = 4 * HEARTBEAT_SECONDS  # Requests do not wait for a child that has been silent this long.
STUCK_SECONDS = 20.0  # A child that has been silent this long is replaced.
MIN_RESTART_SECONDS = 0.2
MAX_RESTART_SECONDS = 30.0


class FetchHandle(NamedTuple):
    number: int
    deadline: float


class _Identity(NamedTuple):
    encoded_facts: bytes | None  # None once the engine has stopped sharing.
    fixes: Fixes


class _Unsent(NamedTuple):
    message: tuple[object, ...]
    num_offered_blocks: int


_SendQueue = queue.SimpleQueue[_Unsent | None]  # None ends the thread that sends.


class Mover:
    """Starts the mover's process, talks to it, and replaces it if it dies or hangs.

    The constructor raises SettingError for a tier that can never work. After that nothing raises for a fault of a tier
    or of the child, and only `close` waits.
    """

    def __init__(self, settings: Settings, counters: Counters) -> None:
        tiers = [make_tier(url, Context(settings.group)) for url in settings.tiers]
        if settings.listen:
            _check_listen(settings.listen)
        self._settings = settings
        self._writable_labels = [tier.url.label for tier in tiers if tier.is_writable]
        self._counters = counters
        self._faults = FaultLog()
        self._fetch_numbers = itertools.count()
        self._lock = threading.Lock()
        self._identity: _Identity | None = None  # None until it is first set.
        self._pending: set[int] = set()
        self._num_unsent_blocks = 0
        self._send_queue: _SendQueue | None = queue.SimpleQueue()  # None while there is no child.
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
        """Say whose blocks these are. Nothing moves before the first call, or while `facts` is None."""
        encoded_facts = None if facts is None else encode_facts(facts)
        with self._lock:
            self._identity = _Identity(encoded_facts, dict(fixes))
            self._post("identity", *self._identity)

    def offer(self, namespace: bytes, hashes: Sequence[bytes]) -> None:
        """Write these blocks of the pool to the tiers, some time soon."""
        if not (hashes and self._writable_labels and self._is_sharing()):
            return
        with self._lock:
            has_room = self._send_queue is not None and self._num_unsent_blocks < MAX_QUEUED_BLOCKS
            if has_room:
                self._num_unsent_blocks += len(hashes)
                self._post("offer", namespace, list(hashes), num_offered_blocks=len(hashes))
        if not has_room:
            self._count_dropped(len(hashes))

    def fetch(self, request: FetchRequest) -> FetchHandle | None:
        """Start to copy the longest hit into the pool. Return None if there is nothing worth waiting for."""
        limit = min(request.limit, len(request.hashes))
        if limit <= request.start or not request.index.groups or not self._is_sharing():
            return None
        now = time.monotonic()
        with self._lock:
            if not self._wait_seconds or now > self._trusted_until or len(self._pending) >= MAX_PENDING_FETCHES:
                return None
            handle = FetchHandle(next(self._fetch_numbers), now + self._wait_seconds)
            self._pending.add(handle.number)
            self._post("fetch", handle.number, handle.deadline, request.to_message())
        return handle

    def is_pending(self, handle: FetchHandle) -> bool:
        """Return whether the request should still wait. Once it should not, look in the pool again."""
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
        return self._identity is not None and self._identity.encoded_facts is not None and not self._is_closed.is_set()

    def _post(self, *message: object, num_offered_blocks: int = 0) -> None:
        """Queue a message for another thread to send, since a frozen child would block the sender. Hold the lock."""
        if self._send_queue is not None:
            self._send_queue.put(_Unsent(message, num_offered_blocks))

    def _count_dropped(self, num_blocks: int) -> None:
        for label in self._writable_labels:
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
            if time.monotonic() - started > MAX_RESTART_SECONDS:
                pause = MIN_RESTART_SECONDS
            if self._is_closed.wait(pause):
                return
            pause = min(2 * pause, MAX_RESTART_SECONDS)

    def _run_child(self) -> str:
        """Start a child and handle its messages until it ends. Return how it ended, as part of a sentence."""
        process, channel = start_child(f"{__package__}.process", self._settings)
        self.process = process
        try:
            arguments = (channel, self._open_send_queue())
            threading.Thread(target=self._send, args=arguments, name="mooncake-conn-sender", daemon=True).start()
            with contextlib.suppress(EOFError, OSError):
                while True:
                    message = channel.receive(STUCK_SECONDS)
                    if message is None:
                        return "stopped answering"
                    self._handle(message)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            return f"ended with status {process.returncode}"
        finally:
            process.kill()
            self._forget_child()
            with contextlib.suppress(subprocess.TimeoutExpired):  # A hung mount can keep it from dying.
                process.wait(1)
            channel.close()

    def _open_send_queue(self) -> _SendQueue:
        """Return the queue for a new child. One that replaces another is first told what that one knew."""
        with self._lock:
            if self._send_queue is None:
                self._send_queue = queue.SimpleQueue()
                if self._identity:
                    self._post("identity", *self._identity)
                if self._is_closed.is_set():
                    self._post("close")
            return self._send_queue

    def _forget_child(self) -> None:
        with self._lock:
            if self._send_queue is not None:
                self._send_queue.put(None)
            self._send_queue = None
            self._wait_seconds = 0.0
            self.live_tiers = ()
            self._pending.clear()

    def _send(self, channel: Channel, send_queue: _SendQueue) -> None:
        for unsent in iter(send_queue.get, None):
            try:
                channel.send(*unsent.message)
            except OSError:
                self._count_dropped(unsent.num_offered_blocks)
            with self._lock:
                self._num_unsent_blocks -= unsent.num_offered_blocks

    def _handle(self, message: list[object]) -> None:
        match message:
            case ["log", int(level), str(text)] if level >= logging.WARNING:
                self._faults.warn(text, text)  # A restarted child would say it all again.
            case ["log", int(level), str(text)]:
                logger.log(level, "%s", printable(text, 2000))
            case ["state", float(wait_seconds), list(live_tiers), list(increases), list(finished)]:
                for name, label, amount in increases:
                    self._counters.add(name, amount, label)
                with self._lock:
                    self._wait_seconds = wait_seconds
                    self.live_tiers = live_tiers
                    self._trusted_until = time.monotonic() + QUIET_SECONDS
                    self._pending.difference_update(finished)


def _check_listen(address: Address) -> None:
    from ..backends.peer.protocol import read_secret

    try:
        read_secret(address)
    except ValueError as error:
        raise SettingError(f"mooncake-conn cannot listen on {address}: {error}.") from None
