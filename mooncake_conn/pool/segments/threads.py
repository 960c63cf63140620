"""Python's work on several cores. numpy, checksums and system calls release the GIL. native/threads.c is the twin."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

MAX_THREADS = 8
MIN_BYTES_PER_THREAD = 1 << 20
MIN_ITEM_BYTES = 128 << 10  # Below this, threads spend their time handing the GIL over.
CPU_MAX = Path("/sys/fs/cgroup/cpu.max")  # A container sees its own cgroup here.


@functools.lru_cache(maxsize=1)
def _helpers(pid: int) -> ThreadPoolExecutor:
    """Return this process's threads.

    `pid` only keys the cache, since threads do not survive a fork.
    """
    return ThreadPoolExecutor(MAX_THREADS - 1, thread_name_prefix="mooncake-conn-copy")


@functools.cache
def quota_cores() -> int:
    """Return how many cores the container's CPU quota pays for. More threads would get all its processes throttled."""
    try:
        quota, period = map(int, CPU_MAX.read_bytes().split())
    except (OSError, ValueError):  # With no quota, the file says "max".
        return os.cpu_count() or 1
    return math.ceil(quota / period)


def free_cores() -> int:
    """Return how many cores this thread and its helpers can have without taking one from another thread."""
    try:
        num_running = int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0])
    except (OSError, ValueError, IndexError):
        num_running = 1
    num_idle = max((os.cpu_count() or 1) - num_running, 0)
    return min(num_idle + 1, len(os.sched_getaffinity(0)), quota_cores())


def num_threads_for(count: int, total_bytes: int) -> int:
    if count < 2 or total_bytes < max(count * MIN_ITEM_BYTES, 2 * MIN_BYTES_PER_THREAD):
        return 1
    return min(MAX_THREADS, free_cores(), count, total_bytes // MIN_BYTES_PER_THREAD)


def for_each(work: Callable[[int], None], count: int, total_bytes: int) -> None:
    """Call `work` with each index below `count`.

    No call is still running when this returns or raises.
    """
    indices = iter(range(count))

    def drain() -> None:
        for index in indices:
            work(index)

    helpers = []
    try:
        for _ in range(num_threads_for(count, total_bytes) - 1):
            try:
                helpers.append(_helpers(os.getpid()).submit(drain))
            except RuntimeError:  # No more threads, or the interpreter is exiting.
                break
        drain()
    finally:
        # Use up the indices, so that after an error the helpers start nothing new.
        for _ in indices:
            pass
        helpers = [helper for helper in helpers if not helper.cancel()]
        wait(helpers)
    for helper in helpers:
        helper.result()
