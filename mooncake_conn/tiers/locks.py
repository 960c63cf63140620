"""Locks between the movers of one pool.

Each is one byte of the pool's table. Byte locks are independent of the table's own flock, and need no new file.
"""

import fcntl
import struct

from ..pool.index.table import Field, Table, lock_key
from ..pool.segments.file import File

LISTENER_BYTE = 0


def fetch_byte(table: Table, block_hash: bytes) -> int:
    """Return the byte that a mover locks while it copies the hit that ends with this block."""
    return 1 + (lock_key(table.header[Field.SECRET], block_hash) >> 2)


def try_lock(table: File, byte: int) -> bool:
    """Return whether the lock was taken. It is held until the file is closed."""
    try:
        fcntl.fcntl(table.fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, byte, 1, 0))
    except BlockingIOError:
        return False
    return True
