"""Leases: some blocks, locked so that a caller can read or write them in place.

A lease is a context manager. Its payloads are valid until it is closed, and it belongs to one thread.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from ...errors import MissReason
from ..eviction.policy import Priorities
from ..index.table import Keys, hash_keys, namespace_key
from ..segments import copies, segment, syscalls
from ..segments.buffers import Blocks, select
from ..segments.directory import UntrustedFileError, block_name
from ..segments.file import File
from ..segments.mapping import Bytes, map_slot
from ..segments.threads import for_each
from .allocator import MAX_OPEN_SLOTS, LockedSlot, Slots
from .room import Room

MAX_LEASE_BYTES = 128 << 20  # What one lease keeps locked.


@dataclass(frozen=True)
class BlockBatch:
    """Some blocks of one namespace, with the size of each payload."""

    namespace: bytes
    hashes: Sequence[bytes]
    sizes: Sequence[int]

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, span: slice) -> "BlockBatch":
        return BlockBatch(self.namespace, self.hashes[span], self.sizes[span])

    def keys(self) -> Keys:
        return hash_keys(self.hashes) ^ namespace_key(self.namespace)

    def lease_spans(self) -> Iterator[slice]:
        """Cut the batch into spans that each fit one lease."""
        largest = max(max(self.sizes, default=1), 1)
        step = max(1, min(MAX_OPEN_SLOTS, MAX_LEASE_BYTES // largest))
        for start in range(0, len(self), step):
            yield slice(start, start + step)


@dataclass
class Outcome:
    """What came of reading or writing some blocks."""

    num_blocks: int = 0  # The leading blocks that were read, or that are present after a write.
    num_bytes: int = 0  # Really copied.
    reason: MissReason | None = None  # Why the next block failed.
    seconds: float = 0
    num_stored: int = 0  # The blocks that a write published. The other present ones were another writer's.

    def add(self, later: "Outcome") -> None:
        """Count the outcome for the blocks that come next. The first failure is the one that is kept."""
        self.num_blocks += later.num_blocks
        self.num_bytes += later.num_bytes
        self.num_stored += later.num_stored
        self.reason = self.reason or later.reason


class WrongSizeError(ValueError):
    """An intact block has another size than its reader expects."""

    def __init__(self, index: int, stored_bytes: int, expected_bytes: int) -> None:
        super().__init__(index, stored_bytes, expected_bytes)

    def after(self, num_blocks: int) -> "WrongSizeError":
        """Return this error for a longer batch, which has so many more blocks in front."""
        index, stored_bytes, expected_bytes = self.args
        return WrongSizeError(num_blocks + index, stored_bytes, expected_bytes)

    def __str__(self) -> str:
        return (
            "Block {} has {} bytes, but its destination has {}. Give a destination of the same size, or put the size "
            "among the namespace's facts."
        ).format(*self.args)


class MissError(Exception):
    def __init__(self, reason: MissReason) -> None:
        super().__init__(reason)
        self.reason = reason


def hold(slots: Slots, namespace: bytes, block_hash: bytes) -> File:
    """Open a block with a shared lock, which keeps it from eviction. Its content is not checked yet."""
    name = block_name(namespace, block_hash)
    try:
        file = slots.directory.open(name)
    except (FileNotFoundError, UntrustedFileError) as error:
        was_listed = slots.unindex_if_unnamed(name, hash_keys([block_hash]) ^ namespace_key(namespace))
        if isinstance(error, UntrustedFileError):
            raise MissError(MissReason.UNTRUSTED) from None
        raise MissError(MissReason.DAMAGED if was_listed else MissReason.MISSING) from None
    try:
        if not file.try_lock(exclusive=False):
            raise MissError(MissReason.BUSY)
        if not segment.is_safe_to_map(file):
            raise MissError(discard(slots, namespace, block_hash, file))
    except BaseException:
        file.close()
        raise
    return file


def discard(slots: Slots, namespace: bytes, block_hash: bytes, file: File) -> MissReason:
    """Unpublish a held file that is not the block it should be, and return why it misses."""
    name = block_name(namespace, block_hash)
    if not slots.directory.is_named(name, file):
        return MissReason.MISSING  # It was recycled between our opening and our locking it.
    slots.unindex(hash_keys([block_hash]) ^ namespace_key(namespace))
    slots.directory.unlink(name)
    return MissReason.DAMAGED


class _Lease:
    def __init__(self, slots: Slots, batch: BlockBatch) -> None:
        self.batch = batch
        self.outcome = Outcome()
        self._slots = slots
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with self._held as held:
            self._lock()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _lock(self) -> None:
        raise NotImplementedError


def explain_miss(slots: Slots, batch: BlockBatch, *, is_corrupt: bool) -> MissReason:
    """Return why the first block of a batch could not be read, and unpublish it if it is damaged."""
    try:
        with hold(slots, batch.namespace, batch.hashes[0]) as file:
            if is_corrupt or _payload(file, batch, 0, verify=False) is None:
                return discard(slots, batch.namespace, batch.hashes[0], file)
    except MissError as miss:
        return miss.reason
    return MissReason.BUSY  # A writer has finished it since.


def _payload(file: File, batch: BlockBatch, index: int, *, verify: bool) -> Bytes | None:
    """Return a held block's payload, or None if it is damaged."""
    key = segment.key_of(batch.namespace, batch.hashes[index])
    memory = map_slot(file)
    payload = segment.payload_of(memory, key, verify=verify)
    if payload is None or len(payload) == batch.sizes[index]:
        return payload
    if segment.payload_of(memory, key, verify=True) is None:
        return None  # Blame the caller only if the block is intact.
    raise WrongSizeError(index, len(payload), batch.sizes[index])


class ReadLease(_Lease):
    """The leading blocks of a batch that are present, safe from eviction, for a reader that uses them in place."""

    def __init__(self, slots: Slots, batch: BlockBatch, *, verify: bool) -> None:
        super().__init__(slots, batch)
        self._verify = verify
        self._files: list[File] = []

    def payloads(self) -> list[Bytes]:
        """Check the blocks, and return the leading intact ones. Call this once, and do not write to them."""
        batch = self.batch
        checked: dict[int, Bytes | None] = {}

        def check_one(index: int) -> None:
            checked[index] = _payload(self._files[index], batch, index, verify=self._verify)

        for_each(check_one, len(self._files), sum(batch.sizes[: len(self._files)]))
        payloads = []
        for index, file in enumerate(self._files):
            payload = checked[index]
            if payload is None:
                self.outcome.reason = discard(self._slots, batch.namespace, batch.hashes[index], file)
                break
            payloads.append(payload)
        self.outcome.num_blocks = len(payloads)
        self.outcome.num_bytes = sum(map(len, payloads))
        return payloads

    def _lock(self) -> None:
        batch = self.batch
        names = [block_name(batch.namespace, block_hash) for block_hash in batch.hashes]
        size = segment.slot_bytes(max(batch.sizes, default=0))
        files = syscalls.lock_slots(self._slots.directory, names, size, self._held, shared=True)
        try:
            for block_hash, file in zip(batch.hashes, files, strict=True):
                self._files.append(file or self._held.enter_context(hold(self._slots, batch.namespace, block_hash)))
        except MissError as miss:
            self.outcome.reason = miss.reason


class SegmentLease:
    """One block of unknown size, safe from eviction. Entering it raises MissError if the block cannot be held."""

    def __init__(self, slots: Slots, namespace: bytes, block_hash: bytes) -> None:
        self.reason: MissReason | None = None  # Why `content` returned None.
        self._slots = slots
        self._namespace = namespace
        self._block_hash = block_hash

    def __enter__(self) -> Self:
        self._file = hold(self._slots, self._namespace, self._block_hash)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def content(self, *, verify: bool) -> memoryview | None:
        """Return the header, payload and trailer in place. Unpublish a damaged block, and return None for it."""
        memory = map_slot(self._file)
        payload = segment.payload_of(memory, segment.key_of(self._namespace, self._block_hash), verify=verify)
        if payload is None:
            self.reason = discard(self._slots, self._namespace, self._block_hash, self._file)
            return None
        return memory[: segment.content_bytes(len(payload))].data.toreadonly()


def missing_blocks(slots: Slots, batch: BlockBatch, keys: Keys) -> list[int]:
    """Return the indices of the blocks that a write must store. None of them is listed in the table afterwards."""
    table = slots.table
    rows = table.rows
    last_expired = time.time() - table.ttl if table.ttl else -1
    missing = []
    for index, slot in enumerate(rows.find(keys).tolist()):
        if slot >= 0:
            name = block_name(batch.namespace, batch.hashes[index])
            if rows.used.item(slot) <= last_expired:
                rows.unindex(slot)  # An expired copy gives its name up to the new one.
            elif slots.directory.exists(name):
                continue
            else:  # The table cannot know of a name that was deleted by hand.
                slots.unindex_if_unnamed(name, keys[index : index + 1])
        missing.append(index)
    return missing


class WriteLease(_Lease):
    """Slots for those blocks of a batch that the pool lacks, up to the first that finds no room.

    Fill them with `copy_from` or through `payloads`, then `commit`. Without that nothing is published.
    """

    def __init__(self, room: Room, batch: BlockBatch, priorities: Priorities) -> None:
        super().__init__(room.slots, batch)
        self._room = room
        self._priorities = priorities
        self._keys = batch.keys()
        prefix = block_name(batch.namespace, b"")
        self._names = [prefix + block_hash.hex() for block_hash in batch.hashes]
        self._locked_slots: dict[int, LockedSlot] = {}  # By the block's index in the batch.
        self._num_with_room = len(batch)
        self._unsealed: dict[int, Bytes] = {}  # The segments whose payloads the caller fills.

    def copy_from(self, blocks: Blocks) -> None:
        """Fill the slots from the batch's blocks."""
        batch = self.batch
        targets = [
            copies.Target(locked.file, batch.hashes[index], batch.sizes[index], locked.is_new)
            for index, locked in self._locked_slots.items()
        ]
        copies.write_blocks(batch.namespace, targets, select(blocks, list(self._locked_slots)), self._priorities.tenant)

    def payloads(self) -> dict[int, Bytes]:
        """Return the memory to fill, by each block's index in the batch."""
        self._unsealed = {index: map_slot(locked.file) for index, locked in self._locked_slots.items()}
        return {
            index: segment.begin(memory, self._key(index), self.batch.sizes[index], self._priorities.tenant)
            for index, memory in self._unsealed.items()
        }

    def commit(self, checksums: Sequence[int] | None = None) -> None:
        """Publish the blocks. A writer that filled `payloads` and has verified them may give their checksums."""
        for index, memory in self._unsealed.items():
            segment.seal(memory, self._key(index), checksums[index] if checksums else None)
        tick, priorities, *_ = self._priorities
        outcome = self.outcome
        indices = list(self._locked_slots)
        locked_slots = list(self._locked_slots.values())
        names = [self._names[index] for index in indices]
        count = self._slots.publish_leading(
            locked_slots, names, self._keys[indices], [priorities[i] for i in indices], tick
        )
        syscalls.close_files(locked.file for locked in locked_slots[:count])
        outcome.num_stored += count
        outcome.num_bytes += sum(self.batch.sizes[index] for index in indices[:count])
        for index, locked in zip(indices[count:], locked_slots[count:], strict=True):
            outcome.num_blocks = index
            key = self._keys[index : index + 1]
            outcome.num_stored += self._slots.publish(locked, self._names[index], key, priorities[index], tick)
            locked.file.close()
            outcome.num_bytes += self.batch.sizes[index]
        outcome.num_blocks = self._num_with_room
        if self._num_with_room < len(self.batch):
            outcome.reason = MissReason.FULL

    def _lock(self) -> None:
        slots = self._slots
        slots.directory.prepare_links()
        missing = missing_blocks(slots, self.batch, self._keys)
        slot_sizes = {size: segment.slot_bytes(size) for size in set(self.batch.sizes)}
        sizes = [slot_sizes[self.batch.sizes[index]] for index in missing]
        locked_slots = self._room.acquire(sizes, self._held)
        self._locked_slots = dict(zip(missing, locked_slots, strict=False))
        rows = slots.table.rows
        retain_seconds = self._priorities.retain_seconds
        for index, locked in self._locked_slots.items():
            rows.label(locked.slot, self.batch.namespace, self.batch.hashes[index], self._room.owner, retain_seconds)
        if len(locked_slots) < len(missing):
            self._num_with_room = missing[len(locked_slots)]

    def _key(self, index: int) -> bytes:
        return segment.key_of(self.batch.namespace, self.batch.hashes[index])
