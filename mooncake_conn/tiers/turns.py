"""Locks that the movers of one pool share: bytes of its table, which are apart from its flock and need no new file."""

import fcntl
import struct

from ..pool.directory import File

LISTENER_BYTE = 0


def byte_of(key: int) -> int:
    """The byte of whoever is fetching the hit that ends with this block."""
    return 1 + (key >> 2)


def try_take(table: File, byte: int) -> bool:
    """It is held until the file is closed."""
    try:
        fcntl.fcntl(table.fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, byte, 1, 0))
    except BlockingIOError:
        return False
    return True
