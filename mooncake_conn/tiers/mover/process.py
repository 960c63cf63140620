"""The mover's process. It keeps the clients' threads, signal handlers and long calls out of the engine."""

import contextlib
import logging
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cbor2

from ...counters import Counters
from ...errors import logger
from ...identity import Fixes
from ...pool.store import Store
from ...settings import Address, Settings
from ..base import Context, describe, make_tier
from ..blocks import Name
from .fetch import Fetch
from .fetch_limiter import FetchLimiter
from .ipc import DRAIN_SECONDS, HEARTBEAT_SECONDS, Channel, FetchRequest, join_parent
from .metrics import listener_label
from .tier_client import TierClient

MAX_FETCH_THREADS = 256  # They start on demand, and mostly wait for a tier or for a turn.


class LogForwarder(logging.Handler):
    """Sends this process's log to the engine's."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._channel.send("log", record.levelno, record.getMessage())


class MoverProcess:
    def __init__(self, channel: Channel, settings: Settings) -> None:
        self._channel = channel
        self._store = Store(settings, create=False)  # It may outlive its engine, and must not bring a pool back.
        self._context = Context(settings.group)
        self._counters = Counters()
        tiers = [make_tier(url, self._context) for url in settings.tiers]
        self._clients = [TierClient(tier, self._store, self._counters, self._report) for tier in tiers]
        self._fetch_threads = ThreadPoolExecutor(MAX_FETCH_THREADS)
        self._fetches: dict[int, Fetch] = {}
        self._limiter = FetchLimiter()
        self._write_back_lock = threading.Lock()
        self._report_lock = threading.Lock()
        self._has_started = False

    def run(self) -> None:
        """Serve the engine until it closes or dies, and then write what is still queued."""
        with contextlib.suppress(EOFError, OSError):
            self._serve()
        deadline = time.monotonic() + DRAIN_SECONDS
        for client in self._clients:
            client.write_queue.drain(deadline - time.monotonic())
        self._report()

    def _serve(self) -> None:
        engine_pid = os.getppid()
        next_heartbeat_at = 0.0
        # A fork of a dead engine can keep the channel open, so the parent's id is watched too.
        while os.getppid() == engine_pid:
            message = self._channel.receive(HEARTBEAT_SECONDS / 4)
            if message == ["close"]:
                return
            if message:
                self._handle(message)
            for client in self._clients:
                client.check_overdue()
            if time.monotonic() >= next_heartbeat_at:
                next_heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
                self._report()

    def _handle(self, message: Any) -> None:
        match message:
            case ["identity", encoded_facts, fixes]:
                self._set_identity(encoded_facts and cbor2.loads(encoded_facts), fixes)
            case ["offer", namespace, hashes]:
                for client in self._clients:
                    client.write_queue.offer(Name(namespace, block_hash) for block_hash in hashes)
            case ["fetch", number, deadline, fields]:
                request = FetchRequest.from_message(fields)
                self._fetches[number] = Fetch(self._store, self._clients, self._limiter, request, deadline)
                self._fetch_threads.submit(self._run_fetch, number, request)
            case ["cancel", number]:
                fetch = self._fetches.get(number)
                if fetch:
                    fetch.cancel()

    def _set_identity(self, facts: dict[str, object] | None, fixes: Fixes) -> None:
        self._context.fixes = fixes
        self._context.facts = facts
        if self._has_started:
            for client in self._clients:
                client.retry_now()  # A peer that refused the old identity may accept this one.
        elif facts is not None:
            self._has_started = True
            for client in self._clients:
                client.start()
            if self._store.settings.listen:
                self._start_peer_server(self._store.settings.listen)

    def _start_peer_server(self, address: Address) -> None:
        from ..backends.peer.server import PeerServer  # It imports pyzmq, which is an extra.

        server = PeerServer(address, self._store, self._context, self._counters, listener_label(address))
        threading.Thread(target=server.run, daemon=True).start()

    def _run_fetch(self, number: int, request: FetchRequest) -> None:
        fetch = self._fetches[number]
        try:
            try:
                fetch.run()
            finally:
                del self._fetches[number]
                self._report(number)
            if request.may_write:
                with self._write_back_lock:  # Of many requests with one prefix, only the first then goes through it.
                    fetch.write_back()
        except Exception as error:
            self._store.faults.warn("fetch", f"A fetch from the tiers failed, and counts as a miss: {describe(error)}.")

    def _report(self, *finished_fetches: int) -> None:
        """Tell the engine how long a request should wait, which tiers are connected, and what has happened."""
        with self._report_lock, contextlib.suppress(OSError):
            timeouts = [client.tier.url.timeout for client in self._clients if client.is_wanted]
            live_tiers = [client.label for client in self._clients if client.is_live]
            increases = [(name, label, amount) for (name, label), amount in self._counters.take().items()]
            self._channel.send("state", max(timeouts, default=0.0), live_tiers, increases, finished_fetches)


def _exit_on_error(failure: threading.ExceptHookArgs) -> None:
    """End the process when a thread fails. A restart is better than running on without that thread."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the engine, which then ends this process.
    threading.excepthook = _exit_on_error
    channel, settings = join_parent()
    logger.addHandler(LogForwarder(channel))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        MoverProcess(channel, settings).run()
    except Exception as error:
        logger.warning("The process for the tiers failed: %s.", describe(error))
        os._exit(1)
    os._exit(0)  # A normal exit would wait for threads, which may be stuck in a tier.


if __name__ == "__main__":
    main()
