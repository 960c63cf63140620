"""The identity of a checkpoint or an adapter: a digest of its files' content, never of their paths.

No digest is kept on disk, since no such cache can see every way of replacing a file. The loader has
just read the files, so they come from the page cache.
"""

import glob
import os
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

SPAN_BYTES = 64 << 20  # What one thread digests at a time.
READ_BYTES = 1 << 20
MAX_THREADS = 8
MAX_LINKS = 40


class UnknownWeightsError(Exception):
    """Nothing proves which weights were loaded. The message says why."""


def num_threads() -> int:
    return min(MAX_THREADS, len(os.sched_getaffinity(0)))


def find_files(source: Path, patterns: Sequence[str], companions: Sequence[str] = ()) -> list[Path]:
    """Return the files of the first pattern that matches any, as a loader does, and their companions."""
    if source.is_file():
        return [source]
    for pattern in patterns:
        files = matching_files(source, pattern)
        if files:
            return files + [file for each in companions for file in matching_files(source, each)]
    raise UnknownWeightsError(f"{source} has no file like {' or '.join(patterns)}")


def digest_files(files: Sequence[Path], unchanged_since_ns: int | None = None) -> str:
    """Digest the files.

    Given the time at which their loading began, refuse any that has changed since.
    """
    try:
        sizes = [file.stat().st_size for file in files]
        spans: list[tuple[Path, int]] = []
        for file, size in zip(files, sizes, strict=True):
            spans += [(file, start) for start in range(0, size, SPAN_BYTES)]
        with ThreadPoolExecutor(num_threads()) as threads:
            digests = list(threads.map(lambda span: _digest_span(*span), spans))
        if unchanged_since_ns is not None:
            _require_unchanged(files, unchanged_since_ns)
    except OSError as error:
        raise UnknownWeightsError(f"a file cannot be read ({error})") from None
    return xxhash.xxh3_128_hexdigest(repr(sizes).encode() + b"".join(digests))


def matching_files(folder: Path, pattern: str) -> list[Path]:
    """Return the files that match a pattern. Like a loader, this skips hidden ones."""
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def _digest_span(file: Path, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(READ_BYTES))
    with file.open("rb") as stream:
        stream.seek(start)
        for _ in range(SPAN_BYTES // READ_BYTES):
            count = stream.readinto(buffer)
            if not count:
                break
            digest.update(buffer[:count])
    return digest.digest()


def _require_unchanged(files: Sequence[Path], since_ns: int) -> None:
    for file in files:
        changed = _changed_path(file.absolute(), since_ns)
        if changed:
            raise UnknownWeightsError(f"{changed} changed after loading began")


def _changed_path(file: Path, since_ns: int) -> Path | None:
    """Return the file, or a folder or link on its path, that changed after a time, or else None.

    This goes by ctime, which no program can set.
    """
    if _is_hub_link(file):
        # The loader may have downloaded the file just now. The Hub's cache makes the link last,
        # so a file that is no newer than its link is the one that was downloaded.
        if file.stat().st_ctime_ns <= file.lstat().st_ctime_ns:
            return None
    elif file.suffix != ".gguf" and file.parent.stat().st_ctime_ns > since_ns:
        return file.parent  # The loader chose among its files, and one that it chose may be gone.
    return next((step for step in _steps(file) if _may_be_new(step, since_ns)), None)


def _may_be_new(path: Path, since_ns: int) -> bool:
    status = path.lstat()
    if status.st_ctime_ns <= since_ns or not stat.S_ISDIR(status.st_mode):
        return status.st_ctime_ns > since_ns
    # Busy folders such as /tmp must pass. New entries move both of a folder's times, and a rename moves its ctime and
    # its parent's mtime. A container's first write below a folder moves that folder's ctime alone.
    return status.st_ctime_ns != status.st_mtime_ns and (path / "..").stat().st_mtime_ns > since_ns


def _is_hub_link(file: Path) -> bool:
    snapshot = file.parent
    return (
        snapshot.parent.name == "snapshots"
        and snapshot.parent.parent.name.startswith("models--")
        and not snapshot.is_symlink()
        and file.is_symlink()
    )


def _steps(path: Path, num_links: int = 0) -> Iterator[Path]:
    """Yield every folder and link that a path leads through, and the path itself."""
    for step in (path, *path.parents):
        yield step
        if step.is_symlink() and num_links < MAX_LINKS:
            yield from _steps(step.parent / step.readlink(), num_links + 1)
