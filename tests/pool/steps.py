"""Interrupts code before its Nth system call. The calls are found by profiling, so a new one is covered unasked.

Reading a file of /proc or listing a folder counts as one call. munmap, which cannot fail here, counts as none.
So does a call of the native kernel that changes no file. Any other counts as one, and its twin has the steps within it.
"""

import contextlib
import ctypes
import sys
from types import SimpleNamespace
from unittest import mock

from mooncake_conn.pool.segments import mapping

SYSTEM_MODULES = {"posix", "fcntl", "io", "_io", "mooncake_conn.pool.segments._native"}
# These change nothing that another process sees, and cannot fail.
INERT = {"fspath", "getegid", "geteuid", "getgroups", "getpid", "strerror", "text_encoding", "urandom"}
INERT |= {"checksum", "measure", "drop_mapping", "drop_all_mappings", "keep_mapping"}
INERT |= {"find_slots", "read_history", "write_history", "publish_slots", "find_cohorts"}


@contextlib.contextmanager
def before_call(number, interrupt):
    """Yield the list of calls made. If `interrupt` raises an OSError, the call is skipped and fails with it."""
    calls = []

    def step(name):
        calls.append(name)
        if len(calls) - 1 == number:
            interrupt()

    def profile(frame, event, function):
        if event == "c_call" and getattr(function, "__module__", None) in SYSTEM_MODULES:
            name = function.__name__
            if name not in INERT and not name.startswith("_"):
                step(f"{frame.f_code.co_qualname}: {name}")

    # The profiler cannot see calls through ctypes. Any but this one raises AttributeError here.
    def mmap(*arguments, real=mapping._libc.mmap):
        try:
            step(f"{sys._getframe(1).f_code.co_qualname}: mmap")
        except OSError as error:
            ctypes.set_errno(error.errno)
            return -1
        return real(*arguments)

    with mock.patch.object(mapping, "_libc", SimpleNamespace(mmap=mmap)):
        sys.setprofile(profile)
        try:
            yield calls
        finally:
            sys.setprofile(None)
