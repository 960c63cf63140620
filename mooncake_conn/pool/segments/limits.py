"""How much memory the host lets a pool have: the tmpfs, the cgroup and the machine."""

import contextlib
import functools
import os
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...settings import MAX_CAPACITY_BYTES, MIN_CAPACITY_BYTES, Share, format_size
from .directory import SHM_PATH

SPARED_INODES = 1024

CGROUP_FIX = "Raise the container's or the service's memory limit, lower 'capacity', or run `mooncake-conn hold`."


class CgroupFiles(NamedTuple):
    limit: str
    usage: str
    peak: str
    prefix: str  # Of the keys in memory.stat that include the cgroups below.


_CGROUP_FILES = {
    "cgroup2": CgroupFiles("memory.max", "memory.current", "memory.peak", ""),
    "cgroup": CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.max_usage_in_bytes", "total_"),
}


class Mount(NamedTuple):
    root: str  # The folder of the filesystem that is mounted.
    point: str
    kind: str
    options: list[str]


@dataclass(frozen=True)
class Limit:
    name: str
    total_bytes: int
    free_bytes: int
    spared_bytes: int  # What the pool leaves to the engines, such as vLLM's and NCCL's own segments.
    fix: str

    @property
    def room_bytes(self) -> int:
        return self.free_bytes - self.spared_bytes

    def __str__(self) -> str:
        return f"{self.name} has {format_size(max(self.free_bytes, 0))} free of {format_size(self.total_bytes)}"


def tmpfs_limit(path: str, slot_bytes: int = MAX_CAPACITY_BYTES) -> Limit | None:
    status = os.statvfs(path)
    if not status.f_blocks:
        return None  # Mounted without a size.
    total = status.f_blocks * status.f_frsize
    is_shm = os.path.isdir(SHM_PATH) and os.stat(path).st_dev == os.stat(SHM_PATH).st_dev
    fix = "Enlarge it (Docker: --shm-size; Kubernetes: the volume's sizeLimit), or lower 'capacity'."
    free = status.f_bavail * status.f_frsize
    spared = min(total // 4, 512 << 20) if is_shm else 0
    nameable_bytes = max(status.f_favail - SPARED_INODES, 0) // 2 * slot_bytes  # A block's link takes an inode too.
    if status.f_files and nameable_bytes < free - spared:
        return Limit(path, total, nameable_bytes, 0, "It is running out of inodes: mount it with a larger nr_inodes.")
    return Limit(path, total, free, spared, fix)


def memory_limits(pool_bytes: int | None = None) -> list[Limit]:
    """Return the machine's memory, and then each cgroup of this process that allows less.

    Given the pool's size, a cgroup has only the room that the whole pool and its own peak would leave. When a container
    restarts, its old pages still count against its pod, where the new one cannot see them, and must fit beside it.
    """
    machine = _read_counters(Path("/proc/meminfo"))
    total = machine["MemTotal:"] << 10
    free = machine["MemAvailable:"] << 10
    limits = [Limit("the machine's memory", total, free, min(total // 16, 2 << 30), "Lower 'capacity'.")]
    for folder, kind in _cgroup_folders(os.getpid()):
        with contextlib.suppress(OSError, ValueError, KeyError):  # No controller here, or "max".
            limit = int((folder / _CGROUP_FILES[kind].limit).read_text())
            if limit < total:
                used, _, shared = _usage_of(folder, kind)
                if pool_bytes is not None:
                    own = max(used - min(shared, pool_bytes), _starting_peak(folder, kind, os.getpid()))
                    used = max(used, own + pool_bytes)
                limits.append(Limit("this process's cgroup", limit, limit - used, min(limit // 4, 2 << 30), CGROUP_FIX))
    return limits


def tightest_limit(path: str, slot_bytes: int = MAX_CAPACITY_BYTES, pool_bytes: int | None = None) -> Limit:
    limits = [tmpfs_limit(path, slot_bytes), *memory_limits(pool_bytes)]
    return min(filter(None, limits), key=lambda limit: limit.room_bytes)


def resolve_capacity(capacity: int | Share | None, path: str) -> int:
    """Turn a setting into bytes.

    The default is half of the tmpfs, and a quarter of the memory at most.
    """
    if isinstance(capacity, int):
        return capacity
    memory = min(limit.total_bytes for limit in memory_limits())
    tmpfs = tmpfs_limit(path)
    folder = tmpfs.total_bytes if tmpfs else memory
    if capacity is None:
        return max(min(folder // 2, memory // 4), MIN_CAPACITY_BYTES)
    return max(int(min(folder, memory) * capacity.fraction), MIN_CAPACITY_BYTES)


def mount_of(path: str) -> Mount:
    real = os.path.realpath(path) + "/"
    mounts = [mount for mount in _mounts() if real.startswith(mount.point.rstrip("/") + "/")]
    # The deepest mount holds the path. Of several at one point, the last hides the others. A chroot may list none.
    return max(reversed(mounts), key=lambda mount: len(mount.point), default=Mount("/", "/", "", []))


def disk_filesystem_of(path: str) -> str:
    """Return the kind of file system that a path is on, or nothing if that is in memory or unknown."""
    kind = mount_of(path).kind
    return "" if kind in ("tmpfs", "ramfs") else kind


def _usage_of(folder: Path, kind: str) -> tuple[int, int, int]:
    """Return what a cgroup uses beside the page cache, which Linux can take back, that cache, and its shared memory."""
    files = _CGROUP_FILES[kind]
    counters = _read_counters(folder / "memory.stat")
    page_cache = counters[f"{files.prefix}inactive_file"] + counters[f"{files.prefix}active_file"]
    return int((folder / files.usage).read_text()) - page_cache, page_cache, counters.get(f"{files.prefix}shmem", 0)


@functools.cache
def _starting_peak(folder: Path, kind: str, pid: int) -> int:
    """Return what a cgroup has needed at most without the pool, as when it loaded a model. `pid` keys the cache.

    Linux keeps no such figure, so this is the lower of two that are too high in other ways. The processes' peaks
    include the files that they mapped, and the cgroup's includes programs that ended long ago. Ask early: once the
    pool has been used, both include it.
    """
    total = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10  # Such as a compiler of kernels.
    for member in (member for listing in folder.rglob("cgroup.procs") for member in listing.read_text().split()):
        with contextlib.suppress(OSError, IndexError):  # It has ended.
            if not re.search(rb"/mckv\.[^/]*\.table", Path(f"/proc/{member}/maps").read_bytes()):
                total += int(re.findall(rb"VmHWM:\s+(\d+)", Path(f"/proc/{member}/status").read_bytes())[0]) << 10
    with contextlib.suppress(FileNotFoundError):  # Before Linux 5.19.
        _, page_cache, shared = _usage_of(folder, kind)
        return min(total, int((folder / _CGROUP_FILES[kind].peak).read_text()) - page_cache - shared)
    return total


def _read_counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _mounts() -> Iterator[Mount]:
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").split("\n")[:-1]:
        fields = line.split(" ")
        yield Mount(
            root=_unescape(fields[3]),
            point=_unescape(fields[4]),
            kind=fields[-3],
            options=fields[-1].split(","),
        )


def _unescape(path: str) -> str:
    """Decode the octal escapes that mountinfo writes for spaces and the like."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


@functools.lru_cache(maxsize=1)
def _cgroup_folders(pid: int) -> list[tuple[Path, str]]:
    """Return the folder and kind of each memory cgroup that this process is in.

    `pid` only keys the cache, since a forked child may be moved to another cgroup.
    """
    memberships = {}
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                memberships["cgroup" if controllers else "cgroup2"] = Path(path)
    folders = []
    for mount in _mounts():
        if mount.kind in memberships and (mount.kind == "cgroup2" or "memory" in mount.options):
            cgroup = memberships[mount.kind]
            own = cgroup.relative_to(mount.root) if cgroup.is_relative_to(mount.root) else Path()
            folders += [(Path(mount.point, level), mount.kind) for level in (own, *own.parents)]
    return folders
