"""Which blocks a fetch copies. It runs in this process, over a real pool and tiers that record their calls."""

import contextlib
import functools
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mooncake_conn.counters import Counters
from mooncake_conn.identity import part_digest
from mooncake_conn.pool.admin import maintenance
from mooncake_conn.pool.index.prefix_index import Group, alignment
from mooncake_conn.pool.segments.directory import TABLE_NAME
from mooncake_conn.settings import parse_tier
from mooncake_conn.tiers import Batching, Context, Tier, blocks, locks
from mooncake_conn.tiers.backends.folder import MIN_LOAD_INTO_BYTES, FolderTier
from mooncake_conn.tiers.blocks import Name
from mooncake_conn.tiers.mover.fetch import Fetch
from mooncake_conn.tiers.mover.fetch_limiter import FetchLimiter
from mooncake_conn.tiers.mover.tier_client import TierClient
from tests.tiers.hosts import NAMESPACE, BarePool, chain, fetch_request, wait_until

HASHES = chain("a", 40)
FULL = [(Group(), [[NAMESPACE]])]
A, B, C, D = (part_digest(NAMESPACE, name) for name in "abcd")


class MemoryTier(Tier):
    def __init__(self, timeout=60):
        super().__init__(parse_tier(f"memory://?timeout={timeout}"), Context())
        self.blocks, self.asked, self.loaded = {}, [], []

    def connect(self):
        pass

    def contains(self, keys):
        self.asked.append(keys)
        return [key in self.blocks for key in keys]

    def load(self, keys):
        self.loaded += keys
        return [self.blocks.get(key) for key in keys]

    def save(self, blocks):
        self.blocks |= {key: bytes(block) for key, block in blocks.items()}

    def remove(self, keys):
        for key in keys:
            del self.blocks[key]

    def fill(self, positions, namespace=NAMESPACE):
        self.blocks |= {Name(namespace, HASHES[n]).key: stored_blocks(namespace)[n] for n in positions}
        return self


@functools.cache
def stored_blocks(namespace):
    with contextlib.closing(BarePool()) as source:
        source.put(HASHES, namespace)
        stored = []
        for block_hash in HASHES:
            with blocks.lend(source.store, Name(namespace, block_hash)) as view:
                stored.append(bytes(view))
        return stored


@pytest.fixture
def pool():
    with contextlib.closing(BarePool()) as made:
        yield made


def connect(pool, tier, counters=None):
    client = TierClient(tier, pool.store, Counters() if counters is None else counters, lambda: None)
    client.start()
    assert client.wait_for_start(60)
    return client


def fetch(pool, *tiers, groups=FULL, start=0, limit=40):
    clients = [tier if isinstance(tier, TierClient) else connect(pool, tier) for tier in tiers]
    made = Fetch(
        pool.store, clients, FetchLimiter(), fetch_request(HASHES, start, limit, groups), time.monotonic() + 60
    )
    made.run()
    return made


def test_a_miss_costs_one_question_about_one_block(pool):
    tier = MemoryTier().fill(range(1, 40))
    fetch(pool, tier)
    assert [len(keys) for keys in tier.asked] == [1] and tier.loaded == []


def test_nothing_is_copied_that_the_engine_or_the_pool_has_or_that_lies_past_a_hole_or_the_limit(pool):
    tier = MemoryTier().fill([*range(20), *range(21, 40)])
    pool.put(HASHES[8:10])
    fetch(pool, tier, start=5, limit=15)
    assert pool.held(HASHES) == list(range(5, 15)) and len(tier.loaded) == 8
    fetch(pool, tier, start=5)
    assert pool.held(HASHES) == list(range(5, 20)) and len(tier.loaded) == 13


def test_a_hybrid_model_gets_its_prefix_its_window_and_one_state(pool):
    groups = [(Group(), [[A]]), (Group(window=3), [[B]]), (Group(stride=4, window=1), [[C]])]
    tier = MemoryTier().fill(range(30), A).fill(range(40), B).fill([3, 11, 23, 35], C)
    fetch(pool, tier, groups=groups)
    assert [pool.held(HASHES, namespace) for namespace in (A, B, C)] == [list(range(24)), [21, 22, 23], [23]]


def test_another_split_is_used_only_where_ours_lacks_a_part(pool):
    tier = MemoryTier().fill(range(10), A).fill(range(4), B).fill(range(8), C)
    fetch(pool, tier, groups=[(Group(), [[A, B], [C]])])
    assert [pool.held(HASHES, namespace) for namespace in (A, B, C)] == [[0, 1, 2, 3], [0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_hit_is_pieced_together_from_tiers_in_their_order(pool):
    first, second = MemoryTier().fill(range(0, 30, 2)), MemoryTier().fill(range(20))
    fetch(pool, first, second)
    assert pool.held(HASHES) == list(range(21)) and (len(first.loaded), len(second.loaded)) == (11, 10)


@pytest.mark.parametrize("fault", ["evicted", "damaged", "raises", "short answer"])
def test_a_block_lost_between_lookup_and_load_comes_from_the_next_tier(pool, fault):
    first, second = MemoryTier().fill(range(12)), MemoryTier().fill(range(12))
    victim, load = Name(NAMESPACE, HASHES[5]).key, first.load

    def faulty_load(keys):
        if victim not in keys:
            return load(keys)
        if fault == "raises":
            raise RuntimeError("the server went away")
        spoilt = None if fault == "evicted" else first.blocks[victim][:-1]
        return [] if fault == "short answer" else [spoilt if key == victim else first.blocks[key] for key in keys]

    first.load = faulty_load
    fetch(pool, first, second)
    assert pool.held(HASHES) == list(range(12)) and victim in second.loaded


def test_a_state_lost_between_lookup_and_load_falls_back_to_an_earlier_one(pool):
    tier = MemoryTier().fill([3, 11, 23], C)
    load = tier.load
    tier.load = lambda keys: [None] if keys == [Name(C, HASHES[23]).key] else load(keys)
    fetch(pool, tier, groups=[(Group(stride=4, window=1), [[C]])])
    assert pool.held(HASHES, C) == [11]


def test_a_tier_that_hangs_is_left_behind_and_then_skipped(pool):
    frozen, thaw = MemoryTier(timeout=0.05).fill(range(40)), threading.Event()
    frozen.contains = lambda keys: thaw.wait() and []
    client = connect(pool, frozen)
    fetch(pool, client, MemoryTier().fill(range(7)))
    assert pool.held(HASHES) == list(range(7))
    wait_until(lambda: client.check_overdue() or not client.is_live)
    thaw.set()


def test_a_hit_that_outlasts_the_deadline_keeps_its_head_and_is_reported(pool, caplog):
    class ExpiringCounters(Counters):
        """Ends the fetch's time as soon as it has copied a block."""

        def add(self, name, amount, label=None):
            super().add(name, amount, label)
            if name == "tier_fetched_blocks":
                made.deadline = time.monotonic()

    counters = ExpiringCounters()
    client = connect(pool, MemoryTier().fill(range(40)), counters)
    made = Fetch(pool.store, [client], FetchLimiter(), fetch_request(HASHES), time.monotonic() + 60)
    made.run()
    assert pool.held(HASHES) == [0] and counters.take()["tier_timeouts", "memory://"] == 1
    assert "raise `timeout`" in caplog.text


def test_a_small_pool_keeps_the_head_of_the_hit():
    with contextlib.closing(BarePool(capacity="256KiB")) as pool:
        pool.put(HASHES[:3])
        pool.put(chain("newer", 5))
        fetch(pool, MemoryTier().fill(range(3, 40)))
        held = pool.held(HASHES)
        assert 8 <= len(held) < 13 and held == list(range(len(held)))


def test_a_pool_without_room_for_the_hit_says_so_and_shares_its_room_between_ranks(caplog):
    with contextlib.closing(BarePool(capacity="700KiB")) as pool:
        fetch(pool, MemoryTier().fill(range(40), A).fill(range(40), B), groups=[(Group(), [[A, B]])])
        assert min(len(pool.held(HASHES, namespace)) for namespace in (A, B)) >= 14
    assert "than the pool had room for" in caplog.text


def test_a_hit_that_another_mover_is_copying_is_not_copied_again(pool):
    first, second, gate = MemoryTier().fill(range(40)), MemoryTier().fill(range(40)), threading.Event()
    load = first.load
    first.load = lambda keys: [load(keys), gate.wait()][0]
    with ThreadPoolExecutor(2) as movers:
        fetches = [movers.submit(fetch, pool, first)]
        wait_until(lambda: first.loaded)
        fetches.append(movers.submit(fetch, pool, second, start=3))
        wait_until(lambda: sum(map(len, second.asked)) == 37)
        time.sleep(0.1)
        gate.set()
    assert all(each.result() for each in fetches) and len(pool.held(HASHES)) == 40 and second.loaded == []


def test_a_stopped_mover_costs_the_others_no_hit(pool):
    client = connect(pool, MemoryTier().fill(range(40)))
    with pool.store.directory.open(TABLE_NAME) as table:
        assert locks.try_lock(table, locks.fetch_byte(pool.store.attach().table, HASHES[-1]))
        Fetch(pool.store, [client], FetchLimiter(), fetch_request(HASHES), time.monotonic() + 6).run()
    assert len(pool.held(HASHES)) == 40


def test_a_folders_large_blocks_skip_the_buffers_once_their_size_is_known(tmp_path):
    tier = FolderTier(parse_tier(f"file://{tmp_path}?timeout=60"), Context())
    with contextlib.closing(BarePool(block_bytes=MIN_LOAD_INTO_BYTES)) as pool:
        pool.put(HASHES)
        client = connect(pool, tier)
        client.write_queue.offer(Name(NAMESPACE, each) for each in HASHES)
        client.write_queue.drain(60)
        maintenance.clear(pool.store.attach())
        fetch(pool, client, limit=1)
        tier.load = None
        fetch(pool, client)
        assert len(pool.held(HASHES)) == 40


class InPlaceTier(MemoryTier):
    batching = Batching(min_load_into_bytes=1)

    def load_into(self, key, offset, destinations):
        source = io.BytesIO(self.blocks[key][offset:])
        return sum(source.readinto(destination) for destination in destinations)


def test_any_tier_can_load_in_place(pool):
    tier = InPlaceTier().fill(range(40), A).fill(range(40), B)
    counters = Counters()
    client = connect(pool, tier, counters)
    for limit in (1, 40):  # The first load learns the size of a block.
        fetch(pool, client, groups=[(Group(), [[A, B]])], limit=limit)
    assert pool.held(HASHES, A) == pool.held(HASHES, B) == list(range(40))
    assert len(tier.loaded) == 1 and counters.take()["tier_fetched_blocks", "memory://"] == 80


@pytest.mark.parametrize("failing_offset", [0, 128], ids=["header", "payload"])
@pytest.mark.parametrize("fault", ["raises", "reads nothing", "only claims to read"])
def test_a_block_that_cannot_be_loaded_in_place_is_loaded_plainly(pool, fault, failing_offset):
    tier = InPlaceTier().fill(range(12))
    victim = Name(NAMESPACE, HASHES[5]).key
    load_into = tier.load_into

    def faulty_load_into(key, offset, destinations):
        if (key, offset) != (victim, failing_offset):
            return load_into(key, offset, destinations)
        if fault == "raises":
            raise OSError("the server went away")
        if fault == "reads nothing":
            return 0
        return load_into(key, offset, [memoryview(bytearray(len(each))) for each in destinations])

    tier.load_into = faulty_load_into
    counters = Counters()
    client = connect(pool, tier, counters)
    for limit in (1, 40):
        fetch(pool, client, limit=limit)
    assert pool.held(HASHES) == list(range(12)) and victim in tier.loaded
    assert counters.take() == {("tier_fetched_blocks", "memory://"): 12, ("tier_fetched_bytes", "memory://"): 240_000}


def test_a_tier_that_lost_the_head_of_a_chain_gets_it_back_from_the_pool(pool):
    tier = MemoryTier().fill(range(4, 10))
    pool.put(HASHES[:10])
    fetch(pool, tier, start=6).write_back()
    wait_until(lambda: len(tier.blocks) == 10)
    assert tier.blocks.keys() == MemoryTier().fill(range(10)).blocks.keys()


holes = st.sets(st.integers(0, 39), max_size=4).map(lambda missing: set(range(40)) - missing)
subsets = holes | st.sets(st.integers(0, 39))
group_kinds = st.builds(Group, st.sampled_from([1, 2, 4]), st.sampled_from([None, None, 1, 3]))


def test_the_pool_ends_up_with_the_longest_hit_that_was_possible(pool):
    tier = MemoryTier()
    client = connect(pool, tier)

    @settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
    @given(group_kinds, group_kinds, st.tuples(*[subsets] * 4), st.integers(0, 12), st.integers(13, 40))
    def check(first, second, contents, start, limit):
        groups = [(first, [[A, B], [C]]), (second, [[D]])]
        stored = dict(zip((A, B, C, D), contents, strict=True))
        maintenance.clear(pool.store.attach())
        tier.blocks.clear()
        for namespace, positions in stored.items():
            tier.fill(positions, namespace)

        def longest_hit(held):
            def serves(group, layouts, end):
                positions = range(40)[group.positions(group.needed(end))] if end else ()
                return all(n < start or any(all(n in held[at] for at in each) for each in layouts) for n in positions)

            ends = range(0, limit + 1, alignment([first, second]))
            return max(end for end in ends if all(serves(*group, end) for group in groups))

        fetch(pool, client, groups=groups, start=start, limit=limit)
        assert longest_hit({at: pool.held(HASHES, at) for at in stored}) == longest_hit(stored)

    check()
