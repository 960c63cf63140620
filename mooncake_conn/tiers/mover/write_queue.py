"""The blocks that wait to be written to one tier, and the threads that write them."""

import contextlib
import itertools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from ...pool.store import Store
from .. import blocks
from ..base import describe
from ..blocks import Name
from .circuit_breaker import MIN_RETRY_SECONDS, CircuitBreaker, Watchdog
from .ipc import MAX_QUEUED_BLOCKS

WRITE_BYTES = 32 << 20  # How much of the pool the writers may keep from eviction at a time.
WRITE_TIMEOUTS = 10  # A write that takes this many of the tier's timeouts is warned of.
RECHECK_SECONDS = 300.0  # How long a block that was seen in the tier is taken to be still there.


class _RecentNames:
    """The names that were added in the last RECHECK_SECONDS. Past a limit the oldest are forgotten."""

    def __init__(self) -> None:
        self._added_at: OrderedDict[Name, float] = OrderedDict()

    def __contains__(self, name: Name) -> bool:
        added_at = self._added_at.get(name)
        return added_at is not None and time.monotonic() < added_at + RECHECK_SECONDS

    def add(self, names: Iterable[Name]) -> None:
        now = time.monotonic()
        for name in names:
            self._added_at[name] = now
            self._added_at.move_to_end(name)
        while len(self._added_at) > MAX_QUEUED_BLOCKS:
            self._added_at.popitem(last=False)


class WriteQueue:
    """Holds names only. A block stays in the pool until its turn, and is dropped if it has been evicted by then."""

    def __init__(self, breaker: CircuitBreaker, store: Store) -> None:
        self._breaker = breaker
        self._tier = breaker.tier
        self._changed = breaker.changed
        self._store = store
        self._num_writers = self._tier.batching.num_writers
        # Writers have their own threads, so that a mount that hangs cannot take those that copy into the pool.
        self._writers = ThreadPoolExecutor(self._num_writers)
        self._watchdog = Watchdog()
        self._queue: deque[Name] = deque()
        self._is_writing = False
        self._seen = _RecentNames()  # The blocks that the tier is taken to have.
        self._offered_runs = _RecentNames()
        self._num_outages_seen = 0

    def start(self) -> None:
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def offer(self, names: Iterable[Name]) -> None:
        if not self._tier.is_writable:
            return
        with self._changed:
            self._queue.extend(names)
            num_dropped = max(0, len(self._queue) - MAX_QUEUED_BLOCKS)
            for _ in range(num_dropped):
                self._queue.pop()
            self._changed.notify_all()
        self._breaker.count(dropped_blocks=num_dropped)
        if num_dropped and self._breaker.is_live:
            self._breaker.warn(
                "behind", "is written more slowly than the engine saves, so some blocks stay on this host only."
            )

    def offer_unseen(self, names: Iterable[Name]) -> bool:
        """Queue those of the blocks that were not seen in the tier lately. Return whether all of them had room."""
        with self._changed:
            self._forget_seen_after_outage()
            unseen = [name for name in names if name not in self._seen]
            # These are old blocks, which get half of the queue at most so that they cannot crowd out new ones.
            room = max(0, MAX_QUEUED_BLOCKS // 2 - len(self._queue))
            queued = unseen[:room]
            if queued:
                self._seen.add(queued)
                self.offer(queued)
        return len(queued) == len(unseen)

    def is_run_offered(self, last: Name) -> bool:
        """Return whether the run of blocks that ends with this one was offered lately."""
        with self._changed:
            self._forget_seen_after_outage()
            return last in self._offered_runs

    def note_run_offered(self, last: Name) -> None:
        with self._changed:
            self._offered_runs.add([last])

    def note_seen(self, names: Iterable[Name]) -> None:
        with self._changed:
            self._forget_seen_after_outage()
            self._seen.add(names)

    def forget_seen(self) -> None:
        with self._changed:
            self._seen = _RecentNames()
            self._offered_runs = _RecentNames()

    def drain(self, timeout: float) -> None:
        """Wait for the queue to be written, when the engine has ended."""
        with self._changed:
            is_drained = self._changed.wait_for(self._has_nothing_to_write, timeout)
        if not is_drained:
            self._breaker.warn(
                "end", "was still being written when the engine ended, so some blocks stay on this host only."
            )

    def check_overdue(self) -> None:
        """Warn of a write that hangs. The tier is not skipped for it, since reads may still work."""
        if self._breaker.is_live and self._watchdog.is_any_overdue():
            self._breaker.warn(
                "stuck", "has not finished a write, so new blocks stay on this host only. Check its storage."
            )

    def _has_nothing_to_write(self) -> bool:
        has_work = bool(self._queue) or self._is_writing
        return not (has_work and self._breaker.is_wanted)

    def _forget_seen_after_outage(self) -> None:
        if self._num_outages_seen != self._breaker.num_outages:
            self._num_outages_seen = self._breaker.num_outages
            self.forget_seen()

    def _keep_writing(self) -> None:
        while True:
            names = self._wait_for_names()
            found = self._breaker.ask(self._tier.contains, names)
            if found is None:
                with self._changed:
                    self._queue.extendleft(reversed(names))
                continue
            self.note_seen(itertools.compress(names, found))
            self._write(deque(name for name, is_there in zip(names, found, strict=True) if not is_there))
            self._breaker.on_change()

    def _wait_for_names(self) -> list[Name]:
        """Take the next names off the queue, once there are some and the tier is connected."""
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue and self._breaker.is_live)
            self._is_writing = True
            names = list(itertools.islice(_pop_each(self._queue), blocks.MAX_BATCH_BLOCKS))
        return list(dict.fromkeys(names))

    def _write(self, names: deque[Name]) -> None:
        batch_bytes = min(WRITE_BYTES, blocks.max_locked_bytes(self._store)) // self._num_writers
        writers = [self._writers.submit(self._write_batches, names, batch_bytes) for _ in range(self._num_writers)]
        for writer in writers:
            writer.result()

    def _write_batches(self, names: deque[Name], batch_bytes: int) -> None:
        """Write blocks from `names`, which the other writers take from too. A failure drops the rest."""
        while names:
            num_outages = self._breaker.num_outages
            with contextlib.ExitStack() as leases:
                batch = self._lend_batch(names, batch_bytes, leases)
                sizes = {name: len(stored) for name, stored in batch.items()}
                try:
                    self._save(batch)
                except Exception as error:  # Client libraries raise errors of every kind.
                    leases.close()
                    self._breaker.count(errors=1, dropped_blocks=len(list(_pop_each(names))))
                    self._explain_failed_write(error, sizes, num_outages)
                    return
            self.note_seen(sizes)
            self._breaker.count(written_blocks=len(sizes), written_bytes=sum(sizes.values()))

    def _lend_batch(self, names: deque[Name], batch_bytes: int, leases: contextlib.ExitStack) -> dict[Name, memoryview]:
        batch = {}
        num_bytes = 0
        for name in _pop_each(names):
            # The checksum travels with the block, and a reader deletes a damaged one, so it is not verified here.
            stored = leases.enter_context(blocks.lend(self._store, name, verify=False))
            if stored is None:
                self._breaker.count(dropped_blocks=1)
                continue
            batch[name] = stored
            num_bytes += len(stored)
            if num_bytes >= batch_bytes:
                break
        return batch

    def _save(self, batch: Mapping[Name, memoryview]) -> None:
        if batch:
            with self._watchdog.due_in(WRITE_TIMEOUTS * self._tier.url.timeout):
                self._tier.save({name.key: stored for name, stored in batch.items()})

    def _explain_failed_write(self, error: Exception, sizes: Mapping[Name, int], num_outages: int) -> None:
        """Count the blocks that did arrive, and warn. A tier that is only full or read-only is still worth reading."""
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


def _pop_each(shared: deque[Name]) -> Iterator[Name]:
    """Take names until none is left. Several threads may do so at once."""
    with contextlib.suppress(IndexError):
        while True:
            yield shared.popleft()
