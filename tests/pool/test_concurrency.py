"""Threads, forks, stopped processes and crash loops."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mooncake_conn import PoolError
from mooncake_conn.pool import transfer
from mooncake_conn.pool.admin.records import Record, read_records
from mooncake_conn.pool.index.table import ATTACH_TIMEOUT_SECONDS, LOCK_TIMEOUT_SECONDS
from mooncake_conn.pool.slots.lease import WriteLease

from . import support
from .support import FACTS, Child, chain, get, put, room_for

HASHES = chain("a", 4)
ENGINE = Record(bytes(16), FACTS, {"name": "engine"})


def num_live(pool):
    return sum(record.is_live for record in read_records(support.slots_of(pool)))


def churn(pool, seed):
    generator, num_hits = random.Random(seed), 0
    for _ in range(60):
        name = generator.randrange(6)
        hashes, size = chain(name, 4), 5000 * (1 + name % 3)
        put(pool, hashes, size)
        num_hits += get(pool, hashes, size)
    return num_hits


def test_threads_share_one_pool(open_pool):
    pool, interval = open_pool(room_for(10), verify=False), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert sum(threads.map(churn, [pool] * 4, range(4))) > 0
    finally:
        sys.setswitchinterval(interval)
    support.assert_no_capacity_is_lost(pool)


def test_a_forked_child_uses_its_parents_pool_and_copying_threads(open_pool):
    pool, size = open_pool("16MiB"), 1 << 20
    put(pool, HASHES, size)
    assert support.in_child(lambda: (get(pool, HASHES, size), put(pool, chain("b", 4), size))) == (4, 4)
    assert get(pool, chain("b", 4), size) == 4


def test_a_fork_beside_a_thread_that_holds_the_locks_neither_hangs_nor_keeps_them(pool):
    put(pool, HASHES)
    is_holding, may_end = threading.Event(), threading.Event()

    def hold():
        with pool._store._lock, support.slots_of(pool).table.locked(), pool.namespace(FACTS).view(HASHES[0]):
            is_holding.set()
            may_end.wait()

    def read():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        support.stop_self()
        return get(pool, HASHES)

    with ThreadPoolExecutor(1) as threads:
        threads.submit(hold)
        is_holding.wait()
        with Child(read) as child:
            may_end.set()
            threads.shutdown()
            child.wait_until_stopped()
            support.assert_no_capacity_is_lost(pool)
            put(pool, HASHES)
            child.resume()
            assert child.result() == 4


def test_a_child_that_closes_the_pool_does_not_release_its_parents_locks(pool):
    support.store_of(pool).join(ENGINE)
    support.in_child(pool.close)
    assert num_live(pool) == 1


def test_a_killed_engine_is_not_kept_alive_by_its_forked_child(pool, open_pool):
    reader, writer = os.pipe()

    def outlive():
        os.close(writer)
        support.stop_self()
        os.read(reader, 1)

    def engine():
        support.store_of(open_pool()).join(ENGINE)
        orphan = Child(outlive)
        orphan.wait_until_stopped()
        orphan.resume()
        support.stop_self()

    with open(reader), open(writer, "w"), Child(engine) as child:  # The orphan ends when the pipe closes.
        child.wait_until_stopped()
        assert num_live(pool) == 1
        child.kill()
        assert num_live(pool) == 0


def test_an_engine_in_a_crash_loop_costs_nothing(open_pool, monkeypatch):
    pool = open_pool(room_for(8))
    put(pool, HASHES)

    def crash(number):
        engine = open_pool(None)
        support.store_of(engine).join(Record(bytes.fromhex(engine.namespace(FACTS).digest), FACTS, {"run": number}))
        monkeypatch.setattr(WriteLease, "commit", lambda *_: signal.raise_signal(signal.SIGKILL))
        monkeypatch.setattr(transfer, "write_in_bulk", lambda *_: False)
        put(engine, chain(number, 2))

    for number in range(20):
        with Child(crash, number) as child:
            assert child.wait() == -signal.SIGKILL
        support.assert_sound(pool)
    assert (get(pool, HASHES), num_live(pool)) == (4, 0)
    assert len(read_records(support.slots_of(pool))) <= 2


def test_a_process_stopped_with_the_pools_lock_costs_writers_a_tenth_of_a_second_each_second(pool, clock, caplog):
    def stop_with_the_lock():
        with support.slots_of(pool).table.locked():
            support.stop_self()

    put(pool, HASHES)
    with Child(stop_with_the_lock) as child:
        child.wait_until_stopped()
        start = clock.now
        assert get(pool, HASHES) == 4
        assert clock.now == start
        for name in range(10):
            assert put(pool, chain(name, 4)) == get(pool, chain(name, 4)) == 4
        assert clock.now - start == pytest.approx(LOCK_TIMEOUT_SECONDS, abs=0.01)
        assert len(caplog.messages) == 1 and "may be stopped" in caplog.text
        with pytest.raises(PoolError, match="may be stopped"):
            pool.resize("2MiB")
        assert clock.now - start == pytest.approx(LOCK_TIMEOUT_SECONDS + ATTACH_TIMEOUT_SECONDS, abs=0.01)
    support.assert_no_capacity_is_lost(pool)


def test_a_process_stopped_while_it_rebuilds_the_pool_costs_no_more(pool, clock):
    def stop_while_creating():
        support.table_of(pool).unlink()
        assert support.store_of(pool).directory.open("table", create=True).try_lock(exclusive=True)
        support.stop_self()

    with Child(stop_while_creating) as child:
        child.wait_until_stopped()
        start = clock.now
        assert [put(pool, HASHES) for _ in range(10)] == [0] * 10
        assert clock.now - start == pytest.approx(LOCK_TIMEOUT_SECONDS, abs=0.01)
    clock.now += 1
    assert put(pool, HASHES) == get(pool, HASHES) == 4
