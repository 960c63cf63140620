"""file://: a folder on a local disk or on NFS, shared by any number of writers."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...pool.segments.file import File
from ...pool.segments.limits import mount_of
from ...settings import Share, TierUrl, format_size, parse_size
from ..base import Batching, Buffer, Context, Tier, TierError
from ..blocks import KEY, PREFIX

DEFAULT_CAPACITY = "10%"
EVICT_TO = 0.9  # The share of the capacity that eviction leaves. It lists the whole folder, so it must be rare.
MAX_WRITERS = 4  # Threads of one mover.
MIN_LOAD_INTO_BYTES = 512 << 10  # Smaller files gain more from being read ahead on several threads.
LOCK_SECONDS = 30.0
STALE_DRAFT_SECONDS = 600
MAX_FILE_BYTES = 1 << 33
_DISK_BLOCK_BYTES = 4096
_GONE = (errno.ENOENT, errno.ESTALE)  # NFS gives the second for a file that another host has deleted.
# These are one file's fault. EIO is more often the whole mount's, and must not get good blocks deleted.
_UNREADABLE = (errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP)


class _BlockFile(NamedTuple):
    used_at_ns: int
    num_bytes: int
    path: str


def _disk_bytes(num_bytes: int) -> int:
    """Return the room that a file takes on disk."""
    return -(-num_bytes // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


class FolderTier(Tier):
    """Keeps each block in a file. A writer fills a draft, and then renames it.

    The file `usage` holds an upper bound on the bytes stored. A writer raises it under its lock before writing, and
    only a count of the files lowers it, so a writer that is killed cannot break the capacity.
    """

    options = ("capacity",)
    is_swept = True

    def __init__(self, url: TierUrl, context: Context) -> None:
        super().__init__(url, context)
        if url.host not in ("", "localhost") or not url.path:
            raise ValueError("use an absolute path after file://, with three slashes in all: file:///mnt/kv")
        try:
            self._capacity = parse_size(url.options.get("capacity", DEFAULT_CAPACITY))
        except ValueError as error:
            raise ValueError(f"its capacity is wrong: {error}") from None
        self._root = os.path.join(url.path, PREFIX)
        self._drafts = os.path.join(self._root, "drafts")
        self._usage = os.path.join(self._root, "usage")
        self._file_mode = 0o600 if context.group is None else 0o660
        self._has_counted = False
        self._mount_point: str | None = None  # Of the folder, when it was first found.
        self._large_write = threading.Lock()
        num_writers = min(MAX_WRITERS, len(os.sched_getaffinity(0)))
        self.batching = Batching(num_writers=num_writers, min_load_into_bytes=MIN_LOAD_INTO_BYTES)

    def connect(self) -> None:
        if self.context.may_create:
            self._make_folder(self._root)
        elif not os.path.lexists(self._root):
            if os.path.isdir(self.url.path) and os.access(self.url.path, os.W_OK):
                return  # No engine has used it yet.
            raise TierError(f"there is no folder {self._root}, which an engine creates. Check the path and the mount")
        status = os.stat(self._root)
        self._mount_point = self._mount_point or mount_of(self._root).point
        if self.context.group is None:
            is_ours = not status.st_mode & stat.S_IWGRP and self._is_own_user(status.st_uid)
        else:
            is_ours = status.st_gid == self.context.group
        if not is_ours or status.st_mode & stat.S_IWOTH:
            raise TierError(
                f"{self._root} is {stat.filemode(status.st_mode)}, of user {status.st_uid}, so others could forge its "
                "blocks. Use a private folder, or give all of its users the same 'group'"
            )

    def contains(self, keys: Sequence[str]) -> list[bool]:
        found = [self._touch(self._path_of(key)) for key in keys]
        if not all(found):
            self.connect()  # The folder may have been deleted, or replaced by someone else's.
        return found

    def load(self, keys: Sequence[str]) -> list[Buffer | None]:
        return [self._read(self._path_of(key)) for key in keys]

    def load_into(self, key: str, offset: int, destinations: Sequence[memoryview]) -> int:
        with File(os.open(self._path_of(key), os.O_RDONLY)) as file:
            return os.preadv(file.fd, destinations, offset)

    def save(self, blocks: Mapping[str, memoryview]) -> None:
        capacity = self._capacity
        if isinstance(capacity, Share):
            capacity = int(capacity.fraction * shutil.disk_usage(self._root).total)
        # Drafts cannot be evicted. Each thread therefore writes only a little at a time, which leaves room for other
        # writers' drafts, and blocks that are larger than that are written one at a time.
        max_draft_bytes = capacity * (1 - EVICT_TO) / MAX_WRITERS
        waiting = list(blocks)
        while waiting:
            totals = np.cumsum([_disk_bytes(len(blocks[key])) for key in waiting])
            count = max(1, int((totals <= max_draft_bytes).sum()))
            is_large = totals[0] > max_draft_bytes
            with self._large_write if is_large else contextlib.nullcontext():
                self._write({key: blocks[key] for key in waiting[:count]}, capacity)
            del waiting[:count]

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            _unlink(self._path_of(key))

    def list_headers(self, num_bytes: int) -> Iterator[tuple[str, Buffer]]:
        """Drafts are listed too, since a writer that is killed leaves KV in them."""
        for entry in itertools.chain(_entries(self._drafts), self._block_files()):
            header = self._read(entry.path, num_bytes)
            if header is not None:
                yield entry.name, header

    def clear(self, prefix: str) -> int:
        paths = [entry.path for entry in self._block_files() if entry.name.startswith(prefix)]
        return sum(map(_unlink, paths))

    def _path_of(self, key: str) -> str:
        return f"{self._root}/{key[-2:]}/{key}" if "." in key else f"{self._drafts}/{key}"

    def _is_own_user(self, user: int) -> bool:
        if user == os.geteuid():
            return True
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=self._root) as file:
            return os.fstat(file.fileno()).st_uid == user  # NFS may know this user by another number.
        return False

    def _make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        if self._mount_point and not mount_of(path).point.startswith(self._mount_point):
            raise TierError(f"{self._mount_point} is no longer mounted. Mount it again")
        parent = os.path.dirname(path)
        if not os.path.lexists(parent):
            self._make_folder(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            if self.context.group is not None:
                os.chown(path, -1, self.context.group)
                os.chmod(path, 0o2770)

    def _open(self, path: str, flags: int) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, self._file_mode)
        if self.context.group is not None:
            with contextlib.suppress(PermissionError):  # Another member made it.
                os.fchmod(descriptor, self._file_mode)
        return descriptor

    @staticmethod
    def _touch(path: str) -> bool:
        """Mark a file as used, and return whether it is there."""
        try:
            os.utime(path)
        except OSError as error:
            return error.errno not in _GONE and os.path.exists(path)  # The mount may be read-only.
        return True

    @staticmethod
    def _read(path: str, num_bytes: int = -1) -> Buffer | None:
        """Return no bytes for a file that cannot be read. The mover then deletes it as damaged."""
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read(num_bytes) if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES else b""
        except OSError as error:
            if error.errno in _GONE:
                return None
            if error.errno in _UNREADABLE and os.path.lexists(path):
                return b""
            raise

    def _write(self, blocks: Mapping[str, memoryview], capacity: int) -> None:
        self._make_folder(self._drafts)
        with contextlib.ExitStack() as cleanup:
            drafts = []
            with self._reserve(sum(_disk_bytes(len(block)) for block in blocks.values()), capacity):
                for key, block in blocks.items():
                    path = f"{self._drafts}/{os.urandom(16).hex()}"
                    file = cleanup.enter_context(open(self._open(path, os.O_EXCL), "wb"))
                    cleanup.callback(_unlink, path)
                    file.truncate(len(block))  # So that another writer's count includes it.
                    drafts.append((key, path, file))
            for key, path, file in drafts:
                file.write(blocks[key])
                file.close()
                self._make_folder(os.path.dirname(self._path_of(key)))
                os.replace(path, self._path_of(key))

    @contextlib.contextmanager
    def _reserve(self, num_bytes: int, capacity: int) -> Iterator[None]:
        """Charge the bytes, and hold the lock while the caller makes its drafts."""
        if num_bytes > capacity:
            raise TierError(f"a block of {format_size(num_bytes)} exceeds its capacity. Raise `capacity` in its URL")
        with File(self._open(self._usage, 0)) as usage:
            used = self._lock_usage(usage)
            if used is None or used + num_bytes > capacity:
                used = self._evict(capacity - num_bytes, int(capacity * EVICT_TO))
                self._has_counted = True
            if used + num_bytes > capacity:
                raise TierError(
                    "unfinished writes fill its capacity. Those of a killed writer go after "
                    f"{STALE_DRAFT_SECONDS // 60} minutes. If this lasts, raise `capacity` in its URL"
                )
            os.pwrite(usage.fd, b"%020d" % (used + num_bytes), 0)
            yield
            if not self._has_counted:
                self._has_counted = True
                threading.Thread(target=self._check_usage, args=(used + num_bytes,), daemon=True).start()

    def _lock_usage(self, usage: File) -> int | None:
        """Take the writers' lock, and return the bound on the bytes stored, or None if it is lost."""
        if not usage.try_lock(exclusive=True, timeout=LOCK_SECONDS):
            raise TierError(f"another writer holds the lock of {self._usage}, and may be stopped or hung")
        text = os.pread(usage.fd, 20, 0)
        return int(text) if text.isdigit() else None

    def _check_usage(self, bound: int) -> None:
        """Count the files while writes go on, and make up what `bound` was too low by, as after a power cut."""
        with contextlib.suppress(OSError):  # The writes report the folder's faults, and each eviction counts again.
            shortfall = self._count_drafts() + sum(file.num_bytes for file in self._list_blocks()) - bound
            if shortfall <= 0:
                return
            # A file that was written during the count may be charged twice, which only brings the next count forward.
            with File(os.open(self._usage, os.O_RDWR | os.O_NOFOLLOW)) as usage:
                used = self._lock_usage(usage)
                if used is not None:
                    os.pwrite(usage.fd, b"%020d" % (used + shortfall), 0)

    def _evict(self, limit: int, target: int) -> int:
        """Count the bytes stored. Past `limit`, delete the least recently used blocks. Return what is left."""
        used = self._count_drafts()
        files = list(self._list_blocks())
        used += sum(file.num_bytes for file in files)
        if used > limit:
            for file in sorted(files):
                if used <= min(limit, target):
                    break
                _unlink(file.path)
                used -= file.num_bytes
        return used

    def _count_drafts(self) -> int:
        """Delete the stale drafts, and return the bytes of the others.

        Count these before the blocks. A draft that is renamed meanwhile is then counted twice, and never missed.
        """
        used = 0
        for status, path in _statuses(_entries(self._drafts)):
            if time.time() - status.st_mtime < STALE_DRAFT_SECONDS or not _unlink(path):
                used += _disk_bytes(status.st_size)
        return used

    def _list_blocks(self) -> Iterator[_BlockFile]:
        for status, path in _statuses(self._block_files()):
            yield _BlockFile(status.st_mtime_ns, _disk_bytes(status.st_size), path)

    def _block_files(self) -> Iterator[os.DirEntry[str]]:
        for folder in _entries(self._root):
            if len(folder.name) == 2 and folder.is_dir(follow_symlinks=False):
                yield from (entry for entry in _entries(folder.path) if KEY.fullmatch(entry.name))


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """Skip the rest of the block if its file was evicted. `connect` still notices a whole mount that is stale."""
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with _unless_gone(), os.scandir(folder) as entries:
        yield from entries


def _statuses(entries: Iterator[os.DirEntry[str]]) -> Iterator[tuple[os.stat_result, str]]:
    for entry in entries:
        with _unless_gone():
            yield entry.stat(follow_symlinks=False), entry.path


def _unlink(path: str) -> bool:
    with _unless_gone():
        os.unlink(path)
        return True
    return False
