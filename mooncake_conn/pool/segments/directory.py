"""The pool's files: their names, and who may be trusted with them."""

import contextlib
import errno
import os
import re
import shlex
import stat
from collections.abc import Iterable

import posix_ipc

from ...errors import PoolError
from ...settings import POOL_NAME, Settings
from . import kernel
from .file import File

SHM_PATH = "/dev/shm"
TABLE_NAME = "table"
# Any local user can list /dev/shm, and a hash confirms a guessed prompt. So the links that carry hashes have a folder.
LINKS_NAME = "blocks"
LOCK_NAMES = [f"locks.{number:x}" for number in range(64)]  # Empty files, for prefill_board.py.
# Format 1 kept the links beside the slots.
BLOCK_NAME = re.compile(r"(?:blocks/)?([0-9a-f]{32})\.((?:[0-9a-f]{2}){16,32})")
SLOT_NAME = re.compile(r"slot\.([0-9a-f]{8})\.([0-9a-f]{1,6})")
DRAFT_NAME = re.compile(r"draft\.[0-9a-f]{16}")


def block_name(namespace: bytes, block_hash: bytes) -> str:
    return f"{LINKS_NAME}/{namespace.hex()}.{block_hash.hex()}"


def slot_name(generation: int, slot: int) -> str:
    return f"slot.{generation:08x}.{slot:x}"


def list_pools(directory: str | None) -> list[str]:
    pattern = re.compile(rf"mckv\.({POOL_NAME.pattern})\.{TABLE_NAME}")
    with contextlib.suppress(FileNotFoundError):
        tables = [name for name in os.listdir(directory or SHM_PATH) if name.endswith(TABLE_NAME)]
        matches = map(pattern.fullmatch, tables)
        return sorted(match[1] for match in matches if match)
    return []


class UntrustedFileError(PoolError):
    """A name of the pool leads to something that another user could have written."""


class Directory:
    """Opens the files of one pool. Names are given without the pool's prefix."""

    def __init__(self, settings: Settings) -> None:
        self.path = settings.directory or SHM_PATH
        self.command = settings.command
        self._group = settings.group
        self._prefix = f"mckv.{settings.pool}."
        self._root = f"{self.path}/{self._prefix}"
        self.for_kernel = (os.fsencode(self._root), -1 if self._group is None else self._group)
        self._links_inode: int | None = None  # Of the folder that was last found private.

    def path_of(self, name: str) -> str:
        return self._root + name

    def prepare(self) -> None:
        """Create the folder if it is missing, and check that it is not a stranger's."""
        self._make_folder(self.path)
        owners = (0, os.geteuid())
        status = os.stat(self.path)
        entry = os.lstat(self.path)
        if self._group is not None and status.st_mode & stat.S_ISVTX:
            raise PoolError(f"{self.path} is sticky, so a group cannot evict each other's blocks. Use a folder in it.")
        if self._group is not None and status.st_mode & stat.S_IWOTH:
            # In a setgid folder a stranger's file would get the group, and so be trusted.
            raise PoolError(f"Users outside the group can write to {self.path}. Use a folder in it, or run chmod o-w.")
        is_foreign_folder = status.st_uid not in owners and status.st_gid != self._group
        is_foreign_link = stat.S_ISLNK(entry.st_mode) and entry.st_uid not in owners
        if is_foreign_folder or is_foreign_link:
            raise UntrustedFileError(
                f"{self.path} belongs to another user. Choose another 'directory', or set 'group' to share it."
            )

    def prepare_links(self) -> None:
        """Create the folder of the links if it is missing, and check that it is private. The next call is quick."""
        if self._links_inode and self.has_pages(LINKS_NAME, self._links_inode, 0):
            return
        self._make_folder(self.path_of(LINKS_NAME))
        status = os.lstat(self.path_of(LINKS_NAME))
        if not self._is_private_folder(status):
            raise self._distrust(LINKS_NAME)
        self._links_inode = status.st_ino

    def open(self, name: str, *, create: bool = False) -> File:
        """Open a file that only trusted users can have written. Never follows a link."""
        try:
            file = File(self._open_descriptor(name, 0))
        except FileNotFoundError:
            if not create:
                raise
            with contextlib.suppress(FileExistsError, FileNotFoundError):  # A sweep may take the draft.
                self._create(name)
            file = File(self._open_descriptor(name, 0))
        try:
            file.status = os.fstat(file.fd)
            if not self.trusts(file.status):
                raise self._distrust(name)
        except BaseException:
            file.close()
            raise
        return file

    def trusts(self, status: os.stat_result) -> bool:
        if not stat.S_ISREG(status.st_mode) or status.st_mode & stat.S_IWOTH:
            return False
        if self._group is None:
            return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWGRP
        return status.st_gid == self._group and bool(status.st_mode & stat.S_IWGRP)

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self._root + name)
        except FileNotFoundError:
            return None

    def has_pages(self, name: str, inode: int, num_bytes: int) -> bool:
        """Return whether a name leads to this inode, with pages for so many bytes. The kernel keeps the GIL for it."""
        if kernel.is_native:
            extent = kernel.native.extent_of(self.for_kernel, name)
        else:
            status = self.status(name)
            extent = None if status is None else (status.st_ino, min(status.st_size, status.st_blocks * 512))
        if extent is None:
            return False
        found_inode, allocated_bytes = extent
        return found_inode == inode and allocated_bytes >= num_bytes

    def is_trusted(self, name: str) -> bool:
        status = self.status(name)
        return status is not None and self.trusts(status)

    def exists(self, name: str) -> bool:
        if kernel.is_native:
            return kernel.native.extent_of(self.for_kernel, name) is not None  # This keeps the GIL.
        return os.access(self._root + name, os.F_OK)

    def count_existing(self, prefix: str, endings: Iterable[str]) -> int:
        """Count the leading names that exist."""
        start = self._root + prefix
        count = 0
        for ending in endings:
            if not os.access(start + ending, os.F_OK):
                break
            count += 1
        return count

    def is_named(self, name: str, file: File) -> bool:
        status = self.status(name)
        return status is not None and status.st_ino == file.status.st_ino

    def link(self, source: str, name: str) -> None:
        os.link(self._root + source, self._root + name)

    def unlink(self, name: str) -> None:
        try:  # noqa: SIM105 - suppress() costs more than the call
            os.unlink(self._root + name)
        except FileNotFoundError:
            pass

    def remove(self, name: str) -> None:
        """Delete a file or an empty folder."""
        try:
            self.unlink(name)
        except IsADirectoryError:
            with contextlib.suppress(OSError):  # A live engine may have written to it again.
                os.rmdir(self._root + name)

    def names(self) -> list[str]:
        return list(self.inodes())

    def inodes(self, *, with_links: bool = True) -> dict[str, int]:
        """Return the inode of each name, without a system call for each file."""
        start = len(self._prefix)
        with os.scandir(self.path) as entries:
            inodes = {entry.name[start:]: entry.inode() for entry in entries if entry.name.startswith(self._prefix)}
        if with_links and self.has_private_links():
            inodes.pop(LINKS_NAME, None)
            with contextlib.suppress(FileNotFoundError), os.scandir(self.path_of(LINKS_NAME)) as entries:
                inodes |= {f"{LINKS_NAME}/{entry.name}": entry.inode() for entry in entries}
        return inodes

    def has_private_links(self) -> bool:
        status = self.status(LINKS_NAME)
        return status is not None and self._is_private_folder(status)

    def may_delete(self, name: str, status: os.stat_result) -> bool:
        """Return whether a file is the pool's own. A draft counts even if its maker died before setting its group."""
        is_draft = self._group is not None and DRAFT_NAME.fullmatch(name)
        return bool(is_draft) or self.trusts(status)

    def _is_private_folder(self, status: os.stat_result) -> bool:
        if not stat.S_ISDIR(status.st_mode) or status.st_mode & stat.S_IRWXO:
            return False
        if self._group is None:
            return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IRWXG
        return status.st_gid == self._group

    def _make_folder(self, path: str) -> None:
        if path == "/" or os.path.lexists(path):
            return
        self._make_folder(os.path.dirname(path))
        if self._group is None:
            os.makedirs(path, mode=0o700, exist_ok=True)
            return
        # Another member must never meet the folder before its mode is set.
        draft = os.path.join(os.path.dirname(path), f"{self._prefix}draft.{os.urandom(8).hex()}")
        os.mkdir(draft, 0o700)
        try:
            os.chown(draft, -1, self._group)
            os.chmod(draft, 0o2770)
            os.rename(draft, path)
        except OSError:
            with contextlib.suppress(FileNotFoundError):  # A sweep may have taken it.
                os.rmdir(draft)
            if not os.path.isdir(path):
                raise

    def _create(self, name: str) -> None:
        # Another user must never meet the file before its mode is set.
        draft = name if self._group is None else f"draft.{os.urandom(8).hex()}"
        try:
            with File(self._open_descriptor(draft, os.O_CREAT | os.O_EXCL)) as file:
                if self._group is not None:
                    os.fchown(file.fd, -1, self._group)
                os.fchmod(file.fd, 0o600 if self._group is None else 0o660)
            if draft != name:
                self.link(draft, name)
        finally:
            if draft != name:
                self.unlink(draft)

    def _open_descriptor(self, name: str, flags: int) -> int:
        if self.path == SHM_PATH and "/" not in name:  # shm_open cannot reach into a folder.
            # posix_ipc's errors have no errno, so after one we repeat the call with os.open to get it.
            try:
                return int(posix_ipc.SharedMemory(f"/{self._prefix}{name}", flags, mode=0o600).fd)
            except (posix_ipc.Error, OSError, ValueError, MemoryError):
                pass
        try:
            return os.open(self._root + name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600)
        except OSError as error:
            if error.errno in (
                errno.ELOOP,
                errno.EISDIR,
                errno.ENXIO,
                errno.EACCES,
            ) and self.status(name):
                raise self._distrust(name) from None
            raise

    def _distrust(self, name: str) -> UntrustedFileError:
        status = os.lstat(self._root + name)
        fix = "Choose another 'pool' or a private 'directory'."
        if status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode):
            chmod = f"chmod -R {'go' if self._group is None else 'o'}= {shlex.quote(self._root)}*"
            fix = f"To make the pool private again, run `{chmod}`, and clear it if others may have changed it."
        return UntrustedFileError(
            f"{self._root}{name} is not trusted: it is {stat.filemode(status.st_mode)}, of user {status.st_uid} and "
            f"group {status.st_gid}. {fix} To share between users, give all of them the same 'group' and 'directory'."
        )
