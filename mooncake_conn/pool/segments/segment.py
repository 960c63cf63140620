"""The bytes of one segment: a header, the payload and a trailer. docs/format.md describes them."""

import mmap
import os
import struct
import time

from . import kernel
from .file import File
from .mapping import Bytes
from .stamp import NO_SALT, Stamp

FORMAT_VERSION = 1
MAGIC = b"MCKVBLCK"
HEADER_BYTES = 128
MAX_BLOCK_BYTES = 1 << 32
MIN_HASH_BYTES = 16
MAX_HASH_BYTES = 32

_KEY = struct.Struct("<8sII16s32s")  # magic, version, length of the hash, namespace, hash
_EXTENT = struct.Struct("<QQ")  # length of the payload, nonce
_TRAILER = struct.Struct("<QQ")  # checksum, nonce
_NONCE_MASK = (1 << 64) - 1


def content_bytes(payload_bytes: int) -> int:
    """The length of a segment without the padding after its trailer."""
    return HEADER_BYTES + payload_bytes + _TRAILER.size


def slot_bytes(payload_bytes: int) -> int:
    """Return the size of the slot for a payload, which is a whole number of pages."""
    num_bytes = HEADER_BYTES + payload_bytes + _TRAILER.size
    num_pages = (num_bytes + mmap.PAGESIZE - 1) // mmap.PAGESIZE
    return num_pages * mmap.PAGESIZE


def is_safe_to_map(file: File) -> bool:
    size = file.status.st_size
    return 0 < size <= slot_bytes(MAX_BLOCK_BYTES) and file.is_allocated(size)


def key_of(namespace: bytes, block_hash: bytes) -> bytes:
    """Return the bytes that a block's segment starts with."""
    return _KEY.pack(MAGIC, FORMAT_VERSION, len(block_hash), namespace, block_hash)


def checksum(key: bytes, payload: Bytes) -> int:
    """Return a checksum that is seeded by the key, so that a payload is valid only under its own header."""
    return kernel.xxh3(payload.data, kernel.xxh3(key))


def new_stamp(tenant: bytes) -> bytes:
    """Return the end of a header. Its nonce is never zero nor a slot's last one, so no fresh or old trailer has it."""
    now = time.time_ns()
    nonce = ((now ^ (os.getpid() << 42)) & _NONCE_MASK) | 1
    return Stamp(tenant, now // 10**9).pack(nonce)


def begin(segment: Bytes, key: bytes, payload_bytes: int, tenant: bytes = NO_SALT) -> Bytes:
    """Write the header, and return the payload to fill. The segment is invalid until `seal`."""
    segment.data[_KEY.size : HEADER_BYTES] = struct.pack("<Q", payload_bytes) + new_stamp(tenant)
    segment[content_bytes(payload_bytes) :] = 0  # The slot's last block may have been longer, and another tenant's.
    # The key comes after the nonce. Otherwise a kill here would leave the old block valid under the new key.
    segment.data[: _KEY.size] = key
    return segment[HEADER_BYTES : HEADER_BYTES + payload_bytes]


def seal(segment: Bytes, key: bytes, known_checksum: int | None = None) -> None:
    """Write the trailer, which makes the segment valid."""
    payload_bytes, nonce = _EXTENT.unpack_from(segment.data, _KEY.size)
    end = HEADER_BYTES + payload_bytes
    payload_checksum = known_checksum or checksum(key, segment[HEADER_BYTES:end])
    _TRAILER.pack_into(segment.data, end, payload_checksum, nonce)


def payload_of(segment: Bytes, key: bytes, *, verify: bool) -> Bytes | None:
    """Return the payload if the segment holds this key's block, completely written."""
    data = segment.data
    if len(data) < HEADER_BYTES or data[: _KEY.size] != key:
        return None
    payload_bytes, nonce = _EXTENT.unpack_from(data, _KEY.size)
    if slot_bytes(payload_bytes) != len(data):
        return None
    end = HEADER_BYTES + payload_bytes
    stored_checksum, trailer_nonce = _TRAILER.unpack_from(data, end)
    payload = segment[HEADER_BYTES:end]
    if nonce != trailer_nonce or (verify and checksum(key, payload) != stored_checksum):
        return None
    return payload
