"""Fair shares, on the pool's own table and eviction. tests/plugins/test_tenants.py has them on an engine."""

import itertools

import numpy as np
import pytest

from mooncake_conn.cli.simulation import SimulatedPool
from mooncake_conn.pool.eviction import shares, victims
from mooncake_conn.pool.segments.stamp import tenant_of
from tests.benchmarks.eviction import keys_of, short_agents, span

NUM_BLOCKS = 200


class Traffic:
    def __init__(self, folder, num_blocks=NUM_BLOCKS):
        self._pool = SimulatedPool(str(folder), num_blocks)
        self._num_blocks = num_blocks
        self._numbers = itertools.count(10_000)

    def send(self, salt, blocks):
        return self._pool.serve(*keys_of([blocks]), tenant_of(salt))

    def new(self, count):
        return span(next(self._numbers), count)

    def flood(self, salt="loud", *, length=20, head=(), times=10):
        """Without a salt, each request has a new one."""
        for _ in range(times * self._num_blocks // length):
            blocks = self.new(length)
            self.send(salt or str(blocks[0]), [*head, *blocks])


@pytest.fixture
def traffic(pool_dir):
    return Traffic(pool_dir)


FLOODS = {
    "one salt": {},
    "new salts": {"salt": None},
    "with a system prompt": {"head": span(7, 30)},
    "of prompts larger than the pool": {"length": 2 * NUM_BLOCKS},
}


@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_flood_leaves_a_quiet_tenants_prompts(traffic, monkeypatch, flood, is_sampled):
    if is_sampled:
        monkeypatch.setattr(victims, "WINDOW_ROWS", 64)
        monkeypatch.setattr(victims, "SAMPLE_ROWS", 64)
    prompts = [span(number, 12) for number in range(1, 5)]
    for prompt in prompts:
        assert [traffic.send("quiet", prompt + traffic.new(1)) for _ in range(3)] == [0, 12, 12]
    for _ in range(2):  # By the second, the history has forgotten the prompts before their last hit.
        traffic.flood(**flood, times=20)
        assert [traffic.send("quiet", prompt + traffic.new(1)) for prompt in prompts] == [12] * 4


def test_without_a_salt_of_its_own_the_same_prompt_is_evicted(traffic):
    assert [traffic.send("loud", span(1, 12)) for _ in range(2)] == [0, 12]
    traffic.flood()
    assert traffic.send("loud", span(1, 12)) == 0


def test_a_quiet_tenants_chats_grow_through_a_flood(traffic):
    assert [traffic.send("quiet", span(1, length)) for length in (8, 12)] == [0, 8]
    hits = []
    for length in range(16, 40, 4):
        traffic.flood(times=2)
        hits.append(traffic.send("quiet", span(1, length)))
    assert hits == list(range(12, 36, 4))


def test_room_that_a_tenant_does_not_need_goes_to_another(traffic):
    sessions = [span(number, 20) for number in range(2, 10)]
    for _ in range(60):
        quiet_hit = traffic.send("quiet", span(1, 4) + traffic.new(4))
        hits = [traffic.send("busy", session) for session in sessions]
    assert (quiet_hit, hits) == (4, [20] * 8)


def test_a_tenant_keeps_no_more_than_its_share_from_a_newcomer(traffic):
    for _, number in itertools.product(range(3), range(1, 10)):
        traffic.send("first", span(number, 20))
    assert [traffic.send("new", span(20, NUM_BLOCKS)) for _ in range(2)] == [0, pytest.approx(NUM_BLOCKS / 2, abs=5)]
    assert sum(traffic.send("first", span(number, 20)) for number in range(9, 5, -1)) == 80


def test_a_share_ends_an_hour_after_the_last_use(traffic, skip_time):
    traffic.send("quiet", span(1, 12))
    for minutes, expected in [(0, 12), (59, 12), (59, 12), (62, 0)]:
        skip_time(60 * minutes)
        traffic.flood(times=2 if minutes else 0)
        assert traffic.send("quiet", span(1, 12)) == expected


def test_tenants_of_long_ago_leave_their_places_to_new_ones(traffic, skip_time):
    for number, _ in itertools.product(range(1, 50), range(10)):
        traffic.send(str(number), span(number, 1))
    skip_time(2 * 3600)
    assert [traffic.send("quiet", span(99, 50)) for _ in range(2)] == [0, 50]
    traffic.flood()
    assert traffic.send("quiet", span(99, 50)) == 50


def test_new_salts_that_each_hit_once_leave_a_regular_tenant_its_share(traffic):
    assert [traffic.send("quiet", span(1, 40)) for _ in range(3)] == [0, 40, 40]
    for _ in range(500):
        blocks = traffic.new(4)
        assert [traffic.send(str(blocks[0]), blocks) for _ in range(2)] == [0, 4]
    assert traffic.send("quiet", span(1, 40)) == 40


@pytest.mark.parametrize("num_teams", [31, 32, 40])
def test_a_full_list_of_teams_keeps_its_shares(traffic, num_teams):
    teams = range(1, num_teams + 1)
    for _, team in itertools.product(range(10), teams):
        traffic.send(str(team), span(team, 3))
    traffic.flood()
    assert sum(traffic.send(str(team), span(team, 3)) for team in teams) >= 3 * 31


def test_a_salt_for_each_user_hits_as_often_as_none(pool_dir):
    requests = short_agents(np.random.default_rng(0))[:1500]
    hits = []
    for has_salts in (False, True):
        (pool_dir / str(has_salts)).mkdir()
        traffic = Traffic(pool_dir / str(has_salts), 500)
        hits.append(sum(traffic.send(str(blocks[0]) if has_salts else None, blocks) for blocks in requests))
    assert hits[1] >= 0.98 * hits[0] > 0


def test_one_tenant_pays_nothing_for_shares(traffic, monkeypatch):
    monkeypatch.setattr(shares.Shares, "_read", None)
    traffic.flood(head=span(1, 5), times=3)
    assert traffic.send("loud", span(1, 5)) == 5
