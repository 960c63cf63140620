"""Segments as numpy arrays. Python's own mmap would hold a descriptor for each mapping."""

import contextlib
import ctypes
import mmap
import os
import random
import resource
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from . import kernel
from .file import File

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
_mincore = _libc.mincore
_mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


class _Memory:
    """Mapped memory for numpy, whose arrays keep its owner alive."""

    def __init__(self, address: int, num_bytes: int, owner: object, *, writable: bool = True) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "data": (address, not writable),
            "shape": (num_bytes,),
            "typestr": "|u1",
        }


class _Mapping:
    """Owns mapped memory, and unmaps it at its own end."""

    _unmap = _libc.munmap  # Held here, since the module's names may be gone at exit.

    def __init__(self, address: int, num_bytes: int) -> None:
        self._extent = (address, num_bytes)

    def __del__(self) -> None:
        self._unmap(*self._extent)


def map_file(file: File, num_bytes: int, *, writable: bool = True, populate: bool = True) -> Bytes:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    address = _libc.mmap(None, num_bytes, protection, flags, file.fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Memory(address, num_bytes, _Mapping(address, num_bytes), writable=writable))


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
MAX_CHECKED_MAPPINGS = 4096  # By one call of `drop_released_mappings`.

# Linux limits the mappings of a process, so all pools share this cache. The native kernel has its own instead.
# It is keyed by device and inode, since a rebuilt pool reuses its names.
_kept: dict[tuple[int, int], Bytes] = {}


def max_kept_mappings() -> int:
    """Under `ulimit -v` none are kept, since they would take the caller's address space."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return MAX_KEPT_MAPPINGS if limit == resource.RLIM_INFINITY else 0


def kept_mapping(file: File) -> Bytes | None:
    """Map a locked slot, and keep the mapping: faulting its pages in costs as much as copying them.

    Past the cap, return None and drop no other mapping. Slots are used in turn, so every use would
    map one, and that is slower than the descriptor.
    """
    status = file.status
    key = (status.st_dev, status.st_ino)
    if kernel.is_native:
        kept = kernel.native.keep_mapping(file.fd, *key, status.st_size, max_kept_mappings())
        if kept is None:
            return None
        address, owner = kept
        return np.asarray(_Memory(address, status.st_size, owner))
    array = _kept.get(key)
    if array is None or len(array) != status.st_size:
        _kept.pop(key, None)
        if len(_kept) >= max_kept_mappings():
            return None
        array = map_file(file, status.st_size)
        _kept[key] = array
    return array


def map_slot(file: File) -> Bytes:
    """Return a locked slot's memory for use in place. Past the cap the mapping lasts as long as the array."""
    kept = kept_mapping(file)
    return map_file(file, file.status.st_size) if kept is None else kept


def drop_kept_mapping(file: File) -> None:
    key = (file.status.st_dev, file.status.st_ino)
    _kept.pop(key, None)
    if kernel.is_native:
        kernel.native.drop_mapping(*key)


def drop_kept_mappings() -> None:
    """Drop every kept mapping, so that Linux can free the memory of deleted files."""
    _kept.clear()
    if kernel.is_native:
        kernel.native.drop_all_mappings()


def drop_released_mappings() -> None:
    """Check some kept mappings, and drop those of slots that another process has released.

    A released slot is truncated, so its first page is no longer in memory.
    """
    if kernel.is_native:
        kernel.native.drop_truncated_mappings(MAX_CHECKED_MAPPINGS)
        return
    kept = list(_kept.copy().items())
    residence = ctypes.create_string_buffer(1)
    for key, array in random.Random().sample(kept, min(len(kept), MAX_CHECKED_MAPPINGS)):
        if _mincore(array.ctypes.data, 1, residence) == 0 and not residence.raw[0] & 1:
            _kept.pop(key, None)


# An inherited mapping would keep the lock that the parent took on its file, even after the parent's death.
os.register_at_fork(after_in_child=drop_kept_mappings)
