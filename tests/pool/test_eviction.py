import contextlib
import fcntl
import random
import threading
import time

import pytest

from mooncake_conn.pool import transfer
from mooncake_conn.pool.eviction import victims
from mooncake_conn.pool.eviction.policy import Chain, Priorities
from mooncake_conn.pool.eviction.shadow_file import Demand, Shadows
from mooncake_conn.pool.index import doubling
from mooncake_conn.pool.index.table import Field, Table
from mooncake_conn.pool.segments.directory import Directory
from mooncake_conn.pool.slots import lease
from mooncake_conn.settings import Settings
from tests.tiers.hosts import NAMESPACE, BarePool

from . import support
from .support import FACTS, SIZE, chain, get, put, room_for


def present(pool, hashes):
    return [pool.namespace(FACTS).match([block_hash]) for block_hash in hashes]


def test_the_tail_of_a_chain_goes_first(open_pool):
    pool, old = open_pool(room_for(8)), chain("old", 8)
    put(pool, old)
    assert put(pool, chain("new", 3)) == 3
    assert present(pool, old) == [1] * 5 + [0] * 3
    assert get(pool, old) == 5


def test_a_chain_saved_in_steps_never_evicts_its_own_head(open_pool):
    pool, hashes = open_pool(room_for(8)), chain("long", 12)
    assert [put(pool, hashes[:end]) for end in (4, 8, 12)] == [4, 8, 8]
    assert get(pool, hashes) == 8
    assert support.slots_of(pool).table.header[Field.EVICTIONS] == 0


def test_a_late_chunk_restamps_its_whole_chain(open_pool):
    pool, hashes, other = open_pool(room_for(8)), chain("long", 5), chain("other", 4)
    put(pool, hashes[:4])
    put(pool, other)
    put(pool, hashes)
    put(pool, chain("new", 3))
    assert (get(pool, hashes), present(pool, other)) == (5, [0] * 4)


@pytest.mark.parametrize(("use", "survives"), [(get, True), (put, True), (present, False)])
def test_reading_and_storing_make_a_chain_recent_and_matching_does_not(open_pool, use, survives):
    pool, first, second = open_pool(room_for(4)), chain("first", 2), chain("second", 2)
    put(pool, first)
    put(pool, second)
    use(open_pool(None), first)
    put(pool, chain("new", 2))
    assert (get(pool, first), get(pool, second)) == ((2, 0) if survives else (0, 2))


def test_models_with_different_block_sizes_share_one_budget(open_pool):
    pool, small, large = open_pool(room_for(8)), chain("small", 8), chain("large", 3)
    put(pool, small)
    assert put(pool, large[:1], 3 * SIZE) == 1
    assert get(pool, small) == 5
    assert put(pool, large, 3 * SIZE) == get(pool, large, 3 * SIZE) == 2
    support.assert_sound(pool)
    support.assert_no_capacity_is_lost(pool, 1000)


def test_a_block_larger_than_the_pool_evicts_nothing_and_is_explained(pool, caplog):
    put(pool, chain("old", 4))
    assert put(pool, chain("huge", 1), 1 << 20) == 0
    assert get(pool, chain("old", 4)) == 4
    assert "mooncake-conn resize" in caplog.text


def test_eviction_reuses_files_in_place(open_pool):
    pool = open_pool(room_for(4))
    put(pool, chain("old", 4))
    inodes = {path.stat().st_ino for path in support.files_of(pool)}
    assert put(pool, chain("new", 4)) == 4
    assert {path.stat().st_ino for path in support.files_of(pool)} == inodes


def test_at_the_limit_on_slots_the_pool_recycles(open_pool, monkeypatch):
    monkeypatch.setattr(doubling, "MAX_SLOTS", 64)
    monkeypatch.setattr(doubling, "SLICE_ROWS", 32)
    pool = open_pool("4MiB")
    for name in ("first", "second"):
        assert put(pool, chain(name, 100), 1) == get(pool, chain(name, 100), 1) == 63


def hits_of_returning_conversations(pool):
    """Six conversations take turns, among so many one-off prompts that plain LRU would never hit."""
    one_offs, num_hits = (chain(f"one-off {number}", 2) for number in range(10_000)), 0
    for _ in range(40):
        for conversation in range(6):
            hashes = chain(conversation, 2)
            num_hits += pool.namespace(FACTS).match(hashes)
            put(pool, hashes)
            put(pool, next(one_offs))
    return num_hits


def test_blocks_that_requests_return_to_outlast_one_off_prompts(open_pool):
    assert hits_of_returning_conversations(open_pool(room_for(20))) > 0.8 * 40 * 6 * 2


def test_without_the_bonus_those_conversations_miss(open_pool, monkeypatch):
    monkeypatch.setattr("mooncake_conn.pool.eviction.policy.MAX_COUNT", 1)
    assert hits_of_returning_conversations(open_pool(room_for(20))) == 0


def test_where_a_return_does_not_predict_the_next_there_is_no_bonus(open_pool):
    """Agents take five quick steps each and leave. With a bonus, the blocks of those that left would fill the pool."""
    pool, num_hits = open_pool(room_for(16)), 0
    for wave in range(20):
        for agent in list(range(8)) * 5:
            hashes = chain(f"{wave} {agent}", 2)
            num_hits += pool.namespace(FACTS).match(hashes)
            put(pool, hashes)
    assert num_hits == 20 * 8 * 4 * 2


def test_a_shared_system_prompt_does_not_set_the_gap_between_turns(pool):
    header = support.slots_of(pool).table.header
    for number in range(5):
        put(pool, chain("system", 2) + chain(number, 3), 1)
    assert header[Field.GAP] == 0
    put(pool, chain("system", 2) + chain(0, 4), 1)
    assert header[Field.GAP] > 0


def test_no_block_outlives_an_earlier_one_of_its_chain(open_pool):
    pool, generator = open_pool(room_for(20, 1)), random.Random(0)
    chains = [chain(name, 6) for name in range(8)]
    for _ in range(150):
        generator.choice([put, get])(pool, generator.choice(chains)[: generator.randint(1, 6)], 1)
        hashes = generator.choice(chains)
        assert sum(present(pool, hashes)) == pool.namespace(FACTS).match(hashes)
    assert support.slots_of(pool).table.header[Field.EVICTIONS] > 50


def test_a_writer_that_lost_the_race_for_a_block_uses_that_slot_for_its_next(monkeypatch):
    """Two replicas often save one prompt at once."""
    monkeypatch.setattr(lease, "MAX_LEASE_BYTES", 1)
    with contextlib.closing(BarePool(capacity="256KiB")) as pool:
        hashes = [bytes([number]) * 32 for number in range(9)]
        batch = lease.BlockBatch(NAMESPACE, hashes, [pool.block_bytes] * 9)
        outcome = lease.Outcome()
        with transfer.writing(pool.store, batch, Priorities(1000, [1] * 9), outcome) as leases:
            for span, loser in leases:
                loser.payloads()
                pool.put(hashes[: span.stop])
                loser.commit()
        assert outcome.num_blocks == 9
        assert len(pool.held(hashes)) == 9


def serve(pool, chains):
    """Return each request's hit."""
    hits = []
    for hashes in chains:
        hits.append(pool.namespace(FACTS).match(hashes))
        put(pool, hashes)
    return hits


def test_blocks_that_were_popular_make_way_when_the_workload_changes(open_pool):
    pool = open_pool(room_for(20))
    assert hits_of_returning_conversations(pool) > 0.8 * 40 * 6 * 2
    # Each of these comes back once, after six others. Their blocks fit only if those with a bonus go.
    pairs = [chain(f"pair {number // 14} {number % 7}", 2) for number in range(14 * 4)]
    hits = serve(pool, pairs)
    assert hits[14:] == ([0] * 7 + [2] * 7) * 3


def test_a_stamp_that_is_lowered_from_outside_goes_first(open_pool):
    pool, old, dead = open_pool(room_for(20)), chain("old", 10), chain("dead", 10)
    put(pool, old)
    put(pool, dead)
    rows = support.slots_of(pool).table.rows
    rows.stamp[rows.tick == rows.tick.max()] = 1
    put(pool, chain("new", 10))
    assert (get(pool, old), sum(present(pool, dead))) == (10, 0)


@pytest.mark.parametrize("harm", ["deleted", "emptied", "overwritten", "locked"])
def test_losing_the_shadow_caches_does_no_harm(open_pool, pool_dir, caplog, harm):
    pool = open_pool(room_for(20))
    serve(pool, [chain(number, 4) for number in range(8)])
    (path,) = pool_dir.glob("*.shadows")
    with open(path, "r+b", buffering=0) as file:
        {
            "deleted": path.unlink,
            "emptied": file.truncate,
            "overwritten": lambda: support.overwrite(path, 50, b"\xff" * 500),
            "locked": lambda: fcntl.flock(file, fcntl.LOCK_EX),
        }[harm]()
        assert serve(pool, [chain(f"later {number % 4}", 4) for number in range(8)]) == [0] * 4 + [4] * 4
    assert get(pool, chain("later 0", 4)) == 4
    assert support.slots_of(pool).shadows.read().num_requests == 8
    support.assert_sound(pool)
    assert not caplog.messages


def test_requests_during_a_lock_on_the_shadow_caches_count_once_it_ends(open_pool, pool_dir):
    pool = open_pool(room_for(20))
    serve(pool, [chain("first", 4)])
    (path,) = pool_dir.glob("*.shadows")
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        serve(pool, [chain(number, 4) for number in range(8)])
        fcntl.flock(file, fcntl.LOCK_EX)
        assert support.slots_of(pool).shadows.read(timeout=0).num_requests == 1
    serve(pool, [chain("last", 4)])
    assert support.slots_of(pool).shadows.read().num_requests == 10


def test_shadow_caches_that_a_thread_updates_come_out_the_same(pool_dir):
    def caches_after_traffic(may_defer):
        folder = pool_dir / str(may_defer)
        folder.mkdir()
        directory = Directory(Settings(directory=str(folder)))
        table = Table.open(directory, 1 << 30)
        shadows, generator = Shadows(directory, table, lambda _: 3000), random.Random(0)
        for _ in range(300):
            request, hashes = Chain(NAMESPACE), chain(generator.randrange(100), 100)
            for start, demand in ((0, Demand(0, 50, 1)), (50, None)):
                request.follow(hashes[: start + 50])
                request.use(table)
                shadows.note(request, 0, range(start, start + 50), 1, demand, may_defer=may_defer)
        shadows.wait_for_update()
        shadows.note(request, 0, range(100), 1, None)
        return shadows.read()

    deferred = caches_after_traffic(True)
    assert deferred.num_requests == 300
    assert deferred.to_bytes() == caches_after_traffic(False).to_bytes()


def test_put_leaves_large_shadow_caches_to_the_thread_and_close_waits_for_it(open_pool, monkeypatch):
    update, threads = Shadows._update, set()

    def slow_update(self):
        threads.add(threading.current_thread())
        time.sleep(0.02)  # So that batches are left when the pool closes.
        return update(self)

    monkeypatch.setattr(Shadows, "_update", slow_update)
    monkeypatch.setattr("mooncake_conn.pool.eviction.shadow_file.MIN_DEFERRED_ENTRIES", 0)
    pool = open_pool(room_for(20))
    assert serve(pool, [chain(number % 4, 4) for number in range(8)]) == [0] * 4 + [4] * 4
    pool.close()
    assert support.slots_of(open_pool(room_for(20))).shadows.read().num_requests == 8
    assert threading.current_thread() not in threads


def test_a_large_table_is_searched_in_windows_and_still_gives_up_its_oldest(open_pool, monkeypatch):
    monkeypatch.setattr(victims, "WINDOW_ROWS", 64)
    monkeypatch.setattr(victims, "SAMPLE_ROWS", 128)
    pool, chains = open_pool(room_for(400, 1, 512)), [chain(number, 4) for number in range(100)]
    for hashes in chains:
        put(pool, hashes, 1)
    random.Random(0).shuffle(chains)
    for hashes in chains:
        get(pool, hashes, 1)
    assert put(pool, chain("new", 200), 1) == 200
    assert [get(pool, hashes, 1) for hashes in chains[:40]] == [0] * 40
    assert [get(pool, hashes, 1) for hashes in chains[60:]] == [4] * 40
    support.assert_no_capacity_is_lost(pool, 1)
