"""The stamp in a block's header: whose the block is, and when it was written. It goes with the block into the tiers."""

import hashlib
import struct
import time
from typing import NamedTuple

import xxhash

NONCE_OFFSET = 72
END = 128
_MARKER = b"MCKVOWNR"
_FIELDS = struct.Struct("<Q8s16sQ8x")  # nonce, marker, tenant, Unix time
UNKNOWN_TENANT = bytes(16)


def tenant_of(salt: str | None) -> bytes:
    """Return the digest that stands for a `cache_salt` on every host. Requests without one are one tenant."""
    return hashlib.blake2b((salt or "").encode(errors="surrogatepass"), digest_size=16, person=b"mckv-tenant").digest()


NO_SALT = tenant_of(None)


class Stamp(NamedTuple):
    """The default is all that is known of a block from before there were stamps."""

    tenant: bytes = UNKNOWN_TENANT
    written: int = 0

    def is_expired(self, ttl: int) -> bool:
        # A writer whose clock is far ahead must not make its blocks last.
        return bool(ttl) and abs(time.time() - self.written) >= ttl

    def pack(self, nonce: int) -> bytes:
        """Return a header's bytes from its nonce on."""
        fields = _FIELDS.pack(nonce, _MARKER, *self)
        return fields + xxhash.xxh3_64_digest(fields)

    def put_into(self, header: bytearray) -> None:
        """Replace the stamp of a block that is already sealed."""
        nonce, *_ = _FIELDS.unpack_from(header, NONCE_OFFSET)
        header[NONCE_OFFSET:END] = self.pack(nonce)


def read_stamp(header: bytes | bytearray | memoryview) -> Stamp:
    """The checksum covers the nonce, since a writer that knows no stamps leaves that of the slot's last block."""
    packed = bytes(header[NONCE_OFFSET:END])
    nonce, _, tenant, written = _FIELDS.unpack_from(packed.ljust(_FIELDS.size))
    stamp = Stamp(tenant, written)
    return stamp if stamp.pack(nonce) == packed else Stamp()
