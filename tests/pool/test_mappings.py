"""Kept mappings: past their cap, and after their slots are gone."""

import os
import time

from mooncake_conn.pool import store
from mooncake_conn.pool.segments import mapping

from . import support
from .support import Child, chain, get, put, room_for


def deleted_inodes(pool, folder):
    return set(support.mapped_slots(folder)) - {os.lstat(path).st_ino for path in support.files_of(pool)}


def test_past_the_cap_blocks_hit_and_no_slot_is_mapped_again(open_pool, pool_dir, monkeypatch):
    monkeypatch.setattr(mapping, "MAX_KEPT_MAPPINGS", 18)
    pool = open_pool(room_for(21))
    mapped = []
    for name in range(5):
        assert put(pool, chain(name, 21)) == get(pool, chain(name, 21)) == 21
        mapped.append(sorted(support.mapped_slots(pool_dir)))
    assert len(mapped[0]) == 18
    assert mapped == [mapped[0]] * 5
    support.assert_sound(pool)


def take_turns(pool):
    for name in range(6):
        size = (5000, 30_000)[name % 2]
        hashes = chain(name, 40)
        assert put(pool, hashes, size) == get(pool, hashes, size) > 0


def test_a_mapping_goes_with_the_slot_that_this_process_releases(open_pool, pool_dir):
    pool = open_pool("256KiB")
    take_turns(pool)
    assert support.mapped_slots(pool_dir)
    assert not deleted_inodes(pool, pool_dir)


def test_an_idle_process_drops_the_mappings_of_slots_that_another_releases(open_pool, pool_dir, monkeypatch):
    monkeypatch.setattr(store, "WATCH_SECONDS", 0.01)
    pool = open_pool("256KiB")
    assert put(pool, chain("ours", 10)) == get(pool, chain("ours", 10)) == 10
    inodes = set(support.mapped_slots(pool_dir))
    with Child(take_turns, pool) as child:
        child.result()
    assert inodes - {os.lstat(path).st_ino for path in support.files_of(pool)}
    deadline = time.monotonic() + 60
    while deleted_inodes(pool, pool_dir):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert support.mapped_slots(pool_dir)  # The record's slot is still there, and so is its mapping.
