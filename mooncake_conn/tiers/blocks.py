"""Blocks outside the pool: their keys, their stored form, and how it is verified. docs/tiers.md has the format."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..pool.index.table import hash_keys, namespace_key
from ..pool.segments import kernel
from ..pool.segments.mapping import Bytes
from ..pool.segments.segment import MAX_BLOCK_BYTES
from ..pool.segments.stamp import Stamp, read_stamp
from ..pool.slots.allocator import Slots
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
RESTAMP_SECONDS = 60  # A new stamp costs a copy of the block, so one that is about right stays.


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
    stamp: Stamp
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
    return Payload(name, num_bytes, read_stamp(whole.data), data)


def load_header(tier: Tier, name: Name) -> Payload:
    """Return a payload whose size is known and whose data is still in the tier. Raise UnreadableError for any fault."""
    header = memoryview(bytearray(_HEADER.size))
    _load_exactly(tier, name, 0, [header], _HEADER.size)
    key, num_bytes, _ = _HEADER.unpack(header)
    if key != _key_of(name) or num_bytes > MAX_BLOCK_BYTES:
        raise UnreadableError
    return Payload(name, num_bytes, read_stamp(header))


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
    """Yield a block of the pool in its stored form, or None if it is missing, damaged or expired."""
    with contextlib.ExitStack() as held:
        stored = None
        with store.attempt() as slots, contextlib.suppress(MissError):
            if slots:
                lease = held.enter_context(SegmentLease(slots, name.namespace, name.block_hash))
                stored = lease.content(verify=verify)
                store.report(lease.reason)
                stored = stored and _with_last_use(slots, name, stored)
        yield stored


def _with_last_use(slots: Slots, name: Name, stored: memoryview) -> memoryview | None:
    """Date a block from its last use. Otherwise one that has long been in the pool would reach a tier expired."""
    table = slots.table
    slot = table.find_fresh(hash_keys([name.block_hash]) ^ namespace_key(name.namespace)).item()
    if slot < 0:
        return None if table.ttl else stored
    stamp = read_stamp(stored)
    used = table.rows.used.item(slot)
    if used - stamp.written <= min(table.ttl / 8 or RESTAMP_SECONDS, RESTAMP_SECONDS):
        return stored
    copy = bytearray(stored)
    stamp._replace(written=used).put_into(copy)
    return memoryview(copy)


def ttl_of(store: Store) -> int:
    with store.attempt() as slots:
        if slots:
            return slots.table.ttl
    return 0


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
