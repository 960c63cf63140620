"""Segments as numpy arrays. Python's own mmap would hold a descriptor for each mapping."""

import contextlib
import ctypes
import mmap
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .directory import File

Bytes = NDArray[np.uint8]

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class _Mapping:
    """Owns mapped memory, and unmaps it when the last array made from it is gone."""

    _unmap = _libc.munmap  # Held here, since the module's names may be gone at exit.

    def __init__(self, address: int, num_bytes: int, *, writable: bool) -> None:
        self._extent = (address, num_bytes)
        self.__array_interface__ = {
            "data": (address, not writable),
            "shape": (num_bytes,),
            "typestr": "|u1",
        }

    def __del__(self) -> None:
        self._unmap(*self._extent)


def map_file(file: File, num_bytes: int, *, writable: bool = True, populate: bool = True) -> Bytes:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    address = _libc.mmap(None, num_bytes, protection, flags, file.fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, num_bytes, writable=writable))


@contextlib.contextmanager
def lend(file: File) -> Iterator[Bytes]:
    """Map a file read-only. Afterwards the array holds zeros, never the slot's next block."""
    array = map_file(file, file.status.st_size, writable=False)
    try:
        yield array
    finally:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _libc.mmap(array.ctypes.data, array.nbytes, mmap.PROT_READ, flags, -1, 0)


def _mapping_limit() -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    return 65_530


MAX_KEPT_MAPPINGS = _mapping_limit() // 3

# The kernel limits the mappings of a process, so all pools share this cache.
# It is keyed by device and inode, since a rebuilt pool reuses its names.
_kept: OrderedDict[tuple[int, int], Bytes] = OrderedDict()


def kept_mapping(file: File) -> Bytes:
    """Map a locked slot, and keep the mapping: faulting its pages in costs as much as copying them."""
    status = file.status
    key = (status.st_dev, status.st_ino)
    array = _kept.get(key)
    if array is None or len(array) != status.st_size:
        array = map_file(file, status.st_size)
        _kept[key] = array
        if len(_kept) > MAX_KEPT_MAPPINGS:
            with contextlib.suppress(KeyError):
                _kept.popitem(last=False)
    return array


def drop_kept_mappings() -> None:
    """Drop every kept mapping, so that the kernel can free the memory of deleted files."""
    _kept.clear()


# An inherited mapping would keep the lock that the parent took on its file, even after the parent's death.
os.register_at_fork(after_in_child=drop_kept_mappings)
