"""Work and memory do not grow with the pool. `make stress` runs the full size, and times it."""

import gc
import resource
import sys
import tracemalloc
from unittest import mock

from mooncake_conn.pool.admin.records import Record, read_records, write_record
from mooncake_conn.pool.index.table import Table
from mooncake_conn.pool.segments import copies, mapping
from tests.conftest import require

from . import support
from .support import FACTS, chain, get, put, room_for


def filled(open_pool, folder, num_blocks, num_rows):
    pool = open_pool(room_for(num_blocks, 1, num_rows), directory=folder)
    assert put(pool, chain("fill", num_blocks + 1), 1) == num_blocks
    return pool


def serve(pool, names):
    for name in names:
        hashes = chain(name, 8)
        assert put(pool, hashes, 1) == pool.namespace(FACTS).match(hashes) == get(pool, hashes, 1) == 8


def test_descriptors_and_mappings_do_not_grow_with_the_blocks(open_pool, pool_dir, monkeypatch):
    monkeypatch.setattr(mapping, "MAX_KEPT_MAPPINGS", 100)

    def run():
        descriptors = support.num_descriptors()
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors + 70,) * 2)
        pool = filled(open_pool, pool_dir, 1000, 1024)
        assert get(pool, chain("fill", 1000), 1) == 1000
        return support.num_descriptors() - descriptors, len(support.mapped_files(pool_dir))

    assert support.in_child(run) == (0, 100 + 2)  # The table has two.


def test_a_write_follows_the_limit_on_descriptors_as_it_changes(open_pool):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    require(hard_limit >= 1 << 14, "the hard limit on open files is below 16,384")

    def run():
        pool = open_pool("16MiB")
        widest = []
        for limit in (1 << 14, 1 << 13, 1 << 10):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
            with mock.patch.object(copies, "write_blocks", wraps=copies.write_blocks) as write_blocks:
                assert put(pool, chain(limit, 300), 1) == get(pool, chain(limit, 300), 1) == 300
            widest.append(max(len(call.args[1]) for call in write_blocks.call_args_list))
        return widest

    assert support.in_child(run) == [256, 128, 64]


def test_a_request_costs_the_same_calls_and_rows_in_a_pool_ten_times_as_large(open_pool, pool_dir, monkeypatch):
    check_rows = Table.check_rows  # Each scan for victims starts with it.

    def cost(num_blocks, num_rows):
        pool = filled(open_pool, pool_dir / str(num_rows), num_blocks, num_rows)
        calls = []
        scans = []

        def count_scan(table):
            scans.append(table.rows.count)
            check_rows(table)

        monkeypatch.setattr(Table, "check_rows", count_scan)
        sys.setprofile(lambda *_: calls.append(None))
        try:
            serve(pool, range(40))
        finally:
            sys.setprofile(None)
        return len(calls), sum(scans)

    small_calls, small_rows = cost(500, 512)
    large_calls, large_rows = cost(5000, 8192)
    assert large_calls <= 1.1 * small_calls
    assert 0 < large_rows <= 3 * small_rows


def test_memory_stays_flat_over_many_requests(open_pool, pool_dir):
    def held():
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 attribute names alive.
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/mooncake_conn/*")])
        return len(snapshot.traces), support.num_descriptors(), len(support.mapped_files(pool_dir))

    tracemalloc.start()
    try:
        pool = filled(open_pool, pool_dir, 60, 64)
        serve(pool, range(200))  # A pool remembers its last 64 reads, whose numbers are objects from 257 on.
        num_objects, *handles = held()
        serve(pool, range(200, 400))
        num_objects_later, *handles_later = held()
    finally:
        tracemalloc.stop()
    assert num_objects_later < num_objects + 100  # One leaked for each request would be 200.
    assert handles_later == handles


def test_the_records_of_past_namespaces_do_not_fill_the_pool(open_pool):
    pool = open_pool(room_for(8))
    for number in range(100):
        assert put(pool, chain("a", 4), facts=number) == 4
    assert len(read_records(support.slots_of(pool))) <= 3


def test_a_record_that_comes_to_a_full_pool_takes_no_room_from_its_blocks(open_pool):
    size = 300_000
    pool = open_pool(room_for(5, size))
    hashes = chain("a", 5)
    assert put(pool, hashes, size) == 5
    slots = support.slots_of(pool)
    (record,) = read_records(slots)
    write_record(slots, Record(record.namespace, record.facts, engine={"pid": 1})).close()
    assert len(read_records(slots)) == 2
    assert get(pool, hashes, size) == 5
    support.assert_no_capacity_is_lost(pool, size)
