"""What only a large table meets, brought about in a small one: full buckets, doubling in slices, and attaching."""

import contextlib
import itertools
import os
import signal
from types import SimpleNamespace

import pytest

from mooncake_conn.client import BlockBatch, CacheClient
from mooncake_conn.pool.index import doubling
from mooncake_conn.pool.index.table import MIN_SLOTS, NUM_WAYS, Field, hash_keys, namespace_key, table_bytes
from mooncake_conn.pool.segments.buffers import Pieces
from mooncake_conn.settings import Settings

from . import support
from .support import FACTS, Child, chain, get, put

ROWS = 256


def colliding(pool, count):
    """Hashes whose keys share a bucket in any table of up to 128 rows."""
    hashes = chain("colliding", 4000)
    keys = hash_keys(hashes) ^ namespace_key(bytes.fromhex(pool.namespace(FACTS).digest))
    return list(itertools.compress(hashes, keys % 128 == 5))[:count]


def test_more_blocks_than_a_bucket_holds_are_all_found_also_after_doubling(pool):
    hashes = colliding(pool, NUM_WAYS + 3)
    assert put(pool, hashes, 1) == pool.namespace(FACTS).match(hashes) == NUM_WAYS + 3
    assert put(pool, chain("others", MIN_SLOTS), 1) == MIN_SLOTS
    assert pool.namespace(FACTS).match(hashes) == get(pool, hashes, 1) == NUM_WAYS + 3
    support.assert_sound(pool)


@pytest.fixture
def between_slices(monkeypatch):
    """Tables double 32 rows at a time. Call it with what shall happen in each pause."""
    monkeypatch.setattr(doubling, "SLICE_ROWS", 32)
    return lambda action: monkeypatch.setattr(doubling, "time", SimpleNamespace(sleep=lambda _: action()))


@pytest.fixture
def almost_due(open_pool, between_slices):
    """A pool whose next block starts the doubling of its table."""
    pool = open_pool("4MiB")
    assert put(pool, chain("first", ROWS * 7 // 8 - 1), 1) == ROWS * 7 // 8 - 1
    assert support.table_of(pool).stat().st_size == table_bytes(ROWS)
    return pool


def assert_nothing_was_lost(pool, *chains):
    for hashes in (chain("first", ROWS * 7 // 8 - 1), *chains):
        assert pool.namespace(FACTS).match(hashes) == get(pool, hashes, 1) == len(hashes)
    assert support.slots_of(pool).table.header[Field.EVICTIONS] == 0
    support.assert_sound(pool)


@pytest.mark.parametrize("length", [3, 20], ids=["on the spare rows", "until it runs out of rows"])
def test_a_neighbour_writes_during_a_doubling_without_evicting(almost_due, open_pool, between_slices, caplog, length):
    neighbour = open_pool("4MiB")
    written = []

    def write():
        between_slices(lambda: None)
        written.append(chain(len(written), length))
        assert put(neighbour, written[-1], 1) == length
        between_slices(write)

    between_slices(write)
    assert put(almost_due, chain("last", 1), 1) == 1
    assert len(written) >= 2
    assert support.table_of(almost_due).stat().st_size == table_bytes(2 * ROWS)
    assert_nothing_was_lost(almost_due, chain("last", 1), *written)
    assert not caplog.messages


def die_while_doubling(pool, between_slices):
    pauses = itertools.count()

    def run():
        between_slices(lambda: next(pauses) == 5 and signal.raise_signal(signal.SIGKILL))
        put(pool, chain("last", 1), 1)

    with Child(run) as child:
        assert child.wait() == -signal.SIGKILL
    assert table_bytes(ROWS) < support.table_of(pool).stat().st_size < table_bytes(2 * ROWS)


def test_a_doubling_whose_process_died_is_done_again_when_the_rows_run_out(almost_due, between_slices):
    die_while_doubling(almost_due, between_slices)
    assert put(almost_due, chain("more", 100), 1) == 100
    assert_nothing_was_lost(almost_due, chain("more", 100))


def test_an_unfinished_doubling_does_not_take_the_pool_past_its_capacity(almost_due, between_slices):
    die_while_doubling(almost_due, between_slices)
    almost_due.resize(almost_due.used_bytes)
    assert_nothing_was_lost(almost_due)


def test_a_doubling_survives_a_neighbour_that_died_with_the_lock(almost_due, between_slices):
    header = support.slots_of(almost_due).table.header
    pauses = itertools.count()

    def leave_it_dirty():
        header[Field.DIRTY] = int(next(pauses) == 3)  # The next holder then cuts the file back.

    between_slices(leave_it_dirty)
    assert put(almost_due, chain("more", 100), 1) == 100
    assert_nothing_was_lost(almost_due, chain("more", 100))


def test_a_table_whose_rows_outlast_the_capacity_is_not_doubled(open_pool, between_slices):
    pool = open_pool(support.room_for(ROWS - 10, 1, ROWS))
    assert put(pool, chain("a", ROWS), 1) == ROWS - 10
    assert support.table_of(pool).stat().st_size == table_bytes(ROWS)


def read_as_a_worker(pool, pool_dir, hashes):
    settings = Settings.parse({"pool": pool.name, "capacity": "1MiB", "directory": pool_dir})
    batch = BlockBatch(bytes.fromhex(pool.namespace(FACTS).digest), hashes, [1] * len(hashes))
    with contextlib.closing(CacheClient(settings, is_leader=False)) as worker:
        return worker.read(batch, [Pieces(bytearray(1), writable=True) for _ in hashes]).num_blocks


def test_a_workers_first_read_does_not_list_the_pool(pool, pool_dir, monkeypatch):
    hashes = chain("a", 3)
    put(pool, hashes, 1)
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        patch.delattr(os, "listdir")
        assert read_as_a_worker(pool, pool_dir, hashes) == 3


def test_a_worker_that_finds_no_table_deletes_the_old_slots(pool, pool_dir):
    hashes = chain("a", 3)
    put(pool, hashes, 1)
    table = support.table_of(pool)
    table.unlink()
    assert read_as_a_worker(pool, pool_dir, hashes) == 0
    assert support.files_of(pool) == [table]
