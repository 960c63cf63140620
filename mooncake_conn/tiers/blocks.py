"""Blocks outside the pool: their keys, their bytes, and the way in and out. docs/tiers.md describes the format."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ..pool import segment, transfer
from ..pool.directory import block_name
from ..pool.eviction import Priorities
from ..pool.lease import BlockBatch, MissError, Outcome, discard, hold
from ..pool.mapping import Bytes, kept_mapping
from ..pool.store import Store
from ..pool.threads import for_each
from .base import Buffer

# Stored blocks outlive releases, so reading them does not depend on the pool's format of the day.
FORMAT_VERSION = 1
PREFIX = f"mckv{FORMAT_VERSION}"  # Tiers keep each version's blocks apart under this name.
_KEY = struct.Struct("<8sII16s32s")  # magic, version, length of the hash, namespace, hash
_HEADER = struct.Struct(f"<{_KEY.size}sQQ48x")  # key, length of the payload, nonce
_TRAILER = struct.Struct("<QQ")  # checksum, nonce

BATCH_BLOCKS, BATCH_BYTES = 64, 8 << 20


class Name(NamedTuple):
    namespace: bytes
    block_hash: bytes

    @property
    def key(self) -> str:
        return block_name(self.namespace, self.block_hash)


def batch_size(block_bytes: int, batch_bytes: int = BATCH_BYTES) -> int:
    """How many blocks to move in one call. While their size is unknown, one."""
    return max(1, min(BATCH_BLOCKS, round(batch_bytes / block_bytes))) if block_bytes else 1


class Payload(NamedTuple):
    """A block on its way into the pool."""

    num_bytes: int
    checksum: int
    fill: Callable[[Bytes], None]  # Writes the verified bytes to a slot, or raises BadFileError.


class BadFileError(Exception):
    """Not an OSError, which the pool would take for a fault of its own."""


def _checksum(name: Name, payload: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(payload.data, xxhash.xxh3_64_intdigest(_key_of(name)))


def _key_of(name: Name) -> bytes:
    return _KEY.pack(b"MCKVBLCK", FORMAT_VERSION, len(name.block_hash), *name)


def unpack(name: Name, stored: Buffer) -> Payload | None:
    """Return the payload if these bytes are the named block, whole and intact."""
    data = np.frombuffer(stored, np.uint8)
    payload = data[_HEADER.size : -_TRAILER.size]
    if len(data) < _HEADER.size + _TRAILER.size or _HEADER.unpack_from(data.data)[:2] != (_key_of(name), len(payload)):
        return None
    checksum, _ = _TRAILER.unpack_from(data.data, len(data) - _TRAILER.size)
    if checksum != _checksum(name, payload):
        return None
    return Payload(len(payload), checksum, lambda to: np.copyto(to, payload))


def open_file(name: Name, path: str, files: contextlib.ExitStack) -> Payload:
    """A payload that is read straight into its slot, and verified there. Raise BadFileError for any fault."""
    try:
        files.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        # Reading this much of each file first keeps a disk much busier than one call for each file does.
        key, num_bytes, _ = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))
        if key != _key_of(name) or num_bytes > segment.MAX_BLOCK_BYTES:
            raise BadFileError
        # Asking for one more byte shows a file that is too long.
        checksum, _ = _TRAILER.unpack(os.pread(descriptor, _TRAILER.size + 1, _HEADER.size + num_bytes))
    except (OSError, struct.error):
        raise BadFileError from None

    def fill(to: Bytes) -> None:
        with contextlib.suppress(OSError):
            if os.preadv(descriptor, [to.data], _HEADER.size) == num_bytes and _checksum(name, to) == checksum:
                return
        raise BadFileError

    return Payload(num_bytes, checksum, fill)


@contextlib.contextmanager
def lend(store: Store, name: Name, *, verify: bool = True) -> Iterator[memoryview | None]:
    """Yield a block of the pool in its stored form, which is the start of its segment. None if it is not intact."""
    with contextlib.ExitStack() as held:
        stored = None
        with store.attempt() as slots, contextlib.suppress(MissError):
            if slots:
                file = held.enter_context(hold(slots, *name))
                memory = kept_mapping(file)
                payload = segment.payload_of(memory, segment.key_of(*name), verify=verify)
                if payload is None:
                    store.report(discard(slots, *name, file))
                else:
                    stored = memory[: _HEADER.size + len(payload) + _TRAILER.size].data.toreadonly()
        yield stored


def land(
    store: Store, namespace: bytes, hashes: Sequence[bytes], payloads: Sequence[Payload], stamps: Priorities
) -> tuple[Outcome, int]:
    """Write payloads to the pool. Also return how many were copied, which those that it had were not."""
    batch = BlockBatch(namespace, hashes, [each.num_bytes for each in payloads])
    outcome = Outcome()
    num_copied = 0
    with transfer.writing(store, batch, stamps, outcome) as leases:
        for span, lease in leases:
            slots = lease.payloads()
            _fill(payloads[span], slots)
            num_copied += len(slots)
            lease.commit([each.checksum for each in payloads[span]])
    return outcome, num_copied


def _fill(payloads: Sequence[Payload], slots: dict[int, Bytes]) -> None:
    indices = list(slots)
    num_bytes = sum(map(len, slots.values()))
    for_each(lambda offset: payloads[indices[offset]].fill(slots[indices[offset]]), len(indices), num_bytes)


def most_held_bytes(store: Store) -> int:
    """How much of the pool one call to a tier may keep locked, since the call may never return."""
    with store.attempt() as slots:
        if slots:
            return slots.table.capacity // 8
    return 0
