"""With --prefix-match-unit, a model with recurrent layers hits as far in the pool as in vLLM's own cache."""

import numpy as np
import pytest

from mooncake_conn import block_hashes
from mooncake_conn.client import prefill_board, prefill_lock
from tests.plugins.rig import HASHES_LOOKAHEAD, prompt
from tests.plugins.support import assert_nothing_left, counts, faults, hit, segments, serve

UNIT = 16
FINE = {"shape": "hybrid", "block_size": 64, "engine_args": {"prefix_match_unit": UNIT}}


def tail_files(pool_name, tokens, num_tokens):
    ending = block_hashes(tokens, UNIT)[num_tokens // UNIT - 1].hex()
    return [file for file in segments(pool_name) if file.name.endswith(ending)]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.every_release),
        {"async_scheduling": True},
        {"tp": 2},
        {"max_batch_tokens": 64},
    ],
    ids=str,
)
def test_the_pool_hits_as_far_as_vllms_own_cache(make_engine, either_copier, options):
    first, second = (make_engine(**FINE | options) for _ in range(2))
    for seed, length in enumerate([250, 241, 240, 40, 257, 200]):
        serve(first, prompt(length, seed), max_tokens=1)
        own_hit = serve(first, prompt(length, seed)).reused
        assert hit(second, prompt(length, seed), max_tokens=40) == own_hit == (length - 1) // UNIT * UNIT
        assert hit(second, prompt(length + 90, seed)) >= own_hit
    assert faults(second) == {}


def test_a_drafters_tail_is_right(make_engine, either_copier):
    first, second = (make_engine(**FINE, speculation="eagle", draft_looks_ahead=HASHES_LOOKAHEAD) for _ in range(2))
    serve(first, prompt(250))
    assert hit(second, prompt(250), max_tokens=20) >= 224


def test_a_prompt_that_parts_before_the_tail_hits_the_last_whole_block(make_engine):
    serve(make_engine(**FINE), prompt(250))
    assert hit(make_engine(**FINE), prompt(230) + prompt(30, seed=1)) == 192


def test_a_tail_continues_vllms_own_hit_and_is_continued(make_engine):
    first, second = (make_engine(**FINE) for _ in range(2))
    serve(second, prompt(100))
    assert hit(first, prompt(250)) == 96
    result = serve(second, prompt(250))
    assert (result.reused, result.hit) == (240, 240 - 64)


@pytest.mark.parametrize("lost", [64, 240], ids=["a block before it", "one of its parts"])
def test_a_tail_with_a_loss_is_a_miss(make_engine, pool_name, lost):
    serve(make_engine(**FINE), prompt(250))
    tail_files(pool_name, prompt(250), lost)[0].unlink()
    engine = make_engine(**FINE)
    assert hit(engine, prompt(250)) == 0
    assert sum(faults(engine).values()) == 1


def test_a_stored_tail_has_no_other_requests_kv(make_engine, pool_name):
    engine = make_engine(**FINE, num_blocks=12)
    for seed in range(1, 5):  # These leave KV in every block of the engine.
        serve(engine, prompt(190, seed))
    serve(engine, prompt(82), max_tokens=1)
    # The attention block has 18 of its 64 tokens, and the rest is zeros.
    payloads = [np.fromfile(file, np.uint8) for file in tail_files(pool_name, prompt(82), 80)]
    assert min(np.count_nonzero(payload) / len(payload) for payload in payloads) < 0.3

    # This one starts from a copy of that block, with the first request's later tokens in it.
    branch = prompt(80) + prompt(20, seed=9)
    assert serve(engine, branch).reused == 80
    assert tail_files(pool_name, branch, 96) == []


def test_a_copied_block_gives_no_tail_after_a_failed_load(make_engine, pool_name):
    engine = make_engine(**FINE)
    private = {"extra_args": {"kv_transfer_params": {"max_offload_tokens": 0}}}
    serve(engine, prompt(82), max_tokens=40, **private)
    serve(make_engine(**FINE), prompt(100))
    tail_files(pool_name, prompt(100), 96)[0].unlink()

    # Its load fails, and vLLM then copies the private request's block, with all its 122 tokens.
    branch = prompt(96) + prompt(18, seed=9)
    assert serve(engine, branch).reused == 80
    assert sum(faults(engine).values()) == 1
    assert tail_files(pool_name, branch, 112) == []


def test_a_request_that_limits_its_saves_stores_no_tail(make_engine):
    serve(make_engine(**FINE), prompt(250), extra_args={"kv_transfer_params": {"max_offload_tokens": 245}})
    assert hit(make_engine(**FINE), prompt(250)) == 192


@pytest.mark.parametrize("is_async", [False, True])
def test_waiters_get_the_tail_and_load_it_once(make_engine, monkeypatch, is_async):
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 600)
    monkeypatch.setattr(prefill_lock, "MIN_POLL_SECONDS", 0)
    monkeypatch.setattr(prefill_board, "STOPPED_AFTER_SECONDS", 600)
    leader, waiter = (make_engine(**FINE, async_scheduling=is_async) for _ in range(2))
    leader.add(prompt(1400))
    results = [waiter.add(prompt(1400), 3) for _ in range(3)]
    while leader.has_work:
        leader.step()
        waiter.step()
    waiter.run()
    assert all((result.reused, result.tokens) == (1392, result.expected) for result in results)
    assert (counts(waiter)["hit_tokens"], faults(waiter)) == (1392, {})
    assert_nothing_left(leader)


@pytest.mark.parametrize(
    ("options", "is_suggested"),
    [
        ({"shape": "hybrid"}, True),
        ({"shape": "hybrid", "engine_args": {"prefix_match_unit": UNIT}}, False),
        ({"shape": "full"}, False),
        ({"shape": "recurrent"}, False),  # vLLM refuses the flag for one cache group.
    ],
)
def test_huge_blocks_suggest_the_flag(make_engine, options, is_suggested):
    (line,) = make_engine(block_size=256, num_blocks=16, **options).messages("INFO")
    assert ("--prefix-match-unit 16" in line) == is_suggested
