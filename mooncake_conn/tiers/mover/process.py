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
from ...pool.index import Group
from ...pool.store import Store
from ...settings import Settings
from ..base import Context, describe, make_tier
from ..blocks import Name
from .fetch import Fetch
from .ipc import DRAIN_SECONDS, HEARTBEAT_SECONDS, Link, join_parent
from .metrics import listener_label
from .tier_client import TierClient

NUM_FETCHERS = 8


class Forwarder(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._link.send("log", record.levelno, record.getMessage())


class Child:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._store = Store(settings, create=False)  # It may outlive its engine, and must not bring a pool back.
        self._context = Context(settings.group)
        self._counts = Counters()
        tiers = [make_tier(url, self._context) for url in settings.tiers]
        self._lanes = [TierClient(tier, self._store, self._counts, self._report) for tier in tiers]
        self._fetchers = ThreadPoolExecutor(NUM_FETCHERS)
        self._fetches: dict[int, Fetch] = {}
        self._turns = [threading.Lock() for _ in range(1024)]
        self._report_lock = threading.Lock()
        self._has_started = False

    def run(self) -> None:
        """Return when the engine has closed or died. A fork of it could keep the link open, hence the second check."""
        engine, beat_at = os.getppid(), 0.0
        with contextlib.suppress(EOFError, OSError):
            while os.getppid() == engine and (message := self._link.receive(HEARTBEAT_SECONDS / 4)) != ["close"]:
                if message:
                    self._handle(message)
                for lane in self._lanes:
                    lane.check_overdue()
                if time.monotonic() >= beat_at:
                    beat_at = time.monotonic() + HEARTBEAT_SECONDS
                    self._report()
        ends_at = time.monotonic() + DRAIN_SECONDS
        for lane in self._lanes:
            lane.outbox.drain(ends_at - time.monotonic())
        self._report()

    def _handle(self, message: Any) -> None:
        match message:
            case ["identity", facts, _]:
                self._set_identity(facts and cbor2.loads(facts))
            case ["offer", namespace, hashes]:
                for lane in self._lanes:
                    lane.outbox.offer(Name(namespace, block_hash) for block_hash in hashes)
            case ["fetch", number, deadline, hashes, start, groups, may_write]:
                groups = [(Group(stride, window), layouts) for stride, window, layouts in groups]
                self._fetches[number] = Fetch(self._store, self._lanes, deadline, hashes, start, groups)
                turn = self._turns[hash(hashes[start]) % len(self._turns)]
                self._fetchers.submit(self._fetch, number, turn, may_write=may_write)
            case ["cancel", number] if fetch := self._fetches.get(number):
                fetch.cancel()

    def _set_identity(self, facts: dict[str, object] | None) -> None:
        self._context.facts = facts
        if self._has_started:
            for lane in self._lanes:
                lane.retry_now()
        elif facts is not None:
            self._has_started = True
            for lane in self._lanes:
                lane.start()
            if address := self._store.settings.listen:
                from ..backends.peer.server import PeerServer

                listener = PeerServer(address, self._store, self._context, self._counts, listener_label(address))
                threading.Thread(target=listener.run, daemon=True).start()

    def _fetch(self, number: int, turn: threading.Lock, *, may_write: bool) -> None:
        fetch = self._fetches[number]
        try:
            # Requests with one prefix take turns, so that it is copied once. One that is late counts its timeout.
            has_turn = turn.acquire(timeout=max(0.0, fetch.deadline - time.monotonic()))
            try:
                fetch.run()
            finally:
                if has_turn:
                    turn.release()
                del self._fetches[number]
                self._report(number)
            if may_write:
                fetch.write_back()
        except Exception as error:
            self._store.faults.warn("fetch", f"A fetch from the tiers failed, and counts as a miss: {describe(error)}.")

    def _report(self, *finished: int) -> None:
        with self._report_lock, contextlib.suppress(OSError):
            timeouts = [lane.tier.url.timeout for lane in self._lanes if lane.is_wanted]
            live = [lane.label for lane in self._lanes if lane.is_live]
            counts = [(*key, increase) for key, increase in self._counts.take().items()]
            self._link.send("state", max(timeouts, default=0.0), live, counts, finished)


def _exit_on_error(failure: threading.ExceptHookArgs) -> None:
    """A restart is better than running on without one of the threads."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the engine, which then ends this process.
    threading.excepthook = _exit_on_error
    link, settings = join_parent()
    logger.addHandler(Forwarder(link))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        Child(link, settings).run()
    except Exception as error:
        logger.warning("The process for the tiers failed: %s.", describe(error))
        os._exit(1)
    os._exit(0)  # Threads may be stuck in a tier.


if __name__ == "__main__":
    main()
