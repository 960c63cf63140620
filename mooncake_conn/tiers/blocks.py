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
from ..pool.eviction import Stamps
from ..pool.mapping import Bytes, kept_mapping
from ..pool.store import Store
from ..pool.transfer import Outcome, Run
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
    fill: Callable[[Bytes], int]  # Writes verified bytes to a slot and returns their checksum, or raises BadFileError.


class BadFileError(Exception):
    """Not an OSError, which the pool would take for a fault of its own."""


def _verified(name: Name, header: Buffer, payload: Bytes, trailer: Buffer) -> int | None:
    """Return the checksum if these are the parts of the named block."""
    key = _KEY.pack(b"MCKVBLCK", FORMAT_VERSION, len(name.block_hash), *name)
    if _HEADER.unpack(header)[:2] != (key, len(payload)):
        return None
    checksum = xxhash.xxh3_64_intdigest(payload.data, xxhash.xxh3_64_intdigest(key))
    return checksum if checksum == _TRAILER.unpack_from(trailer)[0] else None


def unpack(name: Name, stored: Buffer) -> Payload | None:
    """Return the payload if these bytes are the named block, whole and intact."""
    data = np.frombuffer(stored, np.uint8)
    if len(data) < _HEADER.size + _TRAILER.size:
        return None
    payload = data[_HEADER.size : -_TRAILER.size]
    if (checksum := _verified(name, data.data[: _HEADER.size], payload, data.data[-_TRAILER.size :])) is None:
        return None

    def fill(to: Bytes) -> int:
        np.copyto(to, payload)
        return checksum

    return Payload(len(payload), fill)


def open_file(name: Name, path: str, files: contextlib.ExitStack) -> Payload:
    """A payload that is read straight into its slot, and verified there. Raise BadFileError for any fault."""
    try:
        files.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        # Reading this much of each file first keeps a disk much busier than one call for each file does.
        header = os.pread(descriptor, _HEADER.size, 0)
        num_bytes = _HEADER.unpack(header)[1]
        if num_bytes > segment.MAX_BLOCK_BYTES:
            raise BadFileError
        # Asking for one more byte shows a file that is too long.
        if len(trailer := os.pread(descriptor, _TRAILER.size + 1, _HEADER.size + num_bytes)) != _TRAILER.size:
            raise BadFileError
    except (OSError, struct.error):
        raise BadFileError from None

    def fill(to: Bytes) -> int:
        with contextlib.suppress(OSError):
            is_whole = os.preadv(descriptor, [to.data], _HEADER.size) == num_bytes
            if is_whole and (checksum := _verified(name, header, to, trailer)) is not None:
                return checksum
        raise BadFileError

    return Payload(num_bytes, fill)


@contextlib.contextmanager
def lend(store: Store, name: Name, *, verify: bool = True) -> Iterator[memoryview | None]:
    """Yield a block of the pool in its stored form, which is the start of its segment. None if it is not intact."""
    with contextlib.ExitStack() as held:
        stored = None
        with store.attempt() as slots, contextlib.suppress(transfer.Miss):
            if slots:
                file = held.enter_context(transfer.hold(slots, *name))
                memory = kept_mapping(file)
                payload = segment.payload_of(memory, segment.key_of(*name), verify=verify)
                if payload is None:
                    store.report(transfer.discard(slots, *name, file))
                else:
                    stored = memory[: _HEADER.size + len(payload) + _TRAILER.size].data.toreadonly()
        yield stored


def land(
    store: Store, namespace: bytes, hashes: Sequence[bytes], payloads: Sequence[Payload], stamps: Stamps
) -> tuple[Outcome, int]:
    """Write payloads to the pool. Also return how many were copied, which those that it had were not."""
    run = Run(namespace, hashes, [each.num_bytes for each in payloads], checksums := [0] * len(payloads))

    def fill(index: int, to: Bytes) -> None:
        checksums[index] = payloads[index].fill(to)

    return store.write(run, fill, stamps), sum(map(bool, checksums))


def most_held_bytes(store: Store) -> int:
    """How much of the pool one call to a tier may keep locked, since the call may never return."""
    with store.attempt() as slots:
        if slots:
            return slots.table.capacity // 8
    return 0
