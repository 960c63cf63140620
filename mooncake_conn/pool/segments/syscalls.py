"""The system calls for a lease's slots, a batch at a time."""

import contextlib
import os
from collections.abc import Iterable

from . import kernel
from .directory import Directory
from .file import File
from .mapping import drop_kept_mapping


def lock_slots(
    directory: Directory, names: list[str], size: int, held: contextlib.ExitStack, *, shared: bool = False
) -> list[File | None]:
    """Lock the slots that are not busy and have this size, with all of their pages. Return None for each other one.

    `held` closes them.
    """
    files: list[File | None] = []
    held.callback(close_files, files)
    if kernel.is_native:
        fds = memoryview(kernel.native.lock_slots(directory.for_kernel, names, size, shared)).cast("i")
        files += [File(fd) if fd >= 0 else None for fd in fds]
        return files
    for name in names:
        files.append(None)
        with contextlib.suppress(OSError), contextlib.ExitStack() as refused:
            file = refused.enter_context(directory.open(name))
            is_locked = file.try_lock(exclusive=not shared)
            if is_locked and file.status.st_nlink and file.status.st_size == size and file.is_allocated(size):
                files[-1] = file
                refused.pop_all()
    return files


def truncate(files: list[File]) -> int:
    """Free the files' pages, and return their bytes. Unlinking would free none while any process has them mapped."""
    if kernel.is_native:
        return kernel.native.truncate([file.fd for file in files])
    for file in files:
        file.status = os.fstat(file.fd)
        os.ftruncate(file.fd, 0)
        drop_kept_mapping(file)
    return sum(file.status.st_blocks * 512 for file in files)


def unlink_names(directory: Directory, names: list[str], files: list[File]) -> None:
    """Delete each name, unless it leads to another slot than its file by now."""
    if kernel.is_native:
        kernel.native.unlink_names(directory.for_kernel, names, [file.fd for file in files])
        return
    for name, file in zip(names, files, strict=True):
        status = directory.status(name)
        if status is None:
            continue
        # If the name is the only link, its slot was deleted.
        if status.st_ino == file.status.st_ino or (status.st_nlink == 1 and directory.trusts(status)):
            directory.unlink(name)


def link_names(directory: Directory, sources: list[str], names: list[str]) -> int:
    """Link each source under its name, and return how many came before the first that failed."""
    if kernel.is_native:
        return kernel.native.link_names(directory.for_kernel, sources, names)
    for count, (source, name) in enumerate(zip(sources, names, strict=True)):
        try:
            directory.link(source, name)
        except OSError:
            return count
    return len(names)


def close_files(files: Iterable[File | None]) -> None:
    """Unlock and close those of the files that are open."""
    open_files = [file for file in files if file is not None and file.fd >= 0]
    if kernel.is_native:
        kernel.native.close_files([file.detach() for file in open_files])
        return
    for file in open_files:
        file.close()
