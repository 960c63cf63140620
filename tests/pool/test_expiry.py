"""The pool's ttl, and what a slot keeps of its earlier blocks."""

import pytest

from mooncake_conn.pool import store
from mooncake_conn.pool.admin import maintenance
from mooncake_conn.pool.index.table import Field
from tests.tiers.hosts import holds_any, wait_until

from . import support
from .support import FACTS, SIZE, chain, content, get, put, room_for


@pytest.fixture
def no_sweeps(monkeypatch):
    monkeypatch.setattr(store, "expire_if_due", lambda _: 0)


def samples(hashes):
    return [content(each)[:64] for each in hashes]


@pytest.mark.usefixtures("no_sweeps")
def test_an_unused_block_is_never_served_even_before_it_is_freed(open_pool, skip_time):
    pool, hashes = open_pool(ttl="1h"), chain("a", 4)
    put(pool, hashes)
    skip_time(3000)
    assert get(pool, hashes[:2]) == 2
    assert pool.namespace(FACTS).match(hashes) == 4
    skip_time(600)
    for _ in range(2):  # A miss is no use.
        assert get(open_pool(None), hashes) == pool.namespace(FACTS).match(hashes) == 2
    with pytest.raises(KeyError), pool.namespace(FACTS).view(hashes[3]):
        pass


@pytest.mark.usefixtures("no_sweeps")
def test_an_expired_block_can_be_stored_again(open_pool, skip_time):
    pool, hashes = open_pool(ttl=60), chain("a", 4)
    put(pool, hashes)
    used_bytes = pool.used_bytes
    skip_time(60)
    assert put(pool, hashes) == get(pool, hashes) == 4
    maintenance.expire_if_due(support.slots_of(pool))
    assert (get(pool, hashes), pool.used_bytes) == (4, used_bytes)
    support.assert_sound(pool)


def test_an_idle_process_frees_expired_blocks(open_pool, pool_dir, skip_time):
    pool, old, new = open_pool("16MiB", ttl="10m"), chain("old", 300), chain("new", 3)
    put(pool, old[:290])
    put(pool, old[290:], 3 * SIZE)
    skip_time(400)
    put(pool, new)
    assert holds_any(pool_dir, samples(old))
    skip_time(200)
    wait_until(lambda: support.slots_of(pool).table.header[Field.EXPIRATIONS] == 300)
    assert not holds_any(pool_dir, [*samples(old), *old])
    assert get(pool, new) == 3
    support.assert_sound(pool)


def test_a_block_that_is_being_read_goes_after_its_reader(open_pool, pool_dir, skip_time):
    pool, hashes = open_pool(ttl=60), chain("a", 1)
    put(pool, hashes)
    with pool.namespace(FACTS).view(hashes[0]) as block:
        skip_time(60)
        assert maintenance.expire_if_due(support.slots_of(pool)) == get(pool, hashes) == 0
        assert bytes(block) == content(hashes[0])
    skip_time(maintenance.SWEEP_SECONDS)
    wait_until(lambda: not holds_any(pool_dir, samples(hashes)))


def test_blocks_stay_without_a_ttl(pool, skip_time):
    put(pool, chain("a", 2))
    skip_time(400 * 86_400)
    assert maintenance.expire_if_due(support.slots_of(pool)) == 0
    assert get(pool, chain("a", 2)) == 2


@pytest.mark.parametrize("ttls", [(None, "1h"), ("1h", None), ("2h", "1h"), ("1h", "2h")], ids=str)
def test_the_shortest_ttl_holds_for_all(open_pool, skip_time, caplog, ttls):
    pools = [open_pool(ttl=ttl) for ttl in ttls]
    put(pools[0], chain("a", 2))
    skip_time(3600)
    assert [get(pool, chain("a", 2)) for pool in pools] == [0, 0]
    assert ("has a ttl of 1h" in caplog.text) == (ttls[0] == "1h")


def test_a_pool_that_is_deleted_comes_back_with_its_ttl(open_pool, skip_time):
    pool = open_pool()
    open_pool(ttl="1h").close()
    put(pool, chain("a", 2))
    maintenance.remove(support.store_of(pool).directory)
    assert put(pool, chain("a", 2)) == 2
    skip_time(3600)
    assert get(pool, chain("a", 2)) == 0


@pytest.mark.parametrize("max_mappings", [0, 100])
def test_a_shorter_block_leaves_nothing_of_the_one_that_it_evicts(open_pool, pool_dir, monkeypatch, max_mappings):
    monkeypatch.setattr("mooncake_conn.pool.segments.mapping.max_kept_mappings", lambda: max_mappings)
    pool, old = open_pool(room_for(4)), chain("old", 4)
    put(pool, old)
    assert put(pool, chain("new", 4), SIZE - 1000) == 4
    assert not holds_any(pool_dir, samples(old))
