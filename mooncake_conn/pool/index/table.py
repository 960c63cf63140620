"""The table: one mapped segment with the budget and a row for each slot.

A reader checks a block's own segment, and never trusts the table for its content. A lost update
therefore costs one miss at worst, so most of the table is written without a lock. Only sizes change
under the pool-wide lock.
"""

import contextlib
import hashlib
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...errors import PoolError
from ...settings import MAX_CAPACITY_BYTES, MAX_TTL_SECONDS, MIN_CAPACITY_BYTES
from ..segments import kernel
from ..segments.directory import TABLE_NAME, Directory
from ..segments.file import File
from ..segments.mapping import Bytes, map_file
from ..segments.segment import MAX_BLOCK_BYTES, slot_bytes
from ..segments.stamp import UNKNOWN_TENANT

Keys = NDArray[np.uint64]
Integers = NDArray[np.int64]

MAGIC = b"MCKVPOOL"
VERSION = 2  # Of the pool. Segments keep their own version, which is part of every checksum and identity.
HEADER_BYTES = 4096
FIELDS_BYTES = 192  # The rest of the header is for eviction.
NUM_WAYS = 8  # The entries in a bucket.
MIN_SLOTS = 64
MAX_SLOTS = 1 << 22
MAX_TICK = 1 << 36
NO_OWNER = 0  # Of a record, and of a block from format 1.
CLEARED = -1  # The priority of a slot that `clear` has unpublished, and could not yet free.
LOCK_TIMEOUT_SECONDS = 0.1
ATTACH_TIMEOUT_SECONDS = 1.0
HELD_SECONDS = 120  # A holder that has ended has so long to come back.
HOLDER_GONE_SECONDS = 10

_PREAMBLE = struct.Struct("<8sII")  # magic, version, generation
ROW = np.dtype(
    [
        ("key", "<u8"),  # Zero unless the slot is published.
        ("priority", "<i8"),  # What eviction ranks it by.
        ("tick", "<i8"),  # The clock at the last use.
        ("size", "<i8"),  # Bytes charged. The slot's file is never larger.
        ("used", "<u4"),  # The Unix time of the last use.
        ("owner", "<u4"),  # See `Table.owner_of`.
        ("is_record", "<u2"),
        ("abandoned", "<u2"),  # Not of this slot: a request whose number leads here, and whose session has left it.
        ("hash_bytes", "<u2"),
        ("retained", "<u2"),  # For so many seconds after `used`.
        ("namespace", "V16"),
        ("hash", "V32"),
        # These two are buckets of hash tables, and have nothing to do with this row's slot.
        ("index", "<u4", NUM_WAYS),
        ("history", "<u8", 8),
    ]
)
_USE = struct.Struct("<IIH")  # A row's fields from `used` to `is_record`.
_USE_OFFSET = 32
_LABEL = struct.Struct("<HH16s32s")  # A row's fields from `hash_bytes` to `hash`.
_LABEL_OFFSET = 44


class Field(IntEnum):
    """The header, as 64-bit integers after the preamble."""

    CAPACITY = 2
    NUM_ROWS = 3
    CHARGED = 4  # The sum of the rows' sizes.
    FIRST_FREE = 5  # No row before this one is free.
    DIRTY = 6  # Set under the lock. If its holder dies, the two fields above must be recounted.
    CLOCK = 7
    RECORD_CHANGES = 9
    EVICTIONS = 10
    ASKED_TOKENS = 11
    HIT_TOKENS = 12
    WANTED_SIZE = 13  # Of slot. A writer has found too few, and the holder has yet to answer.
    STALLED_AT = 15  # The pool's size when a limit last stopped its growth.
    SECRET = 17  # Random. See `lock_key`.
    ERASING = 18  # Set while a reader keeps `clear` from freeing a slot.
    TTL = 19  # In seconds. Zero for none.
    SWEPT_AT = 20  # The Unix time of the last search for expired blocks.
    EXPIRATIONS = 21
    RETAINED_UNTIL = 22  # The Unix time after which no block is retained. Zero until a request has asked for that.
    HELD_UNTIL = 23  # The Unix time until which only the holder allocates slots.


class BusyError(PoolError):
    def __init__(self, path: str) -> None:
        super().__init__(f"Another process holds the lock of {path} and may be stopped. Resume or end that process.")


class DamagedTableError(PoolError):
    pass


def hash_keys(hashes: Sequence[bytes]) -> Keys:
    """Shorten block hashes to 64 bits. A row's key is one of these, XORed with `namespace_key`."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, hashes), np.uint64, len(hashes))


def namespace_key(namespace: bytes) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(namespace, 1))


def lock_key(secret: int, name: bytes) -> int:
    """Return 64 bits that place a block's byte lock. Any user can read /proc/locks, so the pool's secret keys them."""
    return int.from_bytes(hashlib.blake2b(name, digest_size=8, key=secret.to_bytes(8, signed=True)).digest())


def table_bytes(num_rows: int) -> int:
    return HEADER_BYTES + num_rows * ROW.itemsize


class Rows:
    """The columns of a table, at one size. They stay valid when the table grows."""

    def __init__(self, memory: Bytes) -> None:
        rows = memory[HEADER_BYTES:].view(ROW)
        self.all = rows
        self.memory = memory[HEADER_BYTES:].data
        self.count = len(rows)
        self.key: Keys = rows["key"]
        self.priority: Integers = rows["priority"]
        self.tick: Integers = rows["tick"]
        self.size: Integers = rows["size"]
        self.used: NDArray[np.uint32] = rows["used"]
        self.owner: NDArray[np.uint32] = rows["owner"]
        self.is_record: NDArray[np.uint16] = rows["is_record"]
        self.abandoned: NDArray[np.uint16] = rows["abandoned"]
        self.hash_bytes: NDArray[np.uint16] = rows["hash_bytes"]
        self.retained: NDArray[np.uint16] = rows["retained"]
        self.namespace: NDArray[np.void] = rows["namespace"]
        self.hash: NDArray[np.void] = rows["hash"]
        self.index: NDArray[np.uint32] = rows["index"]
        self.history: Keys = rows["history"]
        # The first half of a namespace digest names the model.
        self.model: Keys = rows.getfield(np.dtype("<u8"), ROW.fields["namespace"][1])  # type: ignore[index]

    def version(self, slot: int) -> int:
        """Return a number that changes whenever a slot is used."""
        return int(self.priority.item(slot) ^ self.tick.item(slot))

    def is_unused(self, slot: int, version: int, tick: int) -> bool:
        """Return whether a slot still has a version, and was last used before a tick."""
        last_tick = self.tick.item(slot)
        return bool(last_tick < tick and self.priority.item(slot) ^ last_tick == version)

    def buckets(self, keys: Keys) -> Integers:
        return keys.view(np.int64) & (self.count - 1)

    def find(self, keys: Keys) -> Integers:
        """Return the slot that each key is published in, or -1."""
        if kernel.is_native:
            return np.frombuffer(kernel.native.find_slots(self.memory, keys.tobytes()), np.int64)
        buckets = self.buckets(keys)
        entries = self.index[buckets]
        found = self._find_among(entries, keys)
        # Only a bucket that has used its last entry can have overflowed.
        if entries[:, -1].any():
            again = np.flatnonzero((entries[:, -1] != 0) & (found < 0))
            found[again] = self._find_among(self.index[buckets[again] ^ 1], keys[again])
        return found

    def publish(self, slot: int, key: int) -> None:
        self.add_to_index(slot, key)
        self.key[slot] = key

    def publish_all(self, slots: list[int], keys: Keys) -> None:
        if kernel.is_native:
            kernel.native.publish_slots(self.memory, slots, keys.tobytes())
            return
        for slot, key in zip(slots, keys.tolist(), strict=True):
            self.publish(slot, key)

    def add_to_index(self, slot: int, key: int) -> None:
        """Give a slot an entry in its key's bucket or, if that is full, in the other bucket of their pair.

        Entries are never removed. One is free if its row is empty, or has a key of another pair of buckets.
        """
        bucket = key & (self.count - 1)
        pair_mask = self.count - 2
        # A bucket's own keys fill it from the front, so an overflow is safest at the back.
        for number, ways in ((bucket, range(NUM_WAYS)), (bucket ^ 1, reversed(range(NUM_WAYS)))):
            entries = self.index[number].tolist()
            for way in ways:
                entry = entries[way]
                other = self.key.item(entry - 1) if 0 < entry <= self.count else 0
                if not other or (other ^ key) & pair_mask:
                    self.index[number, way] = slot + 1
                    return
        self.index[bucket, -1] = slot + 1  # The block that had this entry misses, and is stored again.

    def index_if_lost(self, slot: int) -> None:
        """Enter a block that was published under the table's last size."""
        key = self.key[slot : slot + 1].copy()
        if key.item() and self.find(key).item() < 0:
            self.add_to_index(slot, key.item())

    def copy_buckets(self, start: int, stop: int) -> None:
        """Copy some buckets of a doubled table to its new half. An entry in the wrong half counts as free."""
        half = self.count // 2
        self.index[half + start : half + stop] = self.index[start:stop]
        self.history[half + start : half + stop] = self.history[start:stop]
        self.abandoned[half + start : half + stop] = self.abandoned[start:stop]

    def unindex(self, slot: int | Integers) -> None:
        """Clear a slot's row, so that no lookup finds it and it is evicted first."""
        self.key[slot] = 0
        self.priority[slot] = 0
        self.tick[slot] = 0

    def label(self, slot: int, namespace: bytes, block_hash: bytes, owner: int = NO_OWNER, retained: int = 0) -> None:
        """A record has a namespace and no hash, and a free row has neither."""
        start = slot * ROW.itemsize
        is_record = bool(namespace) and not block_hash
        _USE.pack_into(self.memory, start + _USE_OFFSET, int(time.time()), owner, is_record)
        _LABEL.pack_into(self.memory, start + _LABEL_OFFSET, len(block_hash), retained, namespace, block_hash)

    def label_of(self, slot: int) -> tuple[bytes, bytes]:
        """Return the namespace and the hash that were last written to a slot."""
        hash_bytes, _, namespace, block_hash = _LABEL.unpack_from(self.memory, slot * ROW.itemsize + _LABEL_OFFSET)
        return namespace, block_hash[:hash_bytes]

    def blocks(self) -> NDArray[np.bool_]:
        """Return which rows hold a published block."""
        return np.asarray((self.key != 0) & (self.is_record == 0))

    def are_plausible(self) -> bool:
        return bool(
            self.size.view(np.uint64).max() <= slot_bytes(MAX_BLOCK_BYTES)
            and self.tick.view(np.uint64).max() < MAX_TICK
            and self.is_record.max() <= 1
        )

    def _find_among(self, entries: NDArray[np.uint32], keys: Keys) -> Integers:
        # An entry is a slot plus one. The mask keeps an empty or damaged entry inside the table.
        slots = (entries.astype(np.int64) - 1) & (self.count - 1)
        found = np.full(len(keys), -1)
        key_indices, ways = np.nonzero(self.key[slots] == keys[:, None])
        found[key_indices] = slots[key_indices, ways]
        return found


class Table:
    def __init__(self, directory: Directory, file: File, *, checks_rows: bool = True) -> None:
        """Map an existing table. Only checking its rows takes longer for a larger one."""
        self._directory = directory
        self.inode = file.status.st_ino
        self._preamble = os.pread(file.fd, _PREAMBLE.size, 0).ljust(_PREAMBLE.size, b"\0")
        magic, version, generation = _PREAMBLE.unpack(self._preamble)
        self.generation: int = generation
        self.version: int = version
        if magic == MAGIC and version > VERSION:
            raise PoolError(
                f"{self.path} has format {version}, and this release knows format {VERSION}, so it is left "
                "untouched. Upgrade mooncake-conn, or choose another 'pool'."
            )
        if magic != MAGIC or not version or not file.is_allocated(HEADER_BYTES):
            raise self.damage()
        header = map_file(file, HEADER_BYTES)
        self.spare_bytes = header[FIELDS_BYTES:]
        self._start = header.data
        self.header = self._start.cast("q")
        self._rows = self._map_rows(file)
        if not self._has_plausible_header() or (checks_rows and not self._rows.are_plausible()):
            raise self.damage()

    @classmethod
    def open(
        cls,
        directory: Directory,
        capacity: int | None,
        timeout: float = ATTACH_TIMEOUT_SECONDS,
        on_damage: Callable[[], None] = lambda: None,
        *,
        checks_rows: bool = True,
    ) -> "Table":
        """Return the table. Given a capacity, replace a missing or damaged one."""
        for _ in range(8):
            with directory.open(TABLE_NAME, create=capacity is not None) as file:
                with contextlib.suppress(DamagedTableError):
                    return cls(directory, file, checks_rows=checks_rows)
                if not file.try_lock(exclusive=True, timeout=timeout):
                    raise BusyError(directory.path_of(TABLE_NAME))
                if not directory.is_named(TABLE_NAME, file):
                    continue
                try:
                    return cls(directory, file)  # Its creator may have finished while we waited.
                except DamagedTableError:
                    if capacity is None:
                        raise
                if file.status.st_size:
                    # Others may have it mapped, so it is never rewritten in place.
                    directory.unlink(TABLE_NAME)
                    on_damage()
                    continue
                file.allocate(table_bytes(MIN_SLOTS))
                os.pwrite(file.fd, struct.pack("<qq", capacity, MIN_SLOTS), Field.CAPACITY * 8)
                os.pwrite(file.fd, os.urandom(8), Field.SECRET * 8)
                # The preamble comes last, since it makes the table valid.
                generation = int.from_bytes(os.urandom(4))
                os.pwrite(file.fd, _PREAMBLE.pack(MAGIC, VERSION, generation), 0)
                return cls(directory, file)
        raise BusyError(directory.path_of(TABLE_NAME))

    @property
    def path(self) -> str:
        return self._directory.path_of(TABLE_NAME)

    @property
    def rows(self) -> Rows:
        if self._rows.count != self.header[Field.NUM_ROWS]:
            with self._open_own_file() as file:
                self._rows = self._map_rows(file)
        return self._rows

    @property
    def capacity(self) -> int:
        return self.header[Field.CAPACITY]

    @property
    def bookkeeping_bytes(self) -> int:
        return table_bytes(self.header[Field.NUM_ROWS])

    @property
    def used_bytes(self) -> int:
        return self.bookkeeping_bytes + self.header[Field.CHARGED]

    @property
    def ttl(self) -> int:
        return self.header[Field.TTL]

    @property
    def is_held(self) -> bool:
        return 0 < self.header[Field.HELD_UNTIL] - time.time() <= 2 * HELD_SECONDS

    @property
    def holder_state(self) -> str | None:
        """`running`, `gone`, or None if the pool has no holder."""
        silent_seconds = time.time() + HELD_SECONDS - self.header[Field.HELD_UNTIL]
        return ("running" if silent_seconds < HOLDER_GONE_SECONDS else "gone") if self.is_held else None

    @property
    def reachable_bytes(self) -> int:
        """The capacity, or less while a limit on memory keeps the pool from growing."""
        stalled_at = self.header[Field.STALLED_AT]
        is_stalled = abs(self.used_bytes - stalled_at) <= stalled_at // 32 and stalled_at < self.capacity * 0.95
        return max(stalled_at, self.used_bytes) if is_stalled else self.capacity

    def find_fresh(self, keys: Keys) -> Integers:
        """Return the slot that each key is published in, or -1 if there is none or its block has expired."""
        rows = self.rows
        slots = rows.find(keys)
        if self.ttl:
            return np.where(rows.used[slots] > time.time() - self.ttl, slots, -1)
        return slots

    def owner_of(self, tenant: bytes) -> int:
        """Return what stands for a tenant in this table. It is keyed, so that it may be shown."""
        if tenant == UNKNOWN_TENANT:
            return NO_OWNER
        return lock_key(self.header[Field.SECRET], tenant) % ((1 << 32) - 1) + 1

    def upgrade(self) -> None:
        """Turn a table of format 1 into one of ours, in place. Processes of older releases then stop using it."""
        self.header[Field.SECRET] = int.from_bytes(os.urandom(7))
        self.version = VERSION
        self._preamble = _PREAMBLE.pack(MAGIC, VERSION, self.generation)
        self._start[: _PREAMBLE.size] = self._preamble

    def is_current(self) -> bool:
        """Return whether this is still the pool's table, and intact.

        Ask before touching the mapping.
        """
        return (
            self._directory.has_pages(TABLE_NAME, self.inode, table_bytes(self._rows.count))
            and self._start[: _PREAMBLE.size] == self._preamble
            and self._has_plausible_header()
        )

    def check_rows(self) -> None:
        """Raise if the rows are damaged, and repair their sum. This reads the whole table."""
        rows = self.rows
        if not rows.are_plausible():
            raise self.damage()
        if rows.size.sum() != self.header[Field.CHARGED]:
            with contextlib.suppress(BusyError), self.locked(timeout=0):
                self.recount()

    @contextlib.contextmanager
    def locked(self, timeout: float = LOCK_TIMEOUT_SECONDS) -> Iterator[File]:
        """Hold the pool-wide lock, which `charge`, `uncharge`, `recount` and `double` need."""
        with self._open_own_file() as file:
            if not file.try_lock(exclusive=True, timeout=timeout):
                raise BusyError(self.path)
            if self.header[Field.DIRTY]:
                self.recount()
                # An unfinished `double` may have left the file too long.
                os.ftruncate(file.fd, table_bytes(self.rows.count))
            self.header[Field.DIRTY] = 1
            yield file
            # The slices of an unfinished doubling are not charged, so they give way to what is.
            is_too_long = file.status.st_size > table_bytes(self.header[Field.NUM_ROWS])
            if is_too_long and file.status.st_size + self.header[Field.CHARGED] > self.capacity:
                os.ftruncate(file.fd, table_bytes(self.rows.count))
            self.header[Field.DIRTY] = 0

    def recount(self) -> None:
        self.header[Field.CHARGED] = int(self.rows.size.clip(0, slot_bytes(MAX_BLOCK_BYTES)).sum())
        self.header[Field.FIRST_FREE] = 0

    def charge(self, size: int) -> int | None:
        """Charge a free row and return it, or None if every row is taken."""
        rows = self.rows
        slot = self.header[Field.FIRST_FREE]
        while slot < rows.count and rows.size.item(slot):
            free = np.flatnonzero(rows.size[slot : slot + 1024] == 0)
            slot += int(free[0]) if len(free) else 1024
        self.header[Field.FIRST_FREE] = min(slot + 1, rows.count)
        if slot >= rows.count:
            return None
        rows.unindex(slot)
        rows.is_record[slot] = 0
        rows.size[slot] = size
        self.header[Field.CHARGED] += size
        return slot

    def uncharge(self, slot: int) -> None:
        rows = self.rows
        if not 0 <= rows.size.item(slot) <= self.header[Field.CHARGED]:
            rows.size[slot] = 0
            self.recount()  # The row or the sum was overwritten.
        self.header[Field.CHARGED] -= rows.size.item(slot)
        self.header[Field.FIRST_FREE] = min(self.header[Field.FIRST_FREE], slot)
        rows.priority[slot] = 0
        rows.label(slot, b"", b"")
        rows.size[slot] = 0

    def double(self, file: File) -> None:
        """Double the rows at once. `doubling.py` has the way for a large table."""
        count = self.rows.count
        file.allocate(table_bytes(2 * count))
        rows = Rows(map_file(file, table_bytes(2 * count)))
        rows.copy_buckets(0, count)
        self.header[Field.NUM_ROWS] = 2 * count
        self._rows = rows

    def _open_own_file(self) -> File:
        file = self._directory.open(TABLE_NAME)
        if file.status.st_ino != self.inode:
            file.close()
            raise self.damage()
        return file

    def _map_rows(self, file: File) -> Rows:
        count = self.header[Field.NUM_ROWS]
        # Read the file's size after the count, since another process may be doubling the table.
        file.status = os.fstat(file.fd)
        is_plausible = MIN_SLOTS <= count <= MAX_SLOTS and count.bit_count() == 1
        if not is_plausible or not file.is_allocated(table_bytes(count)):
            raise self.damage()
        return Rows(map_file(file, table_bytes(count), populate=False))

    def _has_plausible_header(self) -> bool:
        header = self.header
        counts = header[Field.RECORD_CHANGES : Field.HIT_TOKENS + 1]
        return (
            MIN_CAPACITY_BYTES <= header[Field.CAPACITY] <= MAX_CAPACITY_BYTES
            and 0 <= header[Field.CHARGED] <= MAX_CAPACITY_BYTES
            and 0 <= header[Field.FIRST_FREE] <= MAX_SLOTS
            and 0 <= header[Field.CLOCK] < MAX_TICK
            and 0 <= header[Field.TTL] <= MAX_TTL_SECONDS
            and all(0 <= count < 1 << 62 for count in counts)
        )

    def damage(self) -> DamagedTableError:
        return DamagedTableError(
            f"{self.path} is damaged. An engine, or {self._directory.command('check --fix')}, rebuilds it."
        )
