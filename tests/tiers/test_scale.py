"""Many requests at once, and long prompts. Gates hold the tier's calls, so that no test depends on speed."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mooncake_conn.counters import Counters
from mooncake_conn.identity import part_digest
from mooncake_conn.pool.index.prefix_index import Group
from mooncake_conn.tiers import Batching
from mooncake_conn.tiers.blocks import Name
from mooncake_conn.tiers.mover import write_queue
from mooncake_conn.tiers.mover.fetch import Fetch
from mooncake_conn.tiers.mover.fetch_limiter import MAX_LONG_FETCHES, FetchLimiter
from mooncake_conn.tiers.mover.lookup_queue import NUM_LOOKUP_THREADS
from mooncake_conn.tiers.mover.write_back import RUN_BLOCKS
from tests.tiers.hosts import NAMESPACE, PATIENCE_SECONDS, BarePool, chain, fetch_request, wait_until
from tests.tiers.test_fetch import HASHES, MemoryTier, connect

RANKS = [part_digest(NAMESPACE, f"rank {rank}") for rank in range(8)]


class Mover:
    """Runs fetches side by side in this process, as the mover's process does."""

    def __init__(self, threads, pool):
        self.pool = pool
        self.tier = MemoryTier(timeout=120)
        self.counters = Counters()
        self.client = connect(pool, self.tier, self.counters)
        self.limiter = FetchLimiter()
        self.gate = threading.Event()
        self._threads = threads

    def hold(self, method):
        """Has the tier's calls of this method wait for the gate, after they are recorded."""
        call = getattr(self.tier, method)

        def held(keys):
            answers = call(keys)
            assert self.gate.wait(PATIENCE_SECONDS)
            return answers

        setattr(self.tier, method, held)

    def new_fetch(self, hashes, seconds=120, **request):
        deadline = time.monotonic() + seconds
        return Fetch(self.pool.store, [self.client], self.limiter, fetch_request(hashes, **request), deadline)

    def start(self, hashes, **request):
        return self._threads.submit(self.new_fetch(hashes, **request).run)

    def serve(self, hashes, **request):
        """Fetches, writes back, and returns the keys that the tier was asked about meanwhile."""
        self.tier.asked.clear()
        fetch = self.new_fetch(hashes, **request)
        fetch.run()
        fetch.write_back()
        self.client.write_queue.drain(PATIENCE_SECONDS)
        return [key for keys in self.tier.asked for key in keys]


@pytest.fixture
def mover():
    with contextlib.closing(BarePool()) as pool, ThreadPoolExecutor(128) as threads:
        made = Mover(threads, pool)
        yield made
        made.gate.set()


def finish(futures):
    for future in futures:
        future.result(PATIENCE_SECONDS)


def test_lookups_that_wait_are_merged_and_each_gets_its_own_answers(mover):
    mover.tier.fill(range(3))
    mover.hold("contains")
    queue = mover.client.lookup_queue
    for number in range(NUM_LOOKUP_THREADS):
        queue.submit([Name(NAMESPACE, HASHES[10 + number])])
        wait_until(lambda number=number: len(mover.tier.asked) > number)
    shared = [queue.submit([Name(NAMESPACE, HASHES[30])]) for _ in range(100)]
    cancelled = queue.submit([Name(NAMESPACE, HASHES[31])])
    unrelated = queue.submit([Name(NAMESPACE, HASHES[position]) for position in (2, 30, 3, 0)])
    assert cancelled.cancel()
    mover.gate.set()
    assert [future.result(PATIENCE_SECONDS) for future in shared] == [[False]] * 100
    assert unrelated.result(PATIENCE_SECONDS) == [True, False, False, True]
    assert [len(keys) for keys in mover.tier.asked[NUM_LOOKUP_THREADS:]] == [4]


def test_requests_that_are_stuck_on_one_block_leave_the_mover_free_for_another(tmp_path, start_host):
    """Opening a pipe blocks, so the shared block does not arrive until the test lets it fail."""
    url = f"file://{tmp_path}?timeout=120"
    shared = chain("shared", 1)
    writer = start_host(url)
    writer.save(shared + HASHES[:8])
    writer.wait_for_count("written_blocks", 9)
    (path,) = tmp_path.glob(f"mckv1/*/*{shared[0].hex()}")
    path.unlink()
    os.mkfifo(path)

    reader = start_host(url).wait_for_tiers()
    handles = [reader.start_fetch(shared + chain(number, 4)) for number in range(100)]
    assert reader.fetch(HASHES[:8]) == list(range(8))
    assert all(map(reader.mover.is_pending, handles))
    with open(path, "wb"):
        path.unlink()
    wait_until(lambda: not any(map(reader.mover.is_pending, handles)))
    assert (reader.count("fetched_blocks"), reader.count("damaged_blocks"), reader.count("timeouts")) == (8, 1, 0)


def test_misses_that_share_their_first_block_are_looked_up_at_the_same_time(mover):
    mover.hold("contains")
    fetches = [mover.start(HASHES[:1] + chain(number, 4)) for number in range(100)]
    wait_until(lambda: len(mover.tier.asked) == NUM_LOOKUP_THREADS, "every thread to be asking")
    mover.gate.set()
    finish(fetches)
    assert {len(keys) for keys in mover.tier.asked} == {1} and not mover.counters


def test_requests_that_wait_for_one_hit_copy_it_once_and_hold_up_no_other(mover):
    mover.tier.fill(range(40)).fill(range(5), RANKS[0])
    mover.tier.batching = Batching(num_loads_ahead=1)  # Or the loads that are held would take every thread.
    load = mover.tier.load

    def load_held_for_the_shared_hit(keys):
        if keys[0].startswith(NAMESPACE.hex()):
            assert mover.gate.wait(PATIENCE_SECONDS)
        return load(keys)

    mover.tier.load = load_held_for_the_shared_hit
    waiting = [mover.start(HASHES + chain(number, 4)) for number in range(100)]
    finish([mover.start(HASHES, groups=[(Group(), [[RANKS[0]]])])])
    assert mover.pool.held(HASHES, RANKS[0]) == list(range(5)) and not any(each.done() for each in waiting)
    mover.gate.set()
    finish(waiting)
    assert mover.pool.held(HASHES) == list(range(40)) and len(mover.tier.loaded) == 45


def test_while_every_turn_is_taken_a_miss_ends_and_a_hit_counts_its_timeout(mover):
    mover.tier.fill(range(40))
    with contextlib.ExitStack() as held:
        for _ in range(MAX_LONG_FETCHES):
            assert mover.limiter.take(0, held)
        finish([mover.start(chain("miss", 40))])
        assert not mover.counters
        finish([mover.start(HASHES, seconds=0.2)])
        assert mover.counters.take() == {("tier_timeouts", "memory://"): 1} and not mover.tier.loaded
    finish([mover.start(HASHES)])
    assert mover.pool.held(HASHES) == list(range(40))


class TestAPromptThatThePoolHas:
    GROUPS = ((Group(), [RANKS]),)
    DOCUMENT = chain("document", 3 * RUN_BLOCKS + 5)

    @pytest.fixture
    def mover(self, mover, monkeypatch):
        """Its queue is small, so that it remembers fewer blocks than the document has, as at 128k tokens."""
        monkeypatch.setattr(write_queue, "MAX_QUEUED_BLOCKS", 2 * len(RANKS) * RUN_BLOCKS)
        mover.pool.block_bytes = 100
        for namespace in RANKS:
            mover.pool.put(self.DOCUMENT, namespace)
        return mover

    def ask(self, mover, question, start):
        return mover.serve(self.DOCUMENT + chain(question, 2), start=start, groups=self.GROUPS)

    def heal(self, mover, start):
        for _ in range(4):  # Each request offers as much as the queue has room for.
            self.ask(mover, "healing", start)
        assert len(mover.tier.blocks) == len(RANKS) * len(self.DOCUMENT)

    @pytest.mark.parametrize("start", [0, len(DOCUMENT)])
    def test_is_offered_to_the_tier_once_and_then_costs_only_its_missing_block(self, mover, start):
        self.heal(mover, start)
        missing = chain("new", 1)[0]
        assert self.ask(mover, "new", start) == [Name(namespace, missing).key for namespace in RANKS]

    def test_is_offered_again_after_a_while(self, mover, monkeypatch):
        self.heal(mover, 0)
        del mover.tier.blocks[Name(RANKS[3], self.DOCUMENT[0]).key]
        monkeypatch.setattr(write_queue, "RECHECK_SECONDS", 0)
        self.ask(mover, "later", 0)
        assert len(mover.tier.blocks) == len(RANKS) * len(self.DOCUMENT)
