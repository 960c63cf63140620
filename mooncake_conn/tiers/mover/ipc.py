"""The link between an engine and its child process: how one is started, and how messages pass."""

import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import cbor2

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


class Link:
    """One end. Raises EOFError or OSError once the other is gone."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.connection = Connection(descriptor)
        self._lock = threading.Lock()

    def send(self, *message: object) -> None:
        with self._lock:
            self.connection.send_bytes(cbor2.dumps(message))

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or None if there is none in time."""
        return cbor2.loads(self.connection.recv_bytes()) if self.connection.poll(timeout) else None

    def close(self) -> None:
        with self._lock:
            self.connection.close()


def start_child(module: str, settings: Settings) -> tuple["subprocess.Popen[bytes]", Link]:
    """Run a module in a new interpreter, since the clients hang after a fork. It calls `join_parent`."""
    given = {name: getattr(settings, name) for name in ("pool", "directory", "group")}
    given |= {"tiers": list(map(str, settings.tiers)), "listen": settings.listen and str(settings.listen)}
    variables = {**_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        theirs.setblocking(True)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), cbor2.dumps(given).hex()],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
        return process, Link(ours.detach())


def join_parent() -> tuple[Link, Settings]:
    return Link(int(sys.argv[1])), Settings.parse(cbor2.loads(bytes.fromhex(sys.argv[2])))
