"""Copies on several cores. numpy and xxhash release the GIL, and one core cannot fill the memory bus."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

MAX_THREADS = 4
MIN_BYTES_PER_THREAD = 1 << 20
MIN_ITEM_BYTES = 128 << 10  # Below this, threads spend their time handing the GIL over.
SWITCH_SECONDS = 20e-6


@functools.lru_cache(maxsize=1)
def _helpers(pid: int) -> ThreadPoolExecutor:
    """Return this process's threads.

    `pid` only keys the cache, since threads do not survive a fork.
    """
    return ThreadPoolExecutor(MAX_THREADS - 1, thread_name_prefix="mooncake-conn-copy")


@contextlib.contextmanager
def quick_handovers() -> Iterator[None]:
    """Shorten Python's switch interval for a while.

    Each block takes several calls that release the GIL. Beside a busy Python thread, getting it
    back takes the whole interval, 5 ms by default. If callers overlap, the first restores the
    interval, and the others only get slower.
    """
    usual = sys.getswitchinterval()
    if usual < 2 * SWITCH_SECONDS:
        yield
        return
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        if sys.getswitchinterval() < 2 * SWITCH_SECONDS:
            sys.setswitchinterval(usual + 1e-7)  # Python rounds down to microseconds.


def num_threads_for(count: int, total_bytes: int) -> int:
    if total_bytes < max(count * MIN_ITEM_BYTES, 2 * MIN_BYTES_PER_THREAD):
        return 1
    return min(MAX_THREADS, len(os.sched_getaffinity(0)), count, total_bytes // MIN_BYTES_PER_THREAD)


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
