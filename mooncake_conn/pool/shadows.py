"""The file of the shadow caches, which tell the better order of eviction and what other capacities would hit.

It holds only hints. If it is missing, damaged or of another table or capacity, it starts again.
"""

import contextlib
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from .directory import SHADOWS_NAME, Directory, File
from .eviction import Chain
from .shadow_caches import ALL_KEYS, ENTRY, STEP, TALLIES, USE, Batch, ShadowCaches
from .table import LOCK_TIMEOUT_SECONDS, MAX_SHADOWS_BYTES, Field, Table

MAGIC = b"MCKVSHD1"
BATCH_REQUESTS = 64  # A process updates the file after so many, or once it has used a STEP of the pool.

_OWNER = struct.Struct("<8sqq")  # magic, generation, capacity
_CONTENT = struct.Struct("<QQ")  # length, checksum
_HEADER_BYTES = _OWNER.size + _CONTENT.size


def shadows_bytes(capacity: int) -> int:
    """Return the size of the file. A pool that is too small for one page of it has none, and uses plain LRU."""
    return min(capacity // 64, MAX_SHADOWS_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE


class Demand(NamedTuple):
    """What a request asked the pool for."""

    start: int  # The host had the blocks before this position.
    num_tokens: int  # All that it lacked, a last partial block included.
    block_tokens: int  # Of one position.


class Shadows:
    """One process's access to the file. A request never waits for another process here, and never fails."""

    def __init__(self, directory: Directory, table: Table, room_bytes: Callable[[Table], int]) -> None:
        """`room_bytes` tells how much of a table's capacity can hold blocks."""
        self._directory = directory
        self._table = table
        self._room_bytes = room_bytes
        self._batch = Batch()
        self._batch_bytes = room_bytes(table) * STEP
        self._threshold = ALL_KEYS
        self._prefers_bonus = False

    def note(self, chain: Chain, key: int, span: range, size: float, demand: Demand | None) -> None:
        """Note a use of some of a chain's blocks, each of `size` bytes in the pool. `key` is their namespace's."""
        batch = self._batch
        # A decode step has one block, which is seldom in the sample.
        if len(span) > 1 or (span and chain.keys.item(span.start) ^ key < self._threshold):
            self._sample(batch, chain, key, span, size, demand)
        batch.num_bytes += size * len(span)
        if demand:
            batch.num_requests += 1
            batch.asked_tokens += demand.num_tokens
            batch.block_tokens += max(span.stop - demand.start, 0) * demand.block_tokens
        if batch.num_bytes >= self._batch_bytes or batch.num_requests >= BATCH_REQUESTS:
            self._batch = Batch()
            with contextlib.suppress(OSError):
                self._update(batch)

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
                return self._load(file) if file.try_lock(exclusive=False, timeout=timeout) else None
        except FileNotFoundError:
            return ShadowCaches()
        except OSError:
            return None

    def remove(self) -> None:
        """Forget all that the caches have seen."""
        self._batch = Batch()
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

    def _sample(self, batch: Batch, chain: Chain, key: int, span: range, size: float, demand: Demand | None) -> None:
        keys = chain.keys[span.start : span.stop] ^ np.uint64(key)
        (chosen,) = (keys < self._threshold).nonzero()
        if not len(chosen):
            return
        positions = chosen + span.start
        uses = np.zeros(len(chosen), USE)
        entries = uses["entry"]
        entries["key"] = keys[chosen]
        entries["recency"] = chain.recencies(positions)
        entries["stamp"] = chain.stamps(positions)
        entries["size"] = size
        if demand:
            uses["tokens"] = (positions >= demand.start) * demand.block_tokens
        batch.uses += uses.tobytes()

    def _update(self, batch: Batch) -> None:
        table = self._table
        room_bytes = self._room_bytes(table)
        self._batch_bytes = room_bytes * STEP
        size = shadows_bytes(table.capacity)
        table.header[Field.SHADOWS] = size
        # If blocks have taken the file's room, the next write frees it.
        if not size or room_bytes < 1 or table.used_bytes > table.capacity:
            return
        max_entries = (size - _HEADER_BYTES - TALLIES.itemsize) // ENTRY.itemsize
        with self._directory.open(SHADOWS_NAME, create=True) as file:
            if not file.try_lock(exclusive=True):
                return
            caches = self._load(file)
            if caches.threshold < ALL_KEYS and len(caches.entries) < max_entries // 8:
                caches = ShadowCaches()  # The blocks have become larger, and the sample too thin.
            caches.update(batch, room_bytes, max_entries)
            self._threshold = caches.threshold
            content = caches.to_bytes()
            header = self._owner() + _CONTENT.pack(len(content), xxhash.xxh3_64_intdigest(content))
            if file.status.st_size != size:
                os.ftruncate(file.fd, 0)
                file.allocate(size)
            os.pwritev(file.fd, [header, content], 0)

    def _load(self, file: File) -> ShadowCaches:
        data = os.pread(file.fd, shadows_bytes(self._table.capacity), 0)
        if not data.startswith(self._owner()) or len(data) < _HEADER_BYTES:
            return ShadowCaches()
        length, checksum = _CONTENT.unpack_from(data, _OWNER.size)
        content = data[_HEADER_BYTES : _HEADER_BYTES + length]
        return ShadowCaches(content if xxhash.xxh3_64_intdigest(content) == checksum else b"")

    def _owner(self) -> bytes:
        return _OWNER.pack(MAGIC, self._table.generation, self._table.capacity)
