"""Work and memory do not grow with the pool. `make stress` runs the full size, and times it."""

import gc
import resource
import sys
import tracemalloc
from unittest import mock

import pytest

from mooncake_conn.pool.admin.records import Record, read_records, write_record
from mooncake_conn.pool.eviction import victims
from mooncake_conn.pool.segments import kernel, mapping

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


def test_a_write_of_any_length_is_one_call_of_the_kernel(open_pool, either_kernel):
    """Each call gives the GIL up, and a busy thread then keeps it."""
    if either_kernel == "twin":
        pytest.skip("the twin works lease by lease")
    pool = open_pool(room_for(3000, 1, 4096))
    with mock.patch.object(kernel.native, "store_blocks", wraps=kernel.native.store_blocks) as store_blocks:
        for name, size in (("first fill", 1), ("evicting", 1), ("larger blocks", 5000)):
            assert put(pool, chain(name, 1400), size) == get(pool, chain(name, 1400), size) == 1400
    assert store_blocks.call_count == 3
    support.assert_sound(pool)


def test_a_request_costs_the_same_calls_and_rows_in_a_pool_ten_times_as_large(open_pool, pool_dir, monkeypatch):
    find_cohorts = victims.find_cohorts

    def cost(num_blocks, num_rows):
        pool = filled(open_pool, pool_dir / str(num_rows), num_blocks, num_rows)
        calls = []
        scans = []

        def count_scan(rows, span, *limits):
            scans.append(len(span))
            return find_cohorts(rows, span, *limits)

        monkeypatch.setattr(victims, "find_cohorts", count_scan)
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
