import contextlib
import itertools
import random
import warnings

import pytest

from mooncake_conn.pool import transfer
from mooncake_conn.pool.eviction import hit_density, victims
from mooncake_conn.pool.eviction.chain import Chain
from mooncake_conn.pool.eviction.hit_density import STATE
from mooncake_conn.pool.eviction.policy import NUM_PINS, Priorities
from mooncake_conn.pool.eviction.tenants import TENANTS
from mooncake_conn.pool.index import doubling
from mooncake_conn.pool.index.table import FIELDS_BYTES, HEADER_BYTES, Field
from mooncake_conn.pool.slots import lease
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


def test_a_late_chunk_refreshes_its_whole_chain(open_pool):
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


def take_turns(pool, num_rounds, name="session", num_sessions=20):
    """Sessions of four blocks after a shared one take turns. Returns the hits of the last round."""
    sessions = [chain("system", 1) + chain(f"{name} {number}", 4) for number in range(num_sessions)]
    return [serve(pool, sessions) for _ in range(num_rounds)][-1]


def test_sessions_that_need_twice_the_pool_stay_whole_or_go_whole(open_pool):
    hits = take_turns(open_pool(room_for(41)), 10)
    assert set(hits) == {1, 5} and hits.count(5) >= 8


def test_a_get_and_the_put_that_follows_it_count_as_one_request(open_pool):
    pool = open_pool(room_for(40))
    hits = []
    for number in range(200):
        hashes = chain(number % 20, 4)
        hits.append(get(pool, hashes))
        put(pool, hashes)
    assert sum(hits[-20:]) >= 8 * 4
    assert support.slots_of(pool).policy.density.sizing().hit_rate == pytest.approx(sum(hits) / 800, abs=0.02)


def test_under_overload_every_put_gets_in_and_can_be_read_back(open_pool):
    pool = open_pool(room_for(41))
    take_turns(pool, 10)
    for hashes in (chain("new", 4), chain("long", 40), chain("system", 1) + chain("session 19", 4)):
        assert put(pool, hashes) == get(open_pool(None), hashes) == len(hashes)


def test_under_overload_a_long_put_is_safe_from_other_writers(open_pool, monkeypatch):
    pool = open_pool(room_for(41))
    other = open_pool(None)
    take_turns(pool, 10)
    commit = lease.WriteLease.commit
    names = itertools.count()
    monkeypatch.setattr(lease, "MAX_LEASE_BYTES", 2 * SIZE)

    def commit_and_let_others_write(self):
        commit(self)
        with monkeypatch.context() as patch:
            patch.setattr(lease.WriteLease, "commit", commit)
            serve(other, [chain(next(names), 4) for _ in range(3)])

    monkeypatch.setattr(lease.WriteLease, "commit", commit_and_let_others_write)
    assert put(pool, chain("long", 8)) == get(pool, chain("long", 8)) == 8


def test_a_branch_that_its_session_has_left_goes_before_older_blocks(open_pool):
    pool = open_pool(room_for(16))
    old, history, left = chain("old", 4), chain("history", 6), chain("left", 3)
    put(pool, old)
    put(pool, history + left)
    put(pool, history + chain("retried", 3))
    put(pool, chain("new", 3))
    assert (get(pool, old), get(pool, history + left)) == (4, 6)


def test_sessions_that_branch_off_a_long_system_prompt_do_not_abandon_each_other(open_pool):
    pool = open_pool(room_for(6 + 2 * 8))
    system = chain("system", 6)
    sessions = [system + chain(number, 2) for number in range(6)]
    put(pool, chain("old", 4))
    serve(pool, sessions)
    put(pool, chain("new", 6))
    # Only the first time does the branch look like a retry.
    assert [get(pool, hashes) for hashes in sessions] == [6, 8, 8, 8, 8, 8]


def test_where_a_return_does_not_predict_the_next_the_pool_hits_as_lru(open_pool):
    """Agents take five quick steps each and leave. Counting their returns would fill the pool with dead blocks."""
    pool, num_hits = open_pool(room_for(16)), 0
    for wave in range(20):
        for agent in list(range(8)) * 5:
            hashes = chain(f"{wave} {agent}", 2)
            num_hits += pool.namespace(FACTS).match(hashes)
            put(pool, hashes)
    assert num_hits == 20 * 8 * 4 * 2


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
    # Each of these comes back once, after six others. Their blocks fit only if the popular ones go.
    pairs = [chain(f"pair {number // 14} {number % 7}", 2) for number in range(14 * 12)]
    hits = serve(pool, pairs)
    assert hits[-42:] == ([0] * 7 + [2] * 7) * 3


def test_sessions_that_were_kept_make_way_for_the_next_ones(open_pool):
    pool = open_pool(room_for(41))
    take_turns(pool, 10)
    assert take_turns(pool, 5, "later").count(5) >= 8
    assert take_turns(pool, 8, "few", num_sessions=10) == [5] * 10


def test_a_priority_that_is_lowered_from_outside_goes_first(open_pool):
    pool, old, dead = open_pool(room_for(20)), chain("old", 10), chain("dead", 10)
    put(pool, old)
    put(pool, dead)
    rows = support.slots_of(pool).table.rows
    rows.priority[rows.tick == rows.tick.max()] = 1
    put(pool, chain("new", 10))
    assert (get(pool, old), sum(present(pool, dead))) == (10, 0)


@pytest.mark.parametrize("seed", range(4))
def test_garbage_in_what_was_learnt_costs_only_hits(open_pool, caplog, seed):
    pool = open_pool(room_for(41))
    take_turns(pool, 3)
    assert STATE.itemsize + 8 * NUM_PINS <= HEADER_BYTES - FIELDS_BYTES
    garbage = random.Random(seed).randbytes(HEADER_BYTES - FIELDS_BYTES)
    # Small bytes make numbers that pass for real ones.
    support.overwrite(support.table_of(pool), FIELDS_BYTES, bytes(byte >> seed for byte in garbage))
    with warnings.catch_warnings(action="error"):
        take_turns(pool, 5)
    support.assert_no_capacity_is_lost(pool)
    assert not caplog.messages


def test_the_pin_of_a_process_that_died_expires(open_pool):
    pool = open_pool(room_for(8))
    put(pool, chain("pinned", 4))
    slots = support.slots_of(pool)
    dead = Chain(bytes.fromhex(pool.namespace(FACTS).digest))
    dead.request = slots.table.header[Field.CLOCK]
    dead.pin(slots.policy)
    serve(pool, [chain(number, 2) for number in range(200)])
    assert present(pool, chain("pinned", 4)) == [1] * 4
    serve(pool, [chain(number, 2) for number in range(200, 300)])
    assert present(pool, chain("pinned", 4)) == [0] * 4


def test_a_large_table_is_searched_in_windows_and_still_gives_up_its_oldest(open_pool, monkeypatch):
    monkeypatch.setattr(hit_density, "LEAD_TO_START", 1000)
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


def test_a_put_gets_in_though_another_chain_was_read_since_its_get(open_pool):
    pool = open_pool(room_for(8))
    put(pool, chain("old", 8))
    assert [get(pool, chain("new", 4)), get(pool, chain("old", 8))] == [0, 8]
    assert put(pool, chain("new", 4)) == get(pool, chain("new", 4)) == 4


def test_a_new_working_set_replaces_one_that_only_just_fitted(open_pool):
    pool = open_pool(room_for(2050, 1, 4096))
    for name in range(3):
        chains = [chain(f"{name} {number}", 500) for number in range(4)]
        assert [put(pool, hashes, 1) for hashes in chains] == [500] * 4
        assert [get(pool, hashes, 1) for hashes in 15 * chains] == [500] * 60


def test_the_states_of_eviction_fit_side_by_side_in_the_header():
    assert 8 * (max(Field) + 1) <= FIELDS_BYTES <= HEADER_BYTES - STATE.itemsize - TENANTS.itemsize - 8 * NUM_PINS
