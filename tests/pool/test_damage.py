"""Files are changed and deleted under live attachments."""

import os
import shutil
import struct
import time
from unittest.mock import Mock

import pytest

from mooncake_conn import PoolError
from mooncake_conn.pool import store, transfer
from mooncake_conn.pool.admin.records import Record, read_records
from mooncake_conn.pool.index.table import HEADER_BYTES, Field
from mooncake_conn.pool.segments import segment
from mooncake_conn.pool.slots import lease
from mooncake_conn.pool.slots.allocator import Slots
from mooncake_conn.pool.slots.room import Room

from . import support
from .support import FACTS, SIZE, Child, chain, get, overwrite, path_of, put, table_of

HASHES = chain("a", 5)


def swap(path, other):
    path.rename(path.with_name("aside"))
    other.rename(path)
    path.with_name("aside").rename(other)


def make_a_hole(path, _):
    size = path.stat().st_size
    os.truncate(path, 4096)
    os.truncate(path, size)


BLOCK_DAMAGE = {
    "deleted": lambda path, _: path.unlink(),
    "emptied": lambda path, _: os.truncate(path, 0),
    "truncated": lambda path, _: os.truncate(path, 4096),
    "extended": lambda path, _: overwrite(path, path.stat().st_size, bytes(4096)),
    "holed": make_a_hole,
    "header": lambda path, _: overwrite(path, 20, b"garbage"),
    "length": lambda path, _: overwrite(path, 64, struct.pack("<Q", 1 << 60)),
    "payload": lambda path, _: overwrite(path, 5000, b"garbage"),
    "trailer": lambda path, _: overwrite(path, 128 + SIZE + 8, b"garbage"),
    "overwritten": lambda path, other: overwrite(path, 0, other.read_bytes()),
    "swapped": swap,
}


@pytest.mark.parametrize("damage", BLOCK_DAMAGE)
def test_damage_after_the_lookup_costs_one_recomputation(pool, damage, caplog):
    assert put(pool, HASHES) == get(pool, HASHES) == pool.namespace(FACTS).match(HASHES) == 5
    for position in (1, 3):
        BLOCK_DAMAGE[damage](path_of(pool, HASHES[position]), path_of(pool, HASHES[position + 1]))
    assert get(pool, HASHES) == 1
    assert len(caplog.messages) == 1 and "damaged" in caplog.text
    assert put(pool, HASHES) == get(pool, HASHES) == 5
    support.assert_no_capacity_is_lost(pool)


@pytest.mark.parametrize("damage", sorted(set(BLOCK_DAMAGE) - {"payload"}))
def test_without_checksums_all_but_a_changed_payload_is_still_caught(open_pool, damage):
    pool = open_pool(verify=False)
    put(pool, HASHES)
    BLOCK_DAMAGE[damage](path_of(pool, HASHES[1]), path_of(pool, HASHES[2]))
    assert get(pool, HASHES) == 1


@pytest.mark.parametrize("damage", ["deleted", "truncated", "payload"])
def test_a_view_of_a_damaged_block_is_a_miss_with_a_warning(pool, damage, caplog):
    put(pool, HASHES)
    BLOCK_DAMAGE[damage](path_of(pool, HASHES[0]), None)
    with pytest.raises(KeyError), pool.namespace(FACTS).view(HASHES[0]):
        pass
    assert "damaged" in caplog.text


@pytest.mark.parametrize("damage", BLOCK_DAMAGE)
def test_the_audit_finds_and_fixes_damage(pool, damage):
    put(pool, HASHES)
    BLOCK_DAMAGE[damage](path_of(pool, HASHES[1]), path_of(pool, HASHES[2]))
    assert support.problems_of(pool) and support.problems_of(pool, fix=True)
    support.assert_sound(pool)
    assert (get(pool, HASHES), get(pool, HASHES[3:])) == (1, 2)


def test_a_block_published_just_after_a_miss_is_not_taken_for_damage(pool, open_pool, monkeypatch, caplog):
    unindex = Slots.unindex_if_unnamed

    def after_a_writer(*args):
        put(open_pool(), HASHES)
        return unindex(*args)

    monkeypatch.setattr(Slots, "unindex_if_unnamed", after_a_writer)
    assert get(pool, HASHES) == 0
    assert pool.namespace(FACTS).match(HASHES) == 5
    assert not caplog.messages


def delete_everything(pool):
    for path in support.files_of(pool):
        path.unlink()


POOL_DAMAGE = {
    "everything deleted": delete_everything,
    "folder deleted": lambda pool: shutil.rmtree(table_of(pool).parent),
    "table deleted": lambda pool: table_of(pool).unlink(),
    "table emptied": lambda pool: os.truncate(table_of(pool), 0),
    "table truncated": lambda pool: os.truncate(table_of(pool), HEADER_BYTES),
    "table holed": lambda pool: make_a_hole(table_of(pool), None),
    "table zeroed": lambda pool: overwrite(table_of(pool), 0, bytes(table_of(pool).stat().st_size)),
    "capacity": lambda pool: overwrite(table_of(pool), Field.CAPACITY * 8, b"\xff" * 8),
    "row count": lambda pool: overwrite(table_of(pool), Field.NUM_ROWS * 8, b"\x7f" * 8),
}


@pytest.mark.parametrize("damage", POOL_DAMAGE)
def test_two_live_processes_recover_into_one_pool_of_the_same_capacity(pool, open_pool, damage, caplog):
    def neighbour():
        other = open_pool(None)
        support.store_of(other).join(Record(bytes(16), FACTS, {"name": "neighbour"}))
        assert get(other, HASHES) == 5
        support.stop_self()
        get(other, HASHES)
        assert put(other, chain("theirs", 2)) == 2
        support.stop_self()
        return get(other, chain("ours", 3))

    put(pool, HASHES)
    with Child(neighbour) as child:
        child.wait_until_stopped()
        POOL_DAMAGE[damage](pool)
        child.resume()
        child.wait_until_stopped()
        assert (get(pool, chain("theirs", 2)), put(pool, chain("ours", 3))) == (2, 3)
        assert [each.engine for each in read_records(support.slots_of(pool)) if each.is_live] == [{"name": "neighbour"}]
        child.resume()
        assert child.result() == 3
    assert pool.capacity == 1 << 20
    assert len(caplog.messages) == 1 and "RemoveIPC" in caplog.text
    support.assert_no_capacity_is_lost(pool)


def test_a_table_with_garbage_rows_is_rebuilt_with_a_warning(open_pool, caplog):
    pool = open_pool(support.room_for(5))
    put(pool, HASHES)
    overwrite(table_of(pool), HEADER_BYTES, b"\xee" * 4096)
    put(pool, chain("b", 5))
    support.assert_no_capacity_is_lost(pool)
    assert "deleted or damaged" in caplog.text


def test_an_engine_that_joins_a_table_with_garbage_rows_recovers(pool, clock):
    overwrite(table_of(pool), HEADER_BYTES, b"\xee" * 4096)
    support.store_of(pool).join(Record(bytes(16), FACTS, {"name": "engine"}))
    clock.now += 1
    assert put(pool, HASHES) == 5
    assert sum(record.is_live for record in read_records(support.slots_of(pool))) == 1


def test_opening_a_damaged_pool_says_that_it_starts_empty(pool, open_pool, caplog):
    overwrite(table_of(pool), 0, b"garbage")
    assert put(open_pool(), HASHES) == 5
    assert "starts again empty" in caplog.text


def test_an_idle_process_lets_go_of_a_deleted_pool(open_pool, pool_dir, monkeypatch):
    monkeypatch.setattr(store, "WATCH_SECONDS", 0.01)
    pool = open_pool()
    assert put(pool, HASHES) == get(pool, HASHES)
    assert len(support.mapped_slots(pool_dir)) == 6
    delete_everything(pool)
    deadline = time.monotonic() + 60
    while support.mapped_slots(pool_dir):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("hashes", [HASHES, chain("others", 5)], ids=["rewritten", "evicted"])
def test_slots_deleted_under_an_intact_table_do_not_stay_in_memory(open_pool, pool_dir, hashes):
    pool = open_pool(support.room_for(5))
    put(pool, HASHES)
    for path in set(support.files_of(pool)) - {table_of(pool)}:
        path.unlink()
    assert put(pool, hashes) == get(pool, hashes) == 5
    assert not [line for line in support.mapped_files(pool_dir) if "deleted" in line]


@pytest.mark.parametrize("num_old", [1, 5], ids=["growing", "evicting"])
def test_a_write_adds_no_block_to_a_pool_that_was_replaced_after_it_chose_its_slots(open_pool, monkeypatch, num_old):
    pool, choose = open_pool(support.room_for(5)), Room.choose
    put(pool, chain("old", num_old))

    def choose_and_replace(*args):
        monkeypatch.setattr(Room, "choose", choose)
        chosen = choose(*args)
        delete_everything(pool)
        open_pool(support.room_for(5))
        return chosen

    monkeypatch.setattr(Room, "choose", choose_and_replace)
    assert put(pool, HASHES) == 0
    assert support.files_of(pool) == [table_of(pool)]


def test_a_long_write_ends_when_the_pool_is_replaced(open_pool, monkeypatch):
    monkeypatch.setattr(transfer, "write_in_bulk", lambda *_: False)
    monkeypatch.setattr(lease, "MAX_LEASE_BYTES", 1)
    pool, publish = open_pool(support.room_for(5)), Slots.publish_leading
    put(pool, chain("old", 5))
    put(pool, chain("older", 1))  # The queue of victims is filled.

    def publish_and_replace(*args):
        monkeypatch.setattr(Slots, "publish_leading", publish)
        count = publish(*args)
        delete_everything(pool)
        open_pool(support.room_for(5))
        return count

    monkeypatch.setattr(Slots, "publish_leading", publish_and_replace)
    assert put(pool, HASHES) == 1
    assert support.files_of(pool) == [table_of(pool)]


def test_a_newer_format_is_left_untouched(pool, open_pool, caplog):
    put(pool, HASHES)
    overwrite(table_of(pool), 8, struct.pack("<I", 3))
    before = {path: path.read_bytes() for path in support.files_of(pool)}
    assert get(pool, HASHES) == put(pool, chain("b", 2)) == pool.namespace(FACTS).match(HASHES) == 0
    assert len(caplog.messages) == 1 and "Upgrade mooncake-conn" in caplog.text
    for action in (open_pool, pool.clear, lambda: pool.resize("2MiB"), pool.destroy):
        with pytest.raises(PoolError, match="format 3.*Upgrade mooncake-conn"):
            action()
    assert {path: path.read_bytes() for path in support.files_of(pool)} == before


def test_repeated_faults_warn_once_an_hour(pool, caplog, clock):
    def suffer():
        put(pool, HASHES[:1])
        BLOCK_DAMAGE["payload"](path_of(pool, HASHES[0]), None)
        assert get(pool, HASHES) == 0
        delete_everything(pool)
        assert get(pool, HASHES) == 0

    for _ in range(20):
        suffer()
        clock.now += 60
    assert len(caplog.messages) == 2
    clock.now += 3600
    suffer()
    assert len(caplog.messages) == 4


def test_a_deleted_folder_of_links_is_made_again(pool):
    put(pool, HASHES)
    shutil.rmtree(path_of(pool, HASHES[0]).parent)
    assert get(pool, HASHES) == 0
    assert put(pool, HASHES) == get(pool, HASHES) == 5
    support.assert_no_capacity_is_lost(pool)


def test_a_corrupt_block_is_read_once(pool, monkeypatch, either_kernel):
    put(pool, HASHES)
    BLOCK_DAMAGE["payload"](path_of(pool, HASHES[4]), None)
    checksum = Mock(wraps=segment.checksum)
    monkeypatch.setattr(segment, "checksum", checksum)
    assert get(pool, HASHES[4:]) == pool.namespace(FACTS).match(HASHES[4:]) == 0
    assert checksum.call_count == {"native": 0, "twin": 1}[either_kernel]
