"""Shows all engines on a pool who is about to store a block, and whether that engine still runs.

Both are fcntl locks on bytes past the end of the pool's files. So they take no memory, and Linux releases them when
their process dies. Linux also reports the length of a lock that is in the way, and we use it to carry a number: a
block's lock tells its holder's seat, which is a number for that engine, and a seat's lock counts its heartbeats.
The locks are only hints. If they are lost, two engines compute the same blocks.

Linux searches all of a file's locks at each call, so the blocks' locks are spread over many empty files.
"""

import contextlib
import fcntl
import os
import secrets
import struct
import threading
import time
from collections import Counter
from typing import NamedTuple

from ..pool.index.table import Field, lock_key
from ..pool.segments.directory import LOCK_NAMES, TABLE_NAME
from ..pool.segments.file import File
from ..pool.store import Store

HEARTBEAT_SECONDS = 0.2
STOPPED_AFTER_SECONDS = 1.5

_NUM_SEATS = 1 << 12
_FIRST_SEAT_BYTE = 5 << 60
_SEAT_BYTES = 1 << 40
_BLOCK_BYTES = 2 * _NUM_SEATS  # The gap keeps the kernel from merging neighbours.
_KEY_BITS = 48
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class Holder(NamedTuple):
    """Another engine that has a lock."""

    seat: int
    is_stopped: bool


class _Heartbeat(NamedTuple):
    number: int
    first_seen: float


class PrefillBoard:
    """One engine's locks, and its view of the others'. Call `attach` first, and use it from one thread.

    Several requests of one engine may hold the same lock. No call blocks, or raises for a fault of the host.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._generation: int | None = None
        self._secret = 0
        self._seat: _Seat | None = None
        self._files: list[File] = []
        self._num_holds: Counter[tuple[File, int]] = Counter()  # By each lock's file and first byte.
        self._heartbeats: dict[int, _Heartbeat] = {}  # By seat.

    def attach(self) -> None:
        """Move to the pool's current table. Locks on one that was deleted are lost."""
        with self._store.attempt() as slots:
            if slots and slots.table.generation != self._generation:
                self.close()
                for name in LOCK_NAMES:
                    self._files.append(slots.directory.open(name, create=True))
                self._seat = _Seat.take(slots.directory.open(TABLE_NAME))
                self._generation = slots.table.generation
                self._secret = slots.table.header[Field.SECRET]

    def take(self, name: bytes) -> bool:
        """Lock a block, and return whether that worked."""
        if not self._seat:
            return False
        place = self._place_of(name)
        if place not in self._num_holds and not _lock(*place, self._seat.number + 1):
            return False
        self._num_holds[place] += 1
        return True

    def release(self, name: bytes) -> None:
        if not self._seat:
            return
        place = self._place_of(name)
        self._num_holds[place] -= 1
        if self._num_holds[place] <= 0:
            del self._num_holds[place]
            _call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, *place, _BLOCK_BYTES)

    def holder(self, name: bytes) -> Holder | None:
        """Return the other engine that has locked a block, if there is one."""
        length = _length_of_lock(*self._place_of(name)) if self._seat else 0
        if not length or not self._seat:
            return None
        seat = length - 1
        count = _length_of_lock(self._seat.table, _seat_byte(seat % _NUM_SEATS))
        # Clocks differ between containers, so only our own says how long the count has stood still.
        now = time.monotonic()
        if seat not in self._heartbeats or self._heartbeats[seat].number != count:
            self._heartbeats[seat] = _Heartbeat(count, now)
        return Holder(seat, is_stopped=now - self._heartbeats[seat].first_seen > STOPPED_AFTER_SECONDS)

    def close(self) -> None:
        """Release all locks."""
        if self._seat:
            self._seat.leave()
        while self._files:
            self._files.pop().close()
        self._seat = None
        self._generation = None
        self._num_holds.clear()

    def _place_of(self, name: bytes) -> tuple[File, int]:
        key = lock_key(self._secret, name)
        return self._files[key % len(self._files)], (key >> (64 - _KEY_BITS)) * _BLOCK_BYTES


class _Seat:
    """An open table with a number that no other engine has, and a thread that beats while the process runs."""

    def __init__(self, table: File) -> None:
        self.number = 0
        self.table = table
        self._pid = os.getpid()
        self._has_left = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="mooncake-conn-heartbeat", daemon=True)

    @classmethod
    def take(cls, table: File) -> "_Seat | None":
        seat = cls(table)
        for _ in range(16):
            seat.number = secrets.randbelow(_NUM_SEATS)
            if _lock(table, _seat_byte(seat.number), 1):
                with contextlib.suppress(RuntimeError):  # No thread can be started.
                    seat._heart.start()
                    return seat
        table.close()
        return None

    def leave(self) -> None:
        self._has_left.set()
        if self._pid == os.getpid():
            self._heart.join()  # It must not use a descriptor that has become another file's.
        self.table.close()

    def _beat(self) -> None:
        count = 1
        while not self._has_left.wait(HEARTBEAT_SECONDS):
            count += 1
            _lock(self.table, _seat_byte(self.number), count)


def _lock(file: File, start: int, length: int) -> bool:
    return _call(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, file, start, length) is not None


def _length_of_lock(file: File, byte: int) -> int:
    """Return the length of another engine's lock on a byte, or 0."""
    reply = _call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, file, byte, 1)
    if reply is None:
        return 0
    kind, _, _, length, _ = _FLOCK.unpack(reply)
    return 0 if kind == fcntl.F_UNLCK else int(length)


def _call(command: int, kind: int, file: File, start: int, length: int) -> bytes | None:
    try:
        return fcntl.fcntl(file.fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    except (OSError, ValueError):  # Another engine has the lock, or this is a forked child, whose file is closed.
        return None


def _seat_byte(seat: int) -> int:
    return _FIRST_SEAT_BYTE + seat * _SEAT_BYTES
