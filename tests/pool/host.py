"""Namespaces and users. Call these in a child process."""

import ctypes
import os

import pytest

from .support import in_child

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWPID = 0x20000, 0x8000000, 0x20000000
_PRIVATE_TREE = 0x4000 | 0x40000  # MS_REC | MS_PRIVATE
_BIND = 0x1000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def unshare(flags):
    _check(_libc.unshare(flags))


def mount_tmpfs(path, options):
    """Mount for this process alone."""
    unshare(CLONE_NEWNS)
    _check(_libc.mount(b"none", b"/", None, ctypes.c_ulong(_PRIVATE_TREE), None))
    _check(_libc.mount(b"tmpfs", os.fsencode(path), b"tmpfs", ctypes.c_ulong(0), options.encode()))


def bind_for_this_process(folder, path):
    unshare(CLONE_NEWNS)
    _check(_libc.mount(b"none", b"/", None, ctypes.c_ulong(_PRIVATE_TREE), None))
    _check(_libc.mount(os.fsencode(folder), os.fsencode(path), None, ctypes.c_ulong(_BIND), None))


def become(user, *groups):
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
needs_namespaces = pytest.mark.skipif(
    in_child(_libc.unshare, CLONE_NEWNS) != 0, reason="needs root with CAP_SYS_ADMIN, for mounts and namespaces"
)
