"""Blocks outside the pool: their keys, their stored form, and how it is verified. docs/tiers.md has the format."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..pool.segments import kernel
from ..pool.segments.mapping import Bytes
from ..pool.segments.segment import MAX_BLOCK_BYTES
from ..pool.slots.lease import MissError, SegmentLease
from ..pool.store import Store
from .base import Buffer, Tier

# Stored blocks outlive releases, so the code that reads them does not depend on the pool's current format.
FORMAT_VERSION = 1
PREFIX = f"mckv{FORMAT_VERSION}"  # Tiers keep each version's blocks apart under this name.
KEY = re.compile(r"[0-9a-f]{32}\.(?:[0-9a-f]{2}){16,32}")
_KEY = struct.Struct("<8sII16s32s")  # magic, version, length of the hash, namespace, hash
_HEADER = struct.Struct(f"<{_KEY.size}sQQ48x")  # key, length of the payload, nonce
_TRAILER = struct.Struct("<QQ")  # checksum, nonce

MAX_BATCH_BLOCKS = 64


class Name(NamedTuple):
    namespace: bytes
    block_hash: bytes

    @property
    def key(self) -> str:
        return f"{self.namespace.hex()}.{self.block_hash.hex()}"


class Payload(NamedTuple):
    """A block's KV on its way into the pool."""

    name: Name
    num_bytes: int
    data: Bytes | None = None  # Already verified. None if it is still in the tier, for `load_payload_into` to read.


class UnreadableError(Exception):
    """A block could not be loaded in place. This is no OSError, which the pool would take for a fault of its own."""


def unpack(name: Name, stored: Buffer) -> Payload | None:
    """Return the payload if these bytes are the named block, whole and intact."""
    whole = np.frombuffer(stored, np.uint8)
    if len(whole) < _HEADER.size + _TRAILER.size:
        return None
    data = whole[_HEADER.size : -_TRAILER.size]
    key, num_bytes, _ = _HEADER.unpack_from(whole.data)
    checksum, _ = _TRAILER.unpack_from(whole.data, len(whole) - _TRAILER.size)
    if key != _key_of(name) or num_bytes != len(data) or checksum != _checksum(name, data):
        return None
    return Payload(name, num_bytes, data)


def load_header(tier: Tier, name: Name) -> Payload:
    """Return a payload whose size is known and whose data is still in the tier. Raise UnreadableError for any fault."""
    header = memoryview(bytearray(_HEADER.size))
    _load_exactly(tier, name, 0, [header], _HEADER.size)
    key, num_bytes, _ = _HEADER.unpack(header)
    if key != _key_of(name) or num_bytes > MAX_BLOCK_BYTES:
        raise UnreadableError
    return Payload(name, num_bytes)


def load_payload_into(tier: Tier, name: Name, slot: Bytes) -> int:
    """Read a payload into its slot, verify it there, and return its checksum. Raise UnreadableError for any fault."""
    trailer = memoryview(bytearray(_TRAILER.size + 1))  # Only a block that is too long fills the spare byte.
    _load_exactly(tier, name, _HEADER.size, [slot.data, trailer], len(slot) + _TRAILER.size)
    stored_checksum, _ = _TRAILER.unpack_from(trailer)
    checksum = _checksum(name, slot)
    if checksum != stored_checksum:
        raise UnreadableError
    return checksum


@contextlib.contextmanager
def lend(store: Store, name: Name, *, verify: bool = True) -> Iterator[memoryview | None]:
    """Yield a block of the pool in its stored form, or None if it is missing or damaged."""
    with contextlib.ExitStack() as held:
        stored = None
        with store.attempt() as slots, contextlib.suppress(MissError):
            if slots:
                lease = held.enter_context(SegmentLease(slots, name.namespace, name.block_hash))
                stored = lease.content(verify=verify)
                store.report(lease.reason)
        yield stored


def max_locked_bytes(store: Store) -> int:
    """Return how much of the pool one call to a tier may keep locked. It is little, since the call may never return."""
    with store.attempt() as slots:
        if slots:
            return slots.table.capacity // 8
    return 0


def _load_exactly(tier: Tier, name: Name, offset: int, destinations: list[memoryview], num_bytes: int) -> None:
    try:
        num_read = tier.load_into(name.key, offset, destinations)
    except Exception:  # Client libraries raise errors of every kind.
        raise UnreadableError from None
    if num_read != num_bytes:
        raise UnreadableError


def _checksum(name: Name, data: Bytes) -> int:
    seed = kernel.xxh3(_key_of(name))
    return kernel.xxh3(data.data, seed)


def _key_of(name: Name) -> bytes:
    return _KEY.pack(b"MCKVBLCK", FORMAT_VERSION, len(name.block_hash), name.namespace, name.block_hash)
