"""Requests in one engine that need the same pooled blocks share one load."""

import pytest

from tests.plugins.rig import HASHES_LOOKAHEAD, prompt
from tests.plugins.support import BLOCK, assert_nothing_left, counts, faults, segments, serve

PREFIX = prompt(320)


def add_siblings(engine, tail=9):
    return [engine.add(PREFIX + prompt(tail, seed), max_tokens=4) for seed in range(1, 9)]


def finish(engine, results):
    engine.run()
    assert all(result.tokens == result.expected for result in results)
    assert_nothing_left(engine)


@pytest.mark.every_release
@pytest.mark.parametrize("is_async", [False, True])
def test_eight_siblings_load_once_and_share_the_blocks(make_engine, either_copier, is_async):
    serve(make_engine(), PREFIX)
    engine = make_engine(async_scheduling=is_async)
    results = add_siblings(engine)
    while not all(result.tokens for result in results):
        engine.step()
        assert engine.scheduler.get_kv_cache_usage() * 255 < len(PREFIX) // BLOCK + len(results) + 0.5
    finish(engine, results)
    assert [result.reused for result in results] == [320] * 8
    assert counts(engine)["hit_tokens"] == 320


@pytest.mark.parametrize("tail", [9, 40])
@pytest.mark.parametrize("shape", ["sliding", "hybrid", "mixed_blocks"])
def test_siblings_share_windows_and_states(make_engine, shape, tail):
    serve(make_engine(shape=shape), [*PREFIX, 1])
    engine = make_engine(shape=shape)
    results = add_siblings(engine, tail)
    finish(engine, results)
    assert [result.reused for result in results] == [320] * 8
    assert counts(engine)["hit_tokens"] == 320


def test_siblings_with_a_drafter_load_most_of_their_prefix_once(make_engine):
    options = {"speculation": "eagle", "draft_looks_ahead": HASHES_LOOKAHEAD}
    serve(make_engine(**options), [*PREFIX, 1])
    engine = make_engine(**options)
    results = add_siblings(engine)
    finish(engine, results)
    assert min(result.reused for result in results) >= 320 - BLOCK
    assert counts(engine)["hit_tokens"] <= 320 + 7 * BLOCK


def test_equal_prompts_that_end_on_a_boundary_load_their_last_block_side_by_side(make_engine):
    serve(make_engine(), PREFIX)
    engine = make_engine()
    results = add_siblings(engine, tail=0)
    for _ in range(3):  # The first load, the others' loads, and their last tokens.
        engine.step()
    assert all(result.tokens for result in results)
    finish(engine, results)
    assert counts(engine)["hit_tokens"] == 319 + 7 * 15


def test_without_vllms_own_cache_nobody_waits(make_engine):
    serve(make_engine(), PREFIX)
    engine = make_engine(prefix_caching=False)
    results = add_siblings(engine)
    engine.step()
    assert counts(engine)["hit_tokens"] == 8 * 320
    finish(engine, results)


def test_a_short_overlap_does_not_wait_for_a_long_load(make_engine):
    serve(make_engine(), PREFIX)
    engine = make_engine()
    results = [engine.add([*PREFIX, 1]), engine.add(PREFIX[:32] + prompt(9, 1))]
    engine.step()
    assert counts(engine)["hit_tokens"] == 320 + 32
    finish(engine, results)


def test_an_aborted_load_releases_its_siblings(make_engine, use_staging):
    serve(make_engine(), PREFIX)
    gate = use_staging()
    engine = make_engine()
    gate.clear()
    first, *others = add_siblings(engine)
    engine.step()
    engine.abort(first.id)
    engine.step()
    assert others[0].request.status.name == "WAITING_FOR_REMOTE_KVS"
    gate.set()
    finish(engine, others)
    assert [result.reused for result in others] == [320] * 7
    assert counts(engine)["hit_tokens"] <= 2 * 320


def test_a_failed_load_releases_its_siblings(make_engine, pool_name):
    serve(make_engine(), PREFIX)
    for file in segments(pool_name, PREFIX, 10):
        file.unlink()
    engine = make_engine()
    results = add_siblings(engine)
    finish(engine, results)
    assert sum(faults(engine).values()) == 1
    assert [result.reused for result in results] == [160] + [320] * 7
