"""Eviction and sizing as an engine's requests drive them."""

import random

import numpy as np
import pytest

from mooncake_conn import block_hashes
from mooncake_conn.cli.inspect import attached
from mooncake_conn.cli.simulation import lru_hits, pool_hits
from mooncake_conn.cli.sizing import read_sizing
from mooncake_conn.client import prefill_board, prefill_lock, stats
from mooncake_conn.pool.index.table import Field, hash_keys
from mooncake_conn.settings import Settings
from tests.plugins.rig import prompt
from tests.plugins.support import BLOCK, counts, faults, gauges, hit, segments
from tests.tiers.hosts import wait_until

SLOT_BYTES = 8192


def pool_of(num_blocks):
    """Settings for a pool of about so many of the rig's blocks."""
    return {"capacity": num_blocks * SLOT_BYTES * 17 // 16 + 24_000}


def reused(engine, tokens, max_tokens=1):
    result = engine.generate(tokens, max_tokens)
    assert result.tokens == result.expected
    return result.reused


def keys_of(prompts):
    return [hash_keys(block_hashes(tokens, BLOCK)) for tokens in prompts]


def test_generated_blocks_advance_no_clock_and_refresh_nothing(make_engine, pool_name):
    engine = make_engine(tp=2)
    result = engine.generate(prompt(70), 100)
    with attached(Settings(pool=pool_name)) as (_, slots):
        rows = slots.table.rows
        assert slots.table.header[Field.CLOCK] == 1
        assert rows.tick[rows.blocks()].tolist() == [1] * 2 * 10
    assert hit(engine, prompt(70) + result.tokens) == 160


def test_a_running_request_keeps_its_head_while_others_turn_the_pool_over(make_engine):
    engine, other = make_engine(pool_of(48)), make_engine(pool_of(48))
    result = engine.add(prompt(130), 12 * BLOCK)
    for number in range(1, 25):
        assert reused(other, prompt(70, number)) == 0
        for _ in range(BLOCK // 2):
            engine.step()
    engine.run()
    assert result.tokens == result.expected
    assert hit(other, prompt(130) + result.tokens) == 20 * BLOCK
    assert not faults(engine)


def test_running_requests_on_one_document_keep_it_and_their_own_ends(make_engine):
    engine, other = (make_engine(pool_of(220), num_blocks=256) for _ in range(2))
    assert reused(other, prompt(230 * BLOCK, 100)) == 0  # The pool is full, as it is for most of its life.
    prompts = [prompt(70 * BLOCK) + prompt(40 * BLOCK + 2, seed) for seed in (101, 102)]
    results = [engine.add(tokens, 12 * BLOCK) for tokens in prompts]
    for number in range(1, 25):
        for _ in range(BLOCK // 2):
            engine.step()
        assert reused(other, prompt(8 * BLOCK + 1, number)) == 0
    engine.run()
    for tokens, result in zip(prompts, results, strict=True):
        assert result.tokens == result.expected
        other.reset_prefix_cache()
        assert hit(other, tokens + result.tokens) == 122 * BLOCK
    assert not faults(engine)


def test_after_long_answers_new_documents_hit_as_under_lru(make_engine, pool_name):
    engine, generator = make_engine(pool_of(84), prefix_caching=False), random.Random(0)
    for _ in range(15):
        for _ in range(8):
            engine.add(prompt(4 * BLOCK + 1, generator.randrange(30)), 3 * BLOCK)
        engine.run()
    prompts = [prompt(4 * BLOCK + 1, 100 + generator.randrange(25)) for _ in range(150)]
    num_hits = sum(reused(engine, tokens) for tokens in prompts) // BLOCK
    assert num_hits >= 0.98 * lru_hits(keys_of(prompts), len(segments(pool_name)))


def questions(count):
    """Questions on documents of unequal popularity."""
    generator = np.random.default_rng(0)
    weights = 1 / np.arange(1, 121) ** 0.7
    documents = generator.choice(120, count, p=weights / weights.sum()).tolist()
    return [prompt(BLOCK * (2 + each % 5), each) + prompt(20, 1000 + number) for number, each in enumerate(documents)]


def hit_rate(engine, prompts):
    num_hit_tokens = sum(reused(engine, tokens) for tokens in prompts)
    assert counts(engine)["hit_tokens"] == num_hit_tokens
    return num_hit_tokens / sum(map(len, prompts))


def test_sizing_and_replay_agree_with_engines_that_really_have_those_capacities(make_engine, pool_name, pool_dir):
    prompts, settings = questions(300), Settings(pool=pool_name)
    really = {1: hit_rate(make_engine(pool_of(100), prefix_caching=False), prompts)}
    replayed = pool_hits(keys_of(prompts), len(segments(pool_name))) * BLOCK / sum(map(len, prompts))
    assert replayed == pytest.approx(really[1], abs=0.01)

    with attached(settings) as (_, slots):
        sizing = {point["capacity_ratio"]: point["hit_rate"] for point in read_sizing(slots, settings)["sizing"]}
        capacity = slots.table.capacity
    for ratio in (0.25, 0.5, 2, 4):
        other_pool = {"directory": str(pool_dir / str(ratio)), "capacity": int(capacity * ratio)}
        really[ratio] = hit_rate(make_engine(other_pool, prefix_caching=False), prompts)
    assert sizing == pytest.approx(really, abs=0.05)
    assert really[4] > really[0.25] + 0.3


def overload(engine, num_rounds):
    """Sessions of ten blocks take turns, and need twice the pool. Returns the last round's share of hits."""
    for _ in range(num_rounds):
        num_hit_tokens = sum(reused(engine, prompt(10 * BLOCK + 1, 500 + number)) for number in range(20))
    return num_hit_tokens / (20 * 10 * BLOCK)


@pytest.fixture
def overloaded(make_engine):
    """An engine whose pool has learnt to evict its newest blocks first."""
    engine = make_engine(pool_of(100), prefix_caching=False)
    assert overload(engine, 7) >= 0.4
    return engine


def test_overload_shows_in_the_metrics(make_engine, monkeypatch):
    monkeypatch.setattr(stats, "GAUGE_SECONDS", 0)
    engine = make_engine(pool_of(100), prefix_caching=False)
    overload(engine, 8)
    shown = gauges(engine)
    total = counts(engine)
    assert shown["pool_hit_rate 1"] == pytest.approx(total["hit_tokens"] / total["asked_tokens"], abs=0.02)
    assert shown["pool_hit_rate 0.5"] < shown["pool_hit_rate 1"] < shown["pool_hit_rate 8"] - 0.15
    assert total["pool_evictions"] > 500 and shown["pool_evicted_age_seconds"] > 0


def test_under_overload_a_waiter_gets_the_prefill_that_it_waited_for(overloaded, make_engine, monkeypatch):
    for name in ("GRACE_SECONDS", "MAX_SECONDS_WITHOUT_BLOCKS"):
        monkeypatch.setattr(prefill_lock, name, 600)
    monkeypatch.setattr(prefill_board, "STOPPED_AFTER_SECONDS", 600)
    holder, waiter = (make_engine(pool_of(100), max_batch_tokens=256) for _ in range(2))
    tokens = prompt(60 * BLOCK + 1)
    first = holder.add(tokens)
    holder.step()
    second = waiter.add(tokens)
    assert not waiter.step()
    while first.finish_reason is None:
        overload(overloaded, 1)
        holder.step()
    holder.run()
    overload(overloaded, 1)
    waiter.run()
    assert (second.tokens, second.reused, counts(waiter)["waits"]) == (second.expected, 60 * BLOCK, 1)


def test_under_overload_a_decoder_gets_its_prompt(overloaded, make_engine):
    producer, decoder = (make_engine(pool_of(100), role=role) for role in ("kv_producer", "kv_consumer"))
    result = producer.generate(prompt(500), extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    overload(overloaded, 3)
    assert hit(decoder, prompt(500), extra_args={"kv_transfer_params": result.kv_transfer_params}) == 496
    assert overload(overloaded, 4) >= 0.4


@pytest.mark.tier
def test_under_overload_a_fetch_from_a_tier_stays_until_its_request_runs(
    overloaded, make_engine, pool_name, pool_dir, tmp_path
):
    tiers = {"tiers": [f"file://{tmp_path}?timeout=60"]}
    tokens = prompt(30 * BLOCK + 1)
    reused(make_engine({"directory": str(pool_dir), **tiers}), tokens)
    wait_until(lambda: len(list(tmp_path.glob("mckv1/??/*"))) == 30)
    reader = make_engine(pool_of(100) | tiers)
    result = reader.add(tokens)
    reader.step()
    wait_until(lambda: segments(pool_name, tokens, 29))
    overload(overloaded, 2)
    reader.run()
    assert (result.tokens, result.reused) == (result.expected, 30 * BLOCK)


def test_an_engine_that_never_loads_asks_for_no_more_memory(make_engine, pool_name):
    engine = make_engine(role="kv_producer", num_blocks=16, settings=pool_of(40))
    assert [reused(engine, prompt(65, seed=number % 20)) for number in range(150)] == [0] * 150
    with attached(Settings(pool=pool_name)) as (store, slots):
        assert slots.table.header[Field.EVICTIONS] > 0
        assert read_sizing(slots, store.settings)["sizing_advice"].startswith("Hardly any prompt")
