"""The channel between an engine and its child process: how the child is started, and the messages that pass.

A message is a list whose first item names its kind. The engine sends identity, offer, fetch, cancel and close.
The mover sends log and state, which is also its heartbeat.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Self

import cbor2

from ...pool.index.prefix_index import Group, PrefixIndex
from ...pool.segments.stamp import NO_SALT
from ...settings import Settings

HEARTBEAT_SECONDS = 0.5
DRAIN_SECONDS = 2.0  # How long the child goes on writing after its engine has ended.
MAX_QUEUED_BLOCKS = 1 << 16

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc returns each block's buffer to the kernel, and faulting it in again costs more than the copy.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


@dataclass(frozen=True)
class FetchRequest:
    """The prefix that a request could use. Lengths count block hashes."""

    hashes: Sequence[bytes]  # The request's whole chain.
    start: int  # The engine, or its pool, already has a hit of this length.
    limit: int  # The longest hit that it can use.
    index: PrefixIndex
    may_write: bool = True  # Whether the tiers then get the blocks of this prefix that they lack.
    request: int = 0  # The number under which the engine has pinned the blocks.
    tenant: bytes = NO_SALT

    def to_message(self) -> list[object]:
        """Return the request as plain data. The hashes are copied, since the engine goes on adding to its list."""
        groups = [(group.stride, group.window) for group in self.index.groups]
        hashes = list(self.hashes[: self.limit])
        return [hashes, self.start, groups, self.index.layouts, self.may_write, self.request, self.tenant]

    @classmethod
    def from_message(cls, fields: Sequence[Any]) -> Self:
        hashes, start, groups, layouts, *rest = fields
        index = PrefixIndex([Group(stride, window) for stride, window in groups], layouts)
        return cls(hashes, start, len(hashes), index, *rest)


class Channel:
    """One end of the channel. Its methods raise EOFError or OSError once the other end is gone."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._lock = threading.Lock()

    def send(self, *message: object) -> None:
        with self._lock:
            self._connection.send_bytes(cbor2.dumps(message))

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or None if there is none in time."""
        if not self._connection.poll(timeout):
            return None
        return cbor2.loads(self._connection.recv_bytes())

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def start_child(module: str, settings: Settings) -> tuple["subprocess.Popen[bytes]", Channel]:
    """Run a module that calls `join_parent`. It gets a new interpreter, since the tiers' clients hang after a fork."""
    given = {
        "pool": settings.pool,
        "directory": settings.directory,
        "group": settings.group,
        "tiers": [str(url) for url in settings.tiers],
        "listen": settings.listen and str(settings.listen),
    }
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        # A default timeout that the engine has set would make the sockets non-blocking.
        ours.setblocking(True)
        theirs.setblocking(True)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), cbor2.dumps(given).hex()],
            env={**_ENVIRONMENT, **os.environ, "PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
        return process, Channel(ours.detach())


def join_parent() -> tuple[Channel, Settings]:
    """Return the child's end of the channel, and the settings that `start_child` was given."""
    channel = Channel(int(sys.argv[1]))
    given = cbor2.loads(bytes.fromhex(sys.argv[2]))
    return channel, Settings.parse(given)
