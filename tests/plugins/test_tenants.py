"""Shares, retention and expiry, as an engine's requests drive them."""

import itertools

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.cli.program import Program
from tests.plugins.rig import prompt
from tests.plugins.support import faults, hit, only_warning, serve
from tests.plugins.test_eviction import pool_of

NUM_BLOCKS = 48
SESSION = prompt(130)
HIT = 128
_seeds = itertools.count(1)


@pytest.fixture
def engine(make_engine):
    return make_engine(pool_of(NUM_BLOCKS))


def retain(seconds):
    return {"extra_args": {"kv_transfer_params": {"retain_seconds": seconds}}}


def hint(action="cpu.retain", version="1.0", **payload):
    return {"hints": KvHintsEnvelope("0.1", "message", [KvHintAction("action", action, version, payload)])}


def flood(engine, salt=None, times=3, **options):
    for _ in range(times * NUM_BLOCKS // 8):
        seed = next(_seeds)
        serve(engine, prompt(130, seed), 1, salt=str(seed) if salt == "new" else salt, **options)


@pytest.mark.parametrize("salt", [None, "loud", "new"])
@pytest.mark.parametrize("options", [{}, retain(600)], ids=["plain", "retained"])
def test_a_flood_costs_a_quiet_tenant_no_hit(engine, make_engine, salt, options):
    assert [hit(engine, SESSION, salt="quiet") for _ in range(2)] == [0, HIT]
    flood(make_engine(), salt, times=10, **options)
    assert hit(engine, SESSION, salt="quiet") == HIT
    assert not faults(engine)


@pytest.mark.parametrize("shape", ["sliding", "hybrid"])
def test_a_share_holds_windows_and_states(make_engine, shape):
    engine = make_engine(pool_of(4 * NUM_BLOCKS), shape=shape)
    assert [hit(engine, SESSION, salt="quiet") for _ in range(2)] == [0, HIT]
    flood(engine, "loud", times=12)
    assert hit(engine, SESSION, salt="quiet") == HIT


@pytest.mark.every_release
@pytest.mark.parametrize("options", [retain(300), retain(299.5), hint(ttl_s=300), hint()], ids=range(4))
def test_a_retained_session_outlasts_a_flood_until_its_time_is_up(engine, skip_time, options):
    history = SESSION + serve(engine, SESSION, 20, **options).tokens
    skip_time(200)
    flood(engine)
    assert hit(engine, history) == HIT + 16
    skip_time(50)
    flood(engine)
    assert hit(engine, history) == HIT + 16  # The use in between has neither ended the time nor renewed it.
    skip_time(50)
    flood(engine)
    assert hit(engine, history) == 0


def test_retention_counts_from_the_end_of_a_long_request(engine, skip_time):
    engine.add(SESSION, 10, **retain(60))
    for _ in range(5):
        engine.step()
    skip_time(100)
    engine.run()
    flood(engine)
    assert hit(engine, SESSION) == HIT


@pytest.mark.parametrize("options", [retain(0), hint("cpu.release")], ids=["zero", "release"])
def test_a_request_can_end_retention(engine, options):
    serve(engine, SESSION, **retain(600))
    serve(engine, SESSION, **options)
    flood(engine)
    assert hit(engine, SESSION) == 0


def test_no_client_fills_the_pool_with_retained_blocks(engine):
    flood(engine, "new", **retain(3600))
    sessions = [prompt(130, next(_seeds)) for _ in range(2)]
    assert [hit(engine, each) for each in 2 * sessions] == [0, 0, HIT, HIT]


def test_many_salts_with_shares_retain_no_more_than_half_of_the_pool(make_engine):
    engine = make_engine(pool_of(4 * NUM_BLOCKS))
    for salt in "abcdefgh":
        assert [hit(engine, prompt(17), salt=salt) for _ in range(2)] == [0, 16]
    for salt in "abcdefgh":
        flood(engine, salt, times=1, **retain(3600))
    sessions = [prompt(130, next(_seeds)) for _ in range(6)]
    hits = [hit(engine, each, salt="team") for each in 3 * sessions]
    assert hits[-6:] == [HIT] * 6


def test_a_first_turn_is_retained_through_another_tenants_retained_flood(engine):
    serve(engine, SESSION, salt="new here", **retain(600))
    flood(engine, "loud", **retain(600))
    assert hit(engine, SESSION, salt="new here") == HIT


def test_a_request_that_runs_for_longer_than_the_ttl_keeps_its_prompt(make_engine, skip_time):
    engine = make_engine({"ttl": "5m"})
    result = engine.add(SESSION, 100)
    while engine.has_work:
        engine.step()
        skip_time(4)
    assert hit(engine, SESSION + result.tokens) == 224


@pytest.mark.parametrize("value", [-1, "60", True, [60], float("nan")], ids=repr)
def test_a_wrong_time_is_ignored_with_one_warning(engine, value):
    assert [hit(engine, SESSION, **retain(value)) for _ in range(2)] == [0, HIT]
    assert f"retain_seconds of {value!r} is ignored" in only_warning(engine)


def test_a_long_time_is_cut_to_an_hour(engine, skip_time):
    serve(engine, SESSION, **retain(float("inf")))
    assert "retained for 3600 s" in only_warning(engine)
    skip_time(3500)
    flood(engine)
    assert hit(engine, SESSION) == HIT


def test_a_hit_in_vllms_own_cache_counts_as_a_use_and_an_expired_prompt_is_saved_again(make_engine, skip_time):
    engine = make_engine({"ttl": "1h"})
    serve(engine, SESSION)
    skip_time(3000)
    assert serve(engine, SESSION).hit == 0
    skip_time(3000)
    assert hit(engine, SESSION) == HIT
    skip_time(3600)
    assert [hit(engine, SESSION) for _ in range(2)] == [0, HIT]
    assert not faults(engine)


def test_the_command_counts_and_erases_all_parts_of_a_tenants_blocks(make_engine, pool_name):
    engine, cli = make_engine(tp=2), Program("--pool", pool_name)
    assert [hit(engine, SESSION, salt=salt) for salt in ("ours", "theirs", "ours")] == [0, 0, HIT]
    (tenant,) = cli.json("status", "--salt", "ours")["pools"][0]["tenants"]
    assert (tenant["blocks"], tenant["asked_tokens"], tenant["hit_tokens"]) == (16, 260, HIT)
    assert cli.json("clear", "--yes", "--salt", "ours")["blocks"] == 16
    assert [hit(engine, SESSION, salt=salt) for salt in ("ours", "theirs")] == [0, HIT]
    assert not any("ours" in message for message in engine.messages())
