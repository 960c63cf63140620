"""An open file of the pool, and its lock."""

import fcntl
import os
import time
from typing import Self

_open_files: set["File"] = set()


class File:
    """An open segment. The kernel releases its lock when the holder dies."""

    __slots__ = ("_status", "fd")

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._status: os.stat_result | None = None
        _open_files.add(self)

    @property
    def status(self) -> os.stat_result:
        """The file's status when it was last read. The kernel's files have none until they are asked."""
        if self._status is None:
            self._status = os.fstat(self.fd)
        return self._status

    @status.setter
    def status(self, status: os.stat_result) -> None:
        self._status = status

    def forget_status(self) -> None:
        self._status = None

    def try_lock(self, *, exclusive: bool, timeout: float = 0) -> bool:
        """Return whether the lock was taken. It refreshes `status`, which can change until then."""
        operation = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
        deadline = time.monotonic() + timeout
        while True:
            try:
                fcntl.flock(self.fd, operation)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.0005)
            else:
                self.status = os.fstat(self.fd)
                return True

    def is_allocated(self, num_bytes: int) -> bool:
        """Return whether these bytes have pages.

        Touching a mapping past the end, or in a hole, is SIGBUS.
        """
        return self.status.st_size >= num_bytes and self.status.st_blocks * 512 >= self.status.st_size

    def allocate(self, num_bytes: int) -> None:
        os.posix_fallocate(self.fd, 0, num_bytes)
        os.ftruncate(self.fd, num_bytes)  # A tmpfs with huge=always has rounded up to 2 MiB. This frees the rest.
        self.status = os.fstat(self.fd)

    def detach(self) -> int:
        """Return the descriptor, which the caller must unlock and close, or -1."""
        fd = self.fd
        self.fd = -1
        _open_files.discard(self)
        return fd

    def close(self) -> None:
        fd = self.detach()
        if fd >= 0:
            try:
                fcntl.flock(fd, fcntl.LOCK_UN)  # A mapping made from this descriptor would keep the lock.
            finally:
                os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _drop_inherited_locks() -> None:
    """Close a forked child's files, so that it neither releases its parent's locks nor outlives them."""
    while _open_files:
        file = _open_files.pop()
        if file.fd >= 0:
            os.close(file.fd)
            file.fd = -1


os.register_at_fork(after_in_child=_drop_inherited_locks)
