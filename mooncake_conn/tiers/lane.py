"""One tier inside the child: its breaker, its threads and its queue of blocks to write."""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..errors import FaultLog, logger
from ..pool.mapping import Bytes
from ..pool.store import Store
from . import blocks
from .base import TOO_SLOW, RefusedError, Tier, TierError, describe
from .blocks import BadFileError, Name, Payload
from .folder import MAX_WRITERS, FolderTier
from .link import MAX_QUEUED_BLOCKS, Counts
from .mooncake import MooncakeTier

T = TypeVar("T")

NUM_ASKERS, NUM_READERS = 8, 4  # Apart, so that a miss does not queue behind another request's hit.
WRITE_BYTES = 32 << 20  # Of the pool, that the writers keep from eviction at a time.
CONNECT_SECONDS = 10.0
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 10.0
MIN_IN_PLACE_BYTES = 512 << 10  # Smaller files gain more from being read ahead on several threads.
RECHECK_SECONDS = 300.0  # How long a block that was seen in the tier is taken to be still there.


class Lane:
    """A tier that fails, or is slower than its timeout, is skipped. A thread retries it, so that no request has to."""

    def __init__(self, tier: Tier, store: Store, counts: Counts, on_change: Callable[[], None]) -> None:
        self.tier = tier
        self.label = tier.url.label
        self.is_live = False
        self.is_starting = True  # Its first connection is under way, and worth waiting for.
        self.block_bytes = 0  # The size of recent blocks, which sets the size of batches.
        self.batch_bytes, self.num_batches_ahead = blocks.BATCH_BYTES, NUM_READERS
        if isinstance(tier, MooncakeTier):
            # Its loads take turns, so few large ones are faster. Its buffer holds 3 for each of 8 fetches, and writes.
            self.batch_bytes, self.num_batches_ahead = min(tier.buffer_bytes // 28, 4 * blocks.BATCH_BYTES), 2
        self._store, self._counts, self._on_change = store, counts, on_change
        self._payload_bytes: dict[bytes, int] = {}  # By namespace, since a slot is claimed before its file is opened.
        self._faults = FaultLog()
        self._changed = threading.Condition()
        self._askers, self._readers = ThreadPoolExecutor(NUM_ASKERS), ThreadPoolExecutor(NUM_READERS)
        # The other tiers' clients spread one call over their own threads.
        self._num_writers = min(MAX_WRITERS, len(os.sched_getaffinity(0))) if isinstance(tier, FolderTier) else 1
        self._writers = ThreadPoolExecutor(self._num_writers)
        self._calls: dict[int, float] = {}  # By thread, the time at which its call is overdue.
        self._queue: deque[Name] = deque()
        self._is_writing = False
        self._seen_at: OrderedDict[Name, float] = OrderedDict()
        self._retry_seconds = MIN_RETRY_SECONDS
        self._retry_at = 0.0

    def start(self) -> None:
        for work in (self._keep_connected, self._keep_writing):
            threading.Thread(target=work, daemon=True).start()

    def count(self, **increases: float) -> None:
        self._counts.add(self.label, **increases)

    def warn(self, kind: str, message: str) -> None:
        self._faults.warn(kind, f"Tier {self.label} {message}")

    def wait_for_start(self, timeout: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self.is_starting, timeout)
        return self.is_live

    def look_up(self, names: Sequence[Name]) -> Future[Sequence[bool] | None]:
        """Calls run on other threads, since they may never return. The result is None after a fault."""
        return self._askers.submit(self._ask, self.tier.contains, names)

    def load(self, names: Sequence[Name]) -> Future[Sequence[Payload | None] | None]:
        """The result has each block's verified payload, or None."""
        return self._readers.submit(self._load, names)

    def reads_in_place(self, name: Name) -> bool:
        return isinstance(self.tier, FolderTier) and self._payload_bytes.get(name.namespace, 0) >= MIN_IN_PLACE_BYTES

    def read_in_place(self, names: Sequence[Name], land: Callable[[Sequence[Payload]], bool]) -> Future[bool | None]:
        """Give `land` payloads that go from their files to their slots, which saves a copy. The result is its result.

        A fault of a file ends that early with the result True, and is left for `load` to explain.
        """
        return self._readers.submit(self._read_in_place, names, land)

    def offer(self, names: Iterable[Name], *, unless_seen: bool = False) -> None:
        if not self.tier.is_writable:
            return
        with self._changed:
            if unless_seen:
                since = time.monotonic() - RECHECK_SECONDS
                unseen = (name for name in names if self._seen_at.get(name, since) <= since)
                # These must not crowd out new blocks.
                names = list(itertools.islice(unseen, max(0, MAX_QUEUED_BLOCKS // 2 - len(self._queue))))
                self.note_seen(names)
            self._queue.extend(names)
            for _ in range(num_dropped := max(0, len(self._queue) - MAX_QUEUED_BLOCKS)):
                self._queue.pop()
            self._changed.notify_all()
        self.count(dropped_blocks=num_dropped)
        if num_dropped and self.is_live:
            self.warn("behind", "is written more slowly than the engine saves, so some blocks stay on this host only.")

    def note_seen(self, names: Iterable[Name]) -> None:
        with self._changed:
            for name in names:
                self._seen_at[name] = time.monotonic()
                self._seen_at.move_to_end(name)
            while len(self._seen_at) > MAX_QUEUED_BLOCKS:
                self._seen_at.popitem(last=False)

    def drain(self, timeout: float) -> None:
        """Wait for the queue to be written, when the engine has ended."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._queue or self._is_writing) or not (self.is_live or self.is_starting), timeout
            )
            is_behind = (self._queue or self._is_writing) and (self.is_live or self.is_starting)
        if is_behind:
            self.warn("end", "was still being written when the engine ended, so some blocks stay on this host only.")

    def check_overdue(self) -> None:
        if self._is_overdue():
            self._skip(TierError(TOO_SLOW))

    def retry_now(self) -> None:
        with self._changed:
            self._retry_at = 0.0
            self._changed.notify_all()

    def _is_overdue(self) -> bool:
        return min(self._calls.copy().values(), default=float("inf")) < time.monotonic()

    def _watched(self, call: Callable[[], T], timeout: float) -> T:
        self._calls[threading.get_ident()] = time.monotonic() + timeout
        try:
            return call()
        finally:
            del self._calls[threading.get_ident()]

    def _ask(self, method: Callable[[Sequence[str]], Sequence[T]], names: Sequence[Name]) -> Sequence[T] | None:
        if not self.is_live:
            return None
        try:
            answers = self._watched(lambda: list(method([name.key for name in names])), self.tier.url.timeout)
            if len(answers) != len(names):
                raise TierError(f"it gave {len(answers)} answers for {len(names)} keys")
        except Exception as error:  # Client libraries raise errors of every kind.
            self.count(errors=1)
            self._skip(error)
            return None
        return answers

    def _load(self, names: Sequence[Name]) -> Sequence[Payload | None] | None:
        if (loaded := self._ask(self.tier.load, names)) is None:
            return None
        found = {name: stored for name, stored in zip(names, loaded, strict=True) if stored is not None}
        payloads = {name: blocks.unpack(name, stored) for name, stored in found.items()}
        self._payload_bytes |= {name.namespace: payload.num_bytes for name, payload in payloads.items() if payload}
        if damaged := [name.key for name, payload in payloads.items() if payload is None]:
            self.count(damaged_blocks=len(damaged))
            self.warn(
                "damaged",
                "returned a damaged block, which counts as a miss. If this repeats, check its storage, "
                "and run `mooncake-conn check` on the hosts that write to it.",
            )
            self._forget_seen()
            if self.tier.is_writable:
                with contextlib.suppress(Exception):  # It may be mounted read-only.
                    self._watched(lambda: self.tier.remove(damaged), self.tier.url.timeout)
        elif found:
            self.block_bytes = max(map(len, found.values()))
        return [payloads.get(name) for name in names]

    def _read_in_place(self, names: Sequence[Name], land: Callable[[Sequence[Payload]], bool]) -> bool | None:
        tier = self.tier
        assert isinstance(tier, FolderTier)

        def read(name: Name, to: Bytes) -> int:
            return self._watched(lambda: blocks.read_file(name, tier.path_of(name.key), to), tier.url.timeout)

        payloads = [Payload(self._payload_bytes[name.namespace], functools.partial(read, name)) for name in names]
        with contextlib.suppress(BadFileError):
            return land(payloads) if self.is_live else None
        return True

    def _forget_seen(self) -> None:
        with self._changed:
            self._seen_at.clear()

    def _skip(self, error: Exception) -> None:
        with self._changed:
            if not (self.is_live or self.is_starting):
                return
            now = time.monotonic()
            if now - self._retry_at > 2 * MAX_RETRY_SECONDS:  # Otherwise it is flapping, and the pauses go on growing.
                self._retry_seconds = MIN_RETRY_SECONDS
            self.is_live = self.is_starting = False
            self._retry_at = now + self._retry_seconds
            self._seen_at.clear()
            self.count(outages=1)
            self._changed.notify_all()
        self._warn_of(error)
        self._on_change()

    def _warn_of(self, error: Exception) -> None:
        # An outage is one warning, however its symptoms change. A refusal says something new.
        kind = str(error) if isinstance(error, RefusedError) else "outage"
        self.warn(kind, f"is skipped, so its blocks miss until it works again: {describe(error)}.")

    def _keep_connected(self) -> None:
        while True:
            with self._changed:
                while self.is_live or time.monotonic() < self._retry_at:
                    self._changed.wait(None if self.is_live else self._retry_at - time.monotonic())
                self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            try:
                self._watched(self.tier.connect, max(CONNECT_SECONDS, self.tier.url.timeout))
                if self._is_overdue():  # An earlier call still holds its thread.
                    raise TierError(TOO_SLOW)
            except Exception as error:
                self.count(errors=1)
                self._skip(error)
                self._warn_of(error)
                self._retry_at = time.monotonic() + self._retry_seconds
                continue
            logger.info("Tier %s is connected.", self.label)
            with self._changed:
                self.is_live, self.is_starting, self._retry_at = True, False, time.monotonic()
                self._changed.notify_all()
            self._on_change()

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue and self.is_live)
                self._is_writing = True
                names = [self._queue.popleft() for _ in range(min(len(self._queue), blocks.BATCH_BLOCKS))]
            names = list(dict.fromkeys(names))
            if (found := self._ask(self.tier.contains, names)) is None:
                with self._changed:
                    self._queue.extendleft(reversed(names))
                continue
            self.note_seen(name for name, is_there in zip(names, found, strict=True) if is_there)
            self._write(deque(name for name, is_there in zip(names, found, strict=True) if not is_there))
            self._on_change()

    def _write(self, names: deque[Name]) -> None:
        began = time.monotonic()
        # On threads of its own: a mount that hangs must not take those that copy into the pool.
        writers = [self._writers.submit(self._write_batches, names) for _ in range(self._num_writers)]
        if failures := [failure for writer in writers if (failure := writer.result())]:
            self._explain_failed_write(*failures[0], began)

    def _write_batches(self, names: deque[Name]) -> tuple[Exception, Name] | None:
        """Take from `names`, as other threads do. A failure drops the rest, and is returned with a block of it."""
        while names:
            with contextlib.ExitStack() as held:
                batch: dict[Name, memoryview] = {}
                num_bytes = 0
                for name in _taken_from(names):
                    # Its checksum goes with it, and a reader deletes a damaged block, so one check is enough.
                    if (stored := held.enter_context(blocks.lend(self._store, name, verify=False))) is None:
                        self.count(dropped_blocks=1)
                        continue
                    batch[name], num_bytes = stored, num_bytes + len(stored)
                    if num_bytes >= WRITE_BYTES // self._num_writers:
                        break
                try:
                    if batch:
                        self.tier.save({name.key: stored for name, stored in batch.items()})
                except Exception as error:
                    self.count(errors=1, dropped_blocks=len(batch) + len(list(_taken_from(names))))
                    return error, next(iter(batch))
            self.note_seen(batch)
            self.count(written_blocks=len(batch), written_bytes=num_bytes)
        return None

    def _explain_failed_write(self, error: Exception, name: Name, began: float) -> None:
        """A tier that is only full or read-only is still worth reading."""
        self._forget_seen()
        if self._ask(self.tier.contains, [name]) is not None and self._retry_at < began:  # No outage since then.
            self.warn("write", f"cannot be written, so new blocks stay on this host only: {describe(error)}.")
            self._on_change()
            time.sleep(MIN_RETRY_SECONDS)


def _taken_from(shared: deque[T]) -> Iterator[T]:
    with contextlib.suppress(IndexError):
        while True:
            yield shared.popleft()
