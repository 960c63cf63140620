"""At each system call of each operation: kill the process, stop it, or make the call fail. Then check the pool."""

import contextlib
import errno
import functools
import os
import shutil
import signal
import stat

import pytest

from mooncake_conn import Pool, PoolError, SettingError
from mooncake_conn.pool.admin.records import Record
from mooncake_conn.pool.index.table import ATTACH_TIMEOUT_SECONDS, LOCK_TIMEOUT_SECONDS, MIN_SLOTS
from mooncake_conn.pool.segments import limits

from . import support
from .steps import before_call
from .support import FACTS, SIZE, Child, chain, get, put

OLD, NEW, LARGE = chain("old", 3), chain("new", 2), chain("large", 1)


class Case(contextlib.ExitStack):
    """A pool prepared for one operation. Checksums are off, so that they cannot hide a torn block."""

    def __init__(self, folder, operation):
        super().__init__()
        self.folder, self.group, self.capacity = folder / "a" / "b", None, support.room_for(4)
        self.survivors = []  # Blocks that the operation has no reason to lose.
        self.callback(shutil.rmtree, folder / "a", ignore_errors=True)
        self.run = operation(self)

    def open(self):
        return self.enter_context(Pool("p", self.capacity, directory=self.folder, group=self.group, verify=False))

    def filled(self, survivors):
        pool = self.open()
        assert put(pool, OLD) == len(OLD)
        self.survivors = survivors
        return pool

    def check(self):
        pool = self.open()
        assert get(pool, self.survivors) == len(self.survivors)
        for block_hash in OLD + NEW:
            get(pool, [block_hash])
        get(pool, LARGE, 2 * SIZE)
        # An unfinished resize has set the capacity, and the next write evicts down to it.
        assert support.problems_of(pool) in ([], ["over capacity"] * (pool.capacity < self.capacity))
        assert support.real_bytes(pool) <= pool.used_bytes <= self.capacity
        support.assert_no_capacity_is_lost(pool, self.capacity // 5)
        if self.group is not None:
            modes = {stat.S_IMODE(folder.stat().st_mode) for folder in (self.folder, self.folder.parent)}
            assert modes == {0o2770}
        pool.destroy()
        assert support.files_of(pool) == []


def create(case):
    return case.open


def create_for_a_group(case):
    case.group = os.getegid()
    return case.open


def attach(case):
    pool = case.filled(OLD[:2])  # Without room for its record, an engine evicts a block.
    pool.close()
    return lambda: support.store_of(case.open()).join(Record(bytes(16), FACTS, {"role": "kv_both"}), counts_hits=True)


def rebuild(case):
    pool = case.open()
    put(pool, OLD[:1])
    pool.close()
    support.overwrite(support.table_of(pool), 0, b"garbage")
    return case.open


def first_put(case):
    return functools.partial(put, case.open(), NEW)


def put_that_doubles_the_table(case):
    case.capacity, small = 512 << 10, chain("small", MIN_SLOTS - 2)
    pool = case.open()
    assert put(pool, small, 1) + put(pool, OLD[:1]) == MIN_SLOTS - 1
    case.survivors = OLD[:1]
    return functools.partial(put, pool, NEW[:1])


def read(case):
    pool = case.filled(OLD)

    def run():
        get(pool, OLD[:2] + NEW)
        pool.namespace(FACTS).match(OLD)
        with contextlib.suppress(KeyError), pool.namespace(FACTS).view(OLD[2]) as data:
            assert bytes(data) == support.content(OLD[2])

    return run


def read_a_damaged_block(case):
    pool = case.filled(OLD[:1])
    os.truncate(support.path_of(pool, OLD[1]), 100)
    return functools.partial(get, pool, OLD)


def evict(case):
    pool = case.filled(OLD[:1])
    assert put(pool, [*OLD, bytes(32)]) == 4
    return functools.partial(put, pool, NEW)


def evict_for_a_larger_block(case):
    return functools.partial(put, case.filled(OLD[:1]), LARGE, 2 * SIZE)


def resize(case):
    case.capacity = support.room_for(5)
    pool = case.filled(OLD)
    assert put(pool, OLD + NEW) == 5
    return functools.partial(pool.resize, support.room_for(3))


def clear(case):
    pool = case.open()
    put(pool, NEW)
    return pool.clear


def destroy(case):
    pool = case.open()
    put(pool, NEW[:1])
    return pool.destroy


NEVER_RAISE = (first_put, put_that_doubles_the_table, read, read_a_damaged_block, evict, evict_for_a_larger_block)
OPERATIONS = (create, create_for_a_group, attach, rebuild, *NEVER_RAISE, resize, clear, destroy)
# The twin can be interrupted between any two calls. The kernel runs the operations that are mostly its own.
each_operation = pytest.mark.parametrize(
    ("operation", "either_kernel"),
    [(each, "twin") for each in OPERATIONS] + [(each, "native") for each in (first_put, read_a_damaged_block, evict)],
    indirect=["either_kernel"],
)


@pytest.fixture(autouse=True)
def few_repeated_calls(operation, monkeypatch):
    """Every growth makes the same calls to read /proc and /sys. One operation keeps them, to save time."""
    if operation is not first_put:
        found = limits.memory_limits()
        monkeypatch.setattr(limits, "memory_limits", lambda _=None: found)


def calls_of(folder, operation):
    limits.memory_limits()  # Its first use in a process makes more calls.
    with Case(folder, operation) as case:
        with before_call(None, None) as calls:
            case.run()
        case.check()
    assert len(calls) >= 4
    return calls


@contextlib.contextmanager
def naming(step):
    try:
        yield
    except BaseException as error:
        error.add_note(f"Interrupted before call {step}")
        raise


def errors_of(call):
    """All three errors, but for calls that are known not to return them."""
    name = call.split()[-1]
    if call.startswith("File.close") or name == "access":
        return ()  # Linux always lets go of a lock and a descriptor, and os.access never raises.
    if name in ("close_files", "lock_slots", "link_names", "allocate"):
        return ()  # The kernel leaves these calls' errors for Python to meet again.
    if name in ("stat", "lstat", "fstat", "statvfs", "flock", "pread", "mmap", "unlink"):
        return (errno.ENOMEM,)
    return (errno.ENOSPC, errno.EMFILE, errno.ENOMEM)


@each_operation
def test_a_kill_at_any_call_leaves_no_wrong_block_and_loses_no_capacity(pool_dir, operation):
    def die_at(case, number):
        limits.memory_limits()
        with before_call(number, lambda: signal.raise_signal(signal.SIGKILL)):
            case.run()

    for number, name in enumerate(calls_of(pool_dir, operation)):
        with naming((number, name)), Case(pool_dir, operation) as case:
            with Child(die_at, case, number) as child:
                assert child.wait() == -signal.SIGKILL
            case.check()


@each_operation
def test_a_stop_at_any_call_delays_others_by_the_stated_bound_at_most(pool_dir, operation, clock):
    """Locks belong to open files, so an attachment that is paused here is the same to others as a stopped process."""

    def work_meanwhile(case):
        start = clock.now
        try:
            pool = case.open()
        except PoolError as error:
            refusals.append((clock.now - start, str(error)))
            return
        assert get(pool, case.survivors) == len(case.survivors)
        case.survivors = []
        put(pool, NEW)
        get(pool, NEW)
        hashes = chain("other", 3)
        assert put(pool, hashes) == get(pool, hashes)
        assert clock.now - start <= LOCK_TIMEOUT_SECONDS + 0.01

    refusals = []
    for number, name in enumerate(calls_of(pool_dir, operation)):
        with naming((number, name)), Case(pool_dir, operation) as case:
            with before_call(number, functools.partial(work_meanwhile, case)):
                case.run()
            case.check()
    assert all(wait <= ATTACH_TIMEOUT_SECONDS + 0.01 and "may be stopped" in text for wait, text in refusals)
    assert not refusals or operation in (create, create_for_a_group, rebuild)


@each_operation
def test_a_failure_of_any_call_is_a_miss_or_a_clear_error(pool_dir, operation):
    def fail(code):
        raise OSError(code, os.strerror(code))

    descriptors = support.num_descriptors()
    clear_errors = () if operation in NEVER_RAISE else (PoolError, SettingError)
    for number, name in enumerate(calls_of(pool_dir, operation)):
        for code in errors_of(name):
            with naming((number, name, errno.errorcode[code])), Case(pool_dir, operation) as case:
                with before_call(number, functools.partial(fail, code)) as calls, contextlib.suppress(*clear_errors):
                    case.run()
                assert calls[number] == name
                case.check()
    assert support.num_descriptors() == descriptors
