"""Things that go wrong between a lookup and a load, or during a save."""

import os
from unittest import mock

import pytest

from mooncake_conn import Pool
from mooncake_conn.client import ModelCache
from mooncake_conn.pool.segments import buffers, kernel
from tests.conftest import delete_pool
from tests.plugins.rig import prompt
from tests.plugins.support import (
    assert_nothing_left,
    counts,
    faults,
    gauges,
    hit,
    segments,
    serve,
)

TOKENS = prompt(100)


def overwrite(file, other):
    with file.open("r+b") as stream:
        stream.seek(500)
        stream.write(b"wrong")


def swap(file, other):
    file.unlink()
    os.link(other, file)


HARMS = {
    "deleted": lambda file, other: file.unlink(),
    "truncated": lambda file, other: os.truncate(file, 100),
    "overwritten": overwrite,
    "swapped": swap,
}


def after_the_lookup(engine, action):
    """Acts once, when the next load has been planned and has not yet run."""
    connector = engine.connector

    def act_then_send(output):
        metadata = type(connector).build_connector_meta(connector, output)
        if metadata.loads:
            del connector.build_connector_meta
            action()
        return metadata

    connector.build_connector_meta = act_then_send


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("options", [{}, {"tp": 2, "async_scheduling": True}], ids=str)
def test_harmed_blocks_cost_one_recomputation_and_are_replaced(make_engine, either_copier, pool_name, harm, options):
    engine = make_engine(**options)
    serve(engine, TOKENS)
    other = segments(pool_name, TOKENS, 0)[0]
    after_the_lookup(engine, lambda: [HARMS[harm](segments(pool_name, TOKENS, block)[-1], other) for block in (2, 5)])
    assert [hit(engine, TOKENS) for _ in range(2)] == [32, 96]
    assert faults(engine) == {"failed_loads damaged": 1}


@pytest.mark.parametrize("shape", ["full", "sliding", "hybrid"])
def test_blocks_evicted_after_the_lookup_are_recomputed(make_engine, either_copier, pool_name, shape):
    engine = make_engine(shape=shape)
    serve(engine, TOKENS)
    with Pool(pool_name) as pool:
        after_the_lookup(engine, pool.clear)
        assert [hit(engine, TOKENS) for _ in range(2)] == [0, 96]
    assert faults(engine) == {"failed_loads missing": 1}
    assert counts(engine)["asked_tokens"] == 300


def test_a_failed_load_keeps_the_local_hit_before_it(make_engine, pool_name):
    first, second = make_engine(), make_engine()
    serve(second, TOKENS[:40])
    serve(first, TOKENS)
    after_the_lookup(second, segments(pool_name, TOKENS, 2)[0].unlink)
    result = serve(second, TOKENS)
    assert (result.reused, result.hit) == (32, 0)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_sibling_never_reads_a_failed_load(make_engine, either_copier, pool_name, async_scheduling):
    engine = make_engine(async_scheduling=async_scheduling)
    serve(engine, TOKENS)
    engine.reset_prefix_cache()
    after_the_lookup(engine, segments(pool_name, TOKENS, 1)[0].unlink)
    results = [engine.add(TOKENS, 3) for _ in range(3)]
    engine.run()
    assert all(result.tokens == result.expected for result in results)
    # A sibling whose own load ends late may find what the first has computed since.
    assert results[0].reused == 16 and all(result.reused in (16, 96) for result in results)
    assert hit(engine, TOKENS) == 96


@pytest.mark.parametrize("num_steps", range(6))
@pytest.mark.parametrize("shape", ["full", "hybrid"])
def test_an_abort_at_any_stage_leaks_nothing(make_engine, use_staging, shape, num_steps):
    gate = use_staging()
    engine = make_engine(shape=shape, max_batch_tokens=32, tp=2)
    serve(engine, TOKENS[:50])
    engine.reset_prefix_cache()
    gate.clear()
    result = engine.add(prompt(200), max_tokens=5)
    for step in range(num_steps):  # Queued, loading twice, then prefilling with saves under way.
        if step == 2:
            gate.set()
            while not engine.step():
                pass
            gate.clear()
        engine.step()
    engine.abort(result.id)
    engine.step()
    gate.set()
    engine.run()
    assert_nothing_left(engine)
    assert result.finish_reason == "abort"
    assert hit(engine, prompt(200)) >= 48


def test_everything_deleted_under_two_engines_recovers_into_one_pool(make_engine, either_copier, pool_name):
    first, second = make_engine(tp=2), make_engine()
    assert [hit(engine, TOKENS) for engine in (first, second)] == [0, 96]
    delete_pool(pool_name)
    assert [hit(engine, TOKENS) for engine in (second, first)] == [0, 96]
    assert [hit(engine, prompt(40, seed=1)) for engine in (first, second)] == [0, 32]
    assert "2 other engines" in make_engine().messages("INFO")[0]


def test_a_pool_that_cannot_be_opened_costs_a_warning_and_the_hits(make_engine):
    engine = make_engine({"directory": "/proc/no/such/folder"})
    assert [hit(engine, TOKENS) for _ in range(2)] == [0, 0]
    (warning,) = engine.messages("WARNING")
    assert "cannot be used" in warning
    assert (gauges(engine)["sharing"], faults(engine)) == (0, {"skipped_saves error": 12})


@pytest.mark.parametrize(("owner", "method"), [(buffers.Pieces, "fill_from"), (ModelCache, "plan_load")])
def test_an_error_in_a_load_recomputes(make_engine, either_copier, monkeypatch, owner, method):
    monkeypatch.setattr(kernel, "is_native", False)  # Its twin can fail in the middle of a batch.
    engine = make_engine(tp=2)
    serve(engine, TOKENS)
    engine.reset_prefix_cache()
    monkeypatch.setattr(owner, method, mock.Mock(side_effect=KeyError("a bug")))
    result = engine.generate(TOKENS, 3)
    engine.assert_idle()
    assert (result.reused, result.tokens, sum(faults(engine).values())) == (0, result.expected, 1)


def test_an_error_in_a_save_publishes_nothing(make_engine, either_copier, pool_name, monkeypatch):
    monkeypatch.setattr(kernel, "is_native", False)
    engine = make_engine()
    with mock.patch.object(buffers.Pieces, "copy_to", side_effect=KeyError("a bug")):
        results = [engine.generate(prompt(100, seed), 3) for seed in range(2)]
    assert all(result.tokens == result.expected for result in results)
    assert (segments(pool_name), faults(engine), len(engine.messages("ERROR"))) == ([], {"skipped_saves error": 12}, 1)


@pytest.mark.every_release
def test_a_failed_load_that_needs_more_blocks_lets_those_behind_it_go_on(make_engine, pool_name):
    """From its first token, a sliding window takes more blocks than vLLM had reserved for the load."""
    engine = make_engine(shape="sliding", num_blocks=20, max_batch_tokens=128)
    prompts = [prompt(117), prompt(70, seed=1)]
    for tokens in prompts:
        serve(engine, tokens)
    engine.reset_prefix_cache()
    for file in segments(pool_name, prompts[0], 6):
        file.unlink()
    results = [engine.add(tokens, 3) for tokens in prompts]
    engine.run()
    assert [(each.tokens, each.reused) for each in results] == [(results[0].expected, 0), (results[1].expected, 64)]
