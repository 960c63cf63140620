"""The blocks that wait to be written to one tier, and the threads that write them."""

import contextlib
import itertools
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from ...pool.store import Store
from .. import blocks
from ..backends.folder import MAX_WRITERS, FolderTier
from ..base import describe
from ..blocks import Name
from .circuit_breaker import MIN_RETRY_SECONDS, Calls, CircuitBreaker
from .ipc import MAX_QUEUED_BLOCKS

WRITE_BYTES = 32 << 20  # Of the pool, that the writers keep from eviction at a time.
WRITE_TIMEOUTS = 10  # A write that takes this many of the tier's timeouts is warned of.
RECHECK_SECONDS = 300.0  # How long a block that was seen in the tier is taken to be still there.


class WriteQueue:
    def __init__(self, breaker: CircuitBreaker, store: Store) -> None:
        self._breaker, self._tier, self._changed, self._store = breaker, breaker.tier, breaker.changed, store
        # The other tiers' clients spread one call over their own threads.
        self._num_writers = min(MAX_WRITERS, len(os.sched_getaffinity(0))) if isinstance(self._tier, FolderTier) else 1
        self._writers = ThreadPoolExecutor(self._num_writers)
        self._saves = Calls()
        self._queue: deque[Name] = deque()
        self._is_writing = False
        self._seen_at: OrderedDict[Name, float] = OrderedDict()
        self._seen_since_outage = 0

    def start(self) -> None:
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def offer(self, names: Iterable[Name], *, unless_seen: bool = False) -> None:
        if not self._tier.is_writable:
            return
        with self._changed:
            if unless_seen:
                self._forget_seen_after_outage()
                since = time.monotonic() - RECHECK_SECONDS
                unseen = (name for name in names if self._seen_at.get(name, since) <= since)
                # These must not crowd out new blocks.
                names = list(itertools.islice(unseen, max(0, MAX_QUEUED_BLOCKS // 2 - len(self._queue))))
                self.note_seen(names)
            self._queue.extend(names)
            for _ in range(num_dropped := max(0, len(self._queue) - MAX_QUEUED_BLOCKS)):
                self._queue.pop()
            self._changed.notify_all()
        self._breaker.count(dropped_blocks=num_dropped)
        if num_dropped and self._breaker.is_live:
            self._breaker.warn(
                "behind", "is written more slowly than the engine saves, so some blocks stay on this host only."
            )

    def note_seen(self, names: Iterable[Name]) -> None:
        with self._changed:
            self._forget_seen_after_outage()
            for name in names:
                self._seen_at[name] = time.monotonic()
                self._seen_at.move_to_end(name)
            while len(self._seen_at) > MAX_QUEUED_BLOCKS:
                self._seen_at.popitem(last=False)

    def forget_seen(self) -> None:
        with self._changed:
            self._seen_at.clear()

    def drain(self, timeout: float) -> None:
        """Wait for the queue to be written, when the engine has ended."""
        with self._changed:
            is_behind = not self._changed.wait_for(
                lambda: not ((self._queue or self._is_writing) and self._breaker.is_wanted), timeout
            )
        if is_behind:
            self._breaker.warn(
                "end", "was still being written when the engine ended, so some blocks stay on this host only."
            )

    def check_overdue(self) -> None:
        """A slow write is no reason to stop reading, so it is only warned of."""
        if self._breaker.is_live and self._saves.is_any_overdue():
            self._breaker.warn(
                "stuck", "has not finished a write, so new blocks stay on this host only. Check its storage."
            )

    def _forget_seen_after_outage(self) -> None:
        if self._seen_since_outage != self._breaker.num_outages:
            self._seen_since_outage = self._breaker.num_outages
            self._seen_at.clear()

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue and self._breaker.is_live)
                self._is_writing = True
                names = [self._queue.popleft() for _ in range(min(len(self._queue), blocks.BATCH_BLOCKS))]
            names = list(dict.fromkeys(names))
            if (found := self._breaker.ask(self._tier.contains, names)) is None:
                with self._changed:
                    self._queue.extendleft(reversed(names))
                continue
            self.note_seen(name for name, is_there in zip(names, found, strict=True) if is_there)
            self._write(deque(name for name, is_there in zip(names, found, strict=True) if not is_there))
            self._breaker.on_change()

    def _write(self, names: deque[Name]) -> None:
        # On threads of its own: a mount that hangs must not take those that copy into the pool.
        batch_bytes = min(WRITE_BYTES, blocks.most_held_bytes(self._store)) // self._num_writers
        writers = [self._writers.submit(self._write_batches, names, batch_bytes) for _ in range(self._num_writers)]
        for writer in writers:
            writer.result()

    def _write_batches(self, names: deque[Name], batch_bytes: int) -> None:
        """Take from `names`, as other threads do. A failure drops the rest."""
        while names:
            with contextlib.ExitStack() as held:
                batch: dict[Name, memoryview] = {}
                num_bytes, num_outages = 0, self._breaker.num_outages
                for name in _taken_from(names):
                    # Its checksum goes with it, and a reader deletes a damaged block, so one check is enough.
                    if (stored := held.enter_context(blocks.lend(self._store, name, verify=False))) is None:
                        self._breaker.count(dropped_blocks=1)
                        continue
                    batch[name], num_bytes = stored, num_bytes + len(stored)
                    if num_bytes >= batch_bytes:
                        break
                try:
                    if batch:
                        with self._saves.due_in(WRITE_TIMEOUTS * self._tier.url.timeout):
                            self._tier.save({name.key: stored for name, stored in batch.items()})
                except Exception as error:
                    held.close()
                    self._breaker.count(errors=1, dropped_blocks=len(list(_taken_from(names))))
                    return self._explain_failed_write(error, {name: len(batch[name]) for name in batch}, num_outages)
            self.note_seen(batch)
            self._breaker.count(written_blocks=len(batch), written_bytes=num_bytes)
        return None

    def _explain_failed_write(self, error: Exception, sizes: Mapping[Name, int], num_outages: int) -> None:
        """A tier that is only full or read-only is still worth reading, and may have taken some of the blocks."""
        self.forget_seen()
        found = self._breaker.ask(self._tier.contains, list(sizes))
        written = list(itertools.compress(sizes.values(), found or ()))
        self._breaker.count(
            written_blocks=len(written), written_bytes=sum(written), dropped_blocks=len(sizes) - len(written)
        )
        if found is not None and self._breaker.num_outages == num_outages:
            self._breaker.warn("write", f"cannot be written, so new blocks stay on this host only: {describe(error)}.")
            self._breaker.on_change()
            time.sleep(MIN_RETRY_SECONDS)


def _taken_from(shared: deque[Name]) -> Iterator[Name]:
    with contextlib.suppress(IndexError):
        while True:
            yield shared.popleft()
