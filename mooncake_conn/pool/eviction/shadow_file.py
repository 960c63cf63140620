"""The file of the shadow caches, which tell the better order of eviction and what other capacities would hit.

It holds only hints. If it is missing, damaged or of another table or capacity, it starts again.
"""

import functools
import mmap
import os
import struct
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import xxhash

from ..index.table import LOCK_TIMEOUT_SECONDS, MAX_SHADOWS_BYTES, Field, Keys, Table
from ..segments.directory import SHADOWS_NAME, Directory
from ..segments.file import File
from .policy import Chain, Ranking
from .shadow_caches import ALL_KEYS, ENTRY, STEP, TALLIES, USE, Batch, ShadowCaches

MAGIC = b"MCKVSHD1"
BATCH_REQUESTS = 64  # A process updates the file after so many, or once it has used a STEP of the pool.
MAX_BACKLOG = 64  # In batches. The oldest is dropped while a stopped process keeps the file's lock.
MIN_DEFERRED_ENTRIES = 1024  # A pool with fewer turns over so fast that the caches must not lag.

_OWNER = struct.Struct("<8sqq")  # magic, generation, capacity
_CONTENT = struct.Struct("<QQ")  # length, checksum
_HEADER_BYTES = _OWNER.size + _CONTENT.size


def shadows_bytes(capacity: int) -> int:
    """Return the size of the file. A pool that is too small for one page of it has none, and uses plain LRU."""
    return min(capacity // 64, MAX_SHADOWS_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE


class Demand(NamedTuple):
    """What a request asked the pool for."""

    start: int  # The engine had the blocks before this position.
    num_tokens: int  # All that it lacked, a last partial block included.
    block_tokens: int  # Of one position.


class _Use(NamedTuple):
    """Blocks that a request has used, before they are sampled."""

    keys: Keys
    ranking: Ranking
    key: int
    span: range
    size: float
    demand: Demand | None


class _Notes(NamedTuple):
    batch: Batch
    uses: list[_Use]


@functools.lru_cache(maxsize=1)
def _helper(pid: int) -> ThreadPoolExecutor:
    """Return this process's thread. `pid` only keys the cache, since threads do not survive a fork."""
    return ThreadPoolExecutor(1, thread_name_prefix="mooncake-conn-shadows")


class Shadows:
    """One process's access to the file. A request never waits for another process here, and never fails."""

    def __init__(self, directory: Directory, table: Table, room_bytes: Callable[[Table], int]) -> None:
        """`room_bytes` tells how much of a table's capacity can hold blocks."""
        self._directory = directory
        self._table = table
        self._room_bytes = room_bytes
        self._notes = _Notes(Batch(), [])
        self._backlog: deque[_Notes] = deque(maxlen=MAX_BACKLOG)
        self._job: Future[None] | None = None
        self._job_pid = 0
        self._locks_by_pid: dict[int, threading.Lock] = {}
        self._is_caller_waiting = False  # For the lock, which the thread would take again at once.
        self._num_entries = 0
        self._batch_bytes = room_bytes(table) * STEP
        self._threshold = ALL_KEYS
        self._prefers_bonus = False

    def note(
        self, chain: Chain, key: int, span: range, size: float, demand: Demand | None, *, may_defer: bool = False
    ) -> None:
        """Note a use of some of a chain's blocks, each of `size` bytes in the pool. `key` is their namespace's.

        With `may_defer`, a thread does the work on large caches, mostly while the caller copies or waits.
        """
        notes = self._notes
        batch = notes.batch
        # A decode step has one block, which is seldom in the sample.
        if len(span) > 1 or (span and chain.keys.item(span.start) ^ key < self._threshold):
            notes.uses.append(_Use(chain.keys, chain.ranking(), key, span, size, demand))
        batch.num_bytes += size * len(span)
        if demand:
            batch.num_requests += 1
            batch.asked_tokens += demand.num_tokens
            batch.block_tokens += max(span.stop - demand.start, 0) * demand.block_tokens
        if batch.num_bytes < self._batch_bytes and batch.num_requests < BATCH_REQUESTS:
            return
        self._notes = _Notes(Batch(), [])
        self._backlog.append(notes)
        if not may_defer or self._num_entries < MIN_DEFERRED_ENTRIES:
            self._catch_up()
            return
        # A thread that gets too little of the GIL must not lose batches.
        if len(self._backlog) == MAX_BACKLOG:
            self._is_caller_waiting = True
            try:
                self._take_batch()
            finally:
                self._is_caller_waiting = False
        self._start_job()

    def wait_for_update(self) -> None:
        """Wait for the thread, which then writes no more to the pool."""
        job = self._job
        if job and self._job_pid == os.getpid():
            wait([job])

    def prefers_bonus(self) -> bool:
        """Return whether the bonus has lately hit more than plain LRU."""
        caches = self.read(timeout=0)
        if caches:
            self._prefers_bonus = caches.prefers_bonus
        return self._prefers_bonus

    def read(self, timeout: float = LOCK_TIMEOUT_SECONDS) -> ShadowCaches | None:
        """Return the caches, or None if they cannot be read now."""
        try:
            with self._directory.open(SHADOWS_NAME) as file:
                is_locked = file.try_lock(exclusive=False, timeout=timeout)
                # A writer may keep the lock while it waits for its GIL. A torn read fails the checksum, and is empty.
                caches = self._load(file)
                return caches if is_locked or caches.num_requests else None
        except FileNotFoundError:
            return ShadowCaches()
        except OSError:
            return None

    def remove(self) -> None:
        """Forget all that the caches have seen."""
        self._notes = _Notes(Batch(), [])
        with self._update_lock():
            self._backlog.clear()
        status = self._directory.status(SHADOWS_NAME)
        if status and self._directory.trusts(status):
            self._directory.unlink(SHADOWS_NAME)
        self._table.header[Field.SHADOWS] = 0

    def restart(self) -> None:
        """Start again after a change of the capacity, and keep the room for the file."""
        had_room = self._table.shadows_bytes > 0
        self.remove()
        if had_room:
            self._table.header[Field.SHADOWS] = shadows_bytes(self._table.capacity)

    def _update_lock(self) -> threading.Lock:
        """A forked child gets a new lock, since its parent's thread may have held the old."""
        return self._locks_by_pid.setdefault(os.getpid(), threading.Lock())

    def _start_job(self) -> None:
        job = self._job if self._job_pid == os.getpid() else None
        if job and not job.done():
            return
        self._job = None
        self._job_pid = os.getpid()
        if job:
            job.result()  # The thread's errors are the caller's.
        try:
            self._job = _helper(self._job_pid).submit(self._catch_up)
        except RuntimeError:  # No more threads, or the interpreter is exiting.
            self._catch_up()

    def _catch_up(self) -> None:
        """Run the backlog through the caches. While another process has the file's lock, it stays for the next time."""
        while self._backlog and not self._is_caller_waiting and self._take_batch():
            pass

    def _take_batch(self) -> bool:
        with self._update_lock():
            try:
                # The pool may have been deleted or cut short since the batch was noted.
                return bool(self._backlog) and self._table.is_current() and self._update()
            except OSError:
                self._backlog.clear()
                return False

    def _sample(self, use: _Use) -> bytes:
        keys = use.keys[use.span.start : use.span.stop] ^ np.uint64(use.key)
        (chosen,) = (keys < self._threshold).nonzero()
        positions = chosen + use.span.start
        uses = np.zeros(len(chosen), USE)
        entries = uses["entry"]
        entries["key"] = keys[chosen]
        entries["recency"] = use.ranking.recencies(positions)
        entries["stamp"] = use.ranking.stamps(positions)
        entries["size"] = use.size
        if use.demand:
            uses["tokens"] = (positions >= use.demand.start) * use.demand.block_tokens
        return uses.tobytes()

    def _update(self) -> bool:
        """Take the oldest batch off the backlog. Return False, and leave it there, if the file is locked."""
        table = self._table
        room_bytes = self._room_bytes(table)
        self._batch_bytes = room_bytes * STEP
        size = shadows_bytes(table.capacity)
        table.header[Field.SHADOWS] = size
        # If blocks have taken the file's room, the next write frees it.
        if not size or room_bytes < 1 or table.used_bytes > table.capacity:
            self._backlog.popleft()
            return True
        max_entries = (size - _HEADER_BYTES - TALLIES.itemsize) // ENTRY.itemsize
        with self._directory.open(SHADOWS_NAME, create=True) as file:
            if not file.try_lock(exclusive=True):
                return False
            batch, uses = self._backlog.popleft()
            batch.uses += b"".join(map(self._sample, uses))
            caches = self._load(file)
            if caches.threshold < ALL_KEYS and len(caches.entries) < max_entries // 8:
                caches = ShadowCaches()  # The blocks have become larger, and the sample too thin.
            caches.update(batch, room_bytes, max_entries)
            self._threshold = caches.threshold
            self._num_entries = len(caches.entries)
            content = caches.to_bytes()
            header = self._owner() + _CONTENT.pack(len(content), xxhash.xxh3_64_intdigest(content))
            if file.status.st_size != size:
                os.ftruncate(file.fd, 0)
                file.allocate(size)
            os.pwritev(file.fd, [header, content], 0)
        return True

    def _load(self, file: File) -> ShadowCaches:
        data = os.pread(file.fd, shadows_bytes(self._table.capacity), 0)
        if not data.startswith(self._owner()) or len(data) < _HEADER_BYTES:
            return ShadowCaches()
        length, checksum = _CONTENT.unpack_from(data, _OWNER.size)
        content = data[_HEADER_BYTES : _HEADER_BYTES + length]
        return ShadowCaches(content if xxhash.xxh3_64_intdigest(content) == checksum else b"")

    def _owner(self) -> bytes:
        return _OWNER.pack(MAGIC, self._table.generation, self._table.capacity)
