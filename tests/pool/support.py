"""Blocks whose content follows from their hash, a check of the whole pool, and forked children."""

import hashlib
import os
import pickle
import re
import signal
import traceback
from pathlib import Path

from mooncake_conn.pool.admin.audit import audit
from mooncake_conn.pool.index.table import MIN_SLOTS, table_bytes
from mooncake_conn.pool.segments.segment import slot_bytes
from mooncake_conn.pool.slots.allocator import MAX_RECORD_RESERVE_BYTES

FACTS = {"model": "test"}
SIZE = 16_000


def chain(name, length):
    return [hashlib.sha256(f"{name} {position}".encode()).digest() for position in range(length)]


def content(block_hash, size=SIZE):
    return (block_hash * (size // len(block_hash) + 1))[:size]


def put(pool, hashes, size=SIZE, facts=FACTS):
    return pool.namespace(facts).put(hashes, [content(block_hash, size) for block_hash in hashes])


def get(pool, hashes, size=SIZE, facts=FACTS):
    """Return the length of the hit, and fail on a wrong byte."""
    out = [bytearray(size) for _ in hashes]
    count = pool.namespace(facts).get(hashes, out)
    wrong = [index for index in range(count) if out[index] != content(hashes[index], size)]
    assert not wrong, f"wrong blocks were returned at {wrong}"
    return count


def room_for(num_blocks, size=SIZE, num_rows=MIN_SLOTS):
    """The capacity that holds a table, one record and this many blocks."""
    needed = table_bytes(num_rows) + slot_bytes(0) + num_blocks * slot_bytes(size)
    capacity = needed
    for _ in range(8):  # The reserve grows with the capacity.
        capacity = needed + min(capacity // 64 + 1, MAX_RECORD_RESERVE_BYTES)
    return capacity


def store_of(pool):
    """Return the attachment behind a Pool, for what only an engine or the command does with it."""
    return pool._store


def slots_of(pool):
    return store_of(pool).attach()


def path_of(pool, block_hash, facts=FACTS):
    return Path(store_of(pool).directory.path_of(f"blocks/{pool.namespace(facts).digest}.{block_hash.hex()}"))


def table_of(pool):
    return Path(store_of(pool).directory.path_of("table"))


def files_of(pool):
    directory = store_of(pool).directory
    return [Path(directory.path_of(name)) for name in directory.names()]


def real_bytes(pool):
    """The memory of the pool's files, by the kernel's count."""
    return sum({status.st_ino: status.st_blocks * 512 for status in map(os.lstat, files_of(pool))}.values())


def problems_of(pool, **options):
    return [problem.kind for problem in audit(slots_of(pool), **options).problems]


def assert_sound(pool):
    assert problems_of(pool) == []
    assert real_bytes(pool) <= pool.used_bytes <= pool.capacity


def assert_no_capacity_is_lost(pool, size=SIZE):
    """A chain that is too long must take every byte but the table's and the records'."""
    hashes = chain("filler", pool.capacity // slot_bytes(size) + 1)
    count = put(pool, hashes, size)
    slots = slots_of(pool)
    rows = slots.table.rows
    room = slots.block_budget() - slots.table.bookkeeping_bytes
    record_bytes = rows.size[(rows.is_record == 1) & (rows.key != 0)].sum()
    # A record that came before the blocks took from their room. One that came after them lies in the reserve.
    assert 0 < (room - record_bytes) // slot_bytes(size) <= count <= room // slot_bytes(size)
    assert get(pool, hashes, size) == count
    assert_sound(pool)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def num_descriptors():
    return len(os.listdir("/proc/self/fd"))


def mapped_files(folder):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def mapped_slots(folder):
    """The inodes of the mapped slots. A mapping bears the name that it was opened by, which may be a block's."""
    return [int(line.split()[4]) for line in mapped_files(folder) if re.search(r"\.(slot\.|blocks/)", line)]


class Child:
    """Runs a function in a forked process, which is killed on leaving the `with` block."""

    def __init__(self, function, *args):
        reader, writer = os.pipe()
        self._status = None
        self.pid = os.fork()
        if not self.pid:
            try:
                try:
                    outcome = (function(*args), None)
                except BaseException:
                    outcome = (None, traceback.format_exc())
                with open(writer, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writer)
        self._pipe = open(reader, "rb")  # noqa: SIM115 - closed by __exit__

    def result(self):
        try:
            value, error = pickle.load(self._pipe)
        except EOFError:
            raise AssertionError(f"the child died with status {self.wait()}") from None
        assert error is None, error
        self.wait()
        return value

    def wait(self):
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def wait_until_stopped(self):
        event = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if event.si_code != os.CLD_STOPPED:
            raise AssertionError(f"the child did not stop, and returned {self.result()}")

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()


def in_child(function, *args):
    with Child(function, *args) as child:
        return child.result()


def stop_self():
    signal.raise_signal(signal.SIGSTOP)
