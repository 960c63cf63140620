"""Copies that end after their step, as on a GPU: what they hold, when they give way, and resets beside them."""

from unittest import mock

import pytest

from mooncake_conn_plugins.common.chunks import ChunkTable
from mooncake_conn_plugins.vllm.metadata import drain_call
from mooncake_conn_plugins.vllm.scheduler.block_holds import BlockHolds
from mooncake_conn_plugins.vllm.worker import worker
from tests.plugins.rig import RELEASE, WrongKVError, prompt
from tests.plugins.rig.options import Layer
from tests.plugins.streams import SlowStream
from tests.plugins.support import (
    assert_nothing_left,
    assert_serves_without_the_cache,
    counts,
    faults,
    hit,
    segments,
    serve,
)

TOKENS = prompt(100)
on_each_release = pytest.mark.every_release


def finish(engine, result):
    """Steps until the request has its answer, whatever its saves do."""
    for _ in range(2000):
        if result.finish_reason:
            assert result.tokens == result.expected
            return result
        engine.step()
    raise AssertionError("The request waited for saves.")


def run_out(engine, gate):
    gate.set()
    engine.run()
    assert_nothing_left(engine)


@pytest.mark.parametrize("shape", ["full", "sliding", "hybrid"])
def test_no_save_is_lost_with_steps_of_8192_tokens_and_two_in_flight(make_engine, use_staging, shape):
    gate = use_staging(blocks_per_buffer=15, max_delay=0)  # As many as of Llama-3-8B.
    options = {
        "settings": {"capacity": "64MiB"},
        "shape": shape,
        "async_scheduling": True,
        "max_batch_tokens": 8192,
        "num_blocks": 3000,
        "splits_storage": True,
        "engine_args": {"hf_overrides": {"max_position_embeddings": 32768}},
    }
    first, second = make_engine(**options), make_engine(**options)
    tokens = prompt(2 * 8192 + 1000)
    gate.clear()
    finish(first, first.add(tokens, max_tokens=1))
    run_out(first, gate)
    assert faults(first) == {}
    assert hit(second, tokens, max_tokens=1) == len(tokens) // 16 * 16


def test_the_start_up_line_has_the_memory_that_copies_take(make_engine, use_staging):
    assert "memory" not in make_engine().messages("INFO")[0]
    use_staging(blocks_per_buffer=3)  # With the rows, 3.5 blocks of 4 KiB.
    assert "take 28 KiB of GPU memory and 56 KiB of pinned memory" in make_engine().messages("INFO")[0]


def test_an_engine_whose_copies_cannot_use_the_device_stays_out(make_engine, use_staging, monkeypatch, pool_name):
    use_staging()
    monkeypatch.setattr(SlowStream, "bind_thread", mock.Mock(side_effect=RuntimeError("the device is busy")))
    assert_serves_without_the_cache(make_engine(), pool_name, "the device is busy")


def test_only_staged_copies_need_torchs_private_storages(make_engine, use_staging, monkeypatch):
    monkeypatch.delattr("torch._C._construct_storage_from_data_pointer")
    serve(make_engine(), TOKENS)
    assert hit(make_engine(), TOKENS) == 96
    use_staging()
    engine = make_engine()
    assert engine.generate(TOKENS).reused == 0
    assert "_construct_storage_from_data_pointer" in engine.messages("WARNING")[0]


def save_beside_a_request_that_wants_the_same_blocks(make_engine, use_staging, **options):
    gate = use_staging()
    engine = make_engine(prefix_caching=False, **options)  # vLLM then reuses the last freed block first.
    gate.clear()
    for seed in range(2):
        finish(engine, engine.add(prompt(100, seed)))
        engine.step()
    run_out(engine, gate)
    return hit(make_engine(**options), TOKENS)


@on_each_release
@pytest.mark.parametrize("options", [{}, {"shape": "sliding", "tp": 2, "async_scheduling": True}], ids=str)
def test_a_save_keeps_its_blocks_after_its_request_has_ended(make_engine, use_staging, options):
    assert save_beside_a_request_that_wants_the_same_blocks(make_engine, use_staging, **options) == 96


def test_without_the_hold_a_save_publishes_another_requests_kv(make_engine, use_staging, monkeypatch):
    monkeypatch.setattr(BlockHolds, "hold", lambda holds, save: None)
    with pytest.raises(WrongKVError):
        save_beside_a_request_that_wants_the_same_blocks(make_engine, use_staging)


def test_blocks_stay_held_until_the_slowest_rank_has_reported(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(tp=2, prefix_caching=False)
    gate.clear()
    finish(engine, engine.add(TOKENS))
    gate.copiers[0].drain()
    engine.step()
    finish(engine, engine.add(prompt(100, seed=1)))
    run_out(engine, gate)
    assert hit(engine, TOKENS) == 96


@on_each_release
@pytest.mark.parametrize("options", [{}, {"tp": 2, "async_scheduling": True}], ids=str)
def test_saves_give_way_to_a_waiting_request_from_the_end_of_the_chain(make_engine, use_staging, options):
    gate = use_staging()
    engine = make_engine(num_blocks=13, max_batch_tokens=32, **options)
    gate.clear()
    finish(engine, engine.add(prompt(165)))  # Five saves hold two blocks each, and two blocks are free.
    finish(engine, engine.add(prompt(90, seed=1)))
    run_out(engine, gate)
    assert faults(engine) == {"skipped_saves staging": 4}
    assert "Saves fell behind" in engine.messages("WARNING")[0]
    assert [hit(engine, tokens) for tokens in (prompt(90, seed=1), prompt(165))] == [80, 96]


@on_each_release
def test_saves_give_way_before_a_running_request_is_preempted(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(num_blocks=13, max_batch_tokens=32)
    gate.clear()
    finish(engine, engine.add(prompt(165)))
    result = finish(engine, engine.add(prompt(20, seed=1), max_tokens=40))
    run_out(engine, gate)
    assert (result.num_preemptions, faults(engine)) == (0, {"skipped_saves staging": 2})
    assert hit(engine, prompt(165)) == 128


def test_a_preempted_requests_saves_store_its_own_bytes_or_none(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(prefix_caching=False, num_blocks=9)
    gate.clear()
    results = [engine.add(prompt(60, seed), max_tokens=60) for seed in range(2)]
    finish(engine, results[0])
    assert results[1].num_preemptions and not counts(engine)["saved_blocks"]
    run_out(engine, gate)
    assert [hit(make_engine(), prompt(60, seed)) for seed in range(2)] == [48, 48]


def test_a_long_prompts_earlier_windows_give_way_and_its_whole_hit_stays(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(shape="sliding", num_blocks=32, max_batch_tokens=32)
    gate.clear()
    finish(engine, engine.add(prompt(325)))
    run_out(engine, gate)
    assert faults(engine)["skipped_saves staging"] > 0
    assert hit(engine, prompt(325)) == 320


def test_no_save_gives_way_to_a_request_that_would_not_fit_anyway(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(num_blocks=21)
    gate.clear()
    running = engine.add(prompt(150, seed=1), max_tokens=10)
    finish(engine, engine.add(prompt(40)))
    engine.add(prompt(200, seed=2))
    while len(running.tokens) < 8:
        engine.step()
    gate.copiers[0].drain()
    run_out(engine, gate)
    assert (faults(engine), hit(engine, prompt(40))) == ({}, 32)


@pytest.mark.parametrize(
    ("options", "request_options"),
    [({"role": "kv_producer"}, {}), ({}, {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}})],
    ids=["kv_producer", "do_remote_decode"],
)
def test_a_prefillers_saves_do_not_give_way(make_engine, use_staging, options, request_options):
    gate = use_staging()
    engine = make_engine(num_blocks=13, max_batch_tokens=32, **options)
    gate.clear()
    finish(engine, engine.add(prompt(165), **request_options))
    engine.add(prompt(90, seed=1))
    for _ in range(20):
        engine.step()
    run_out(engine, gate)
    assert (faults(engine), hit(make_engine(), prompt(165))) == ({}, 160)


def test_vllms_own_cache_still_evicts_a_chain_from_its_end(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(role="kv_producer", num_blocks=13, max_batch_tokens=32)
    gate.clear()
    finish(engine, engine.add(prompt(165)))
    run_out(engine, gate)
    serve(engine, prompt(60, seed=1))
    assert serve(engine, prompt(165)).reused == 128


def reset(engine):
    engine.reset_prefix_cache(reset_running_requests=True)


def pause_and_resume(engine):
    with engine.active():
        engine.core.pause_scheduler("keep")
        engine.core.resume_scheduler()


def sleep_and_wake(engine):
    engine.core.model_executor.sleep = lambda level: [each.fill(range(256), 0) for each in engine.workers]
    with engine.active():
        engine.core.sleep(level=1, mode="keep")
        engine.core.resume_scheduler()


on_each_interruption = pytest.mark.parametrize("interrupt", [reset, pause_and_resume, sleep_and_wake])


@on_each_release
@on_each_interruption
def test_saves_that_cannot_end_in_time_are_cancelled_by_a_reset(make_engine, use_staging, monkeypatch, interrupt):
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 0.01)
    gate = use_staging()
    engine = make_engine(tp=2)
    gate.clear()
    finish(engine, engine.add(TOKENS))
    interrupt(engine)
    run_out(engine, gate)
    assert faults(engine) == {"skipped_saves cancelled": 6}
    assert [hit(engine, TOKENS) for _ in range(2)] == [0, 96]


def test_a_save_that_reaches_a_worker_after_the_reset_that_ended_it_stores_nothing(make_engine, use_staging, pool_name):
    """A step that waits for a grammar is split in two calls, and a reset can come between them."""
    use_staging()
    engine = make_engine()
    engine.core.model_executor.collective_rpc(drain_call({"pool": pool_name}), args=(1000,))
    serve(engine, TOKENS)
    assert (faults(engine), segments(pool_name)) == ({"skipped_saves cancelled": 6}, [])


def test_no_copy_of_a_save_that_gave_way_reads_the_cache_after_a_pause(make_engine, use_staging, monkeypatch):
    """A sleep, or a weight update that borrows the cache's memory, then unmaps it."""
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 0.01)
    gate = use_staging()
    engine = make_engine(num_blocks=13)
    gate.clear()
    finish(engine, engine.add(prompt(165)))
    gate.copiers[0].drain(timeout=0.05)  # Its first blocks are now in flight.
    serve(engine, prompt(165, seed=1), extra_args={"kv_transfer_params": {"max_offload_tokens": 0}})
    assert faults(engine) == {"skipped_saves staging": 10}
    pause_and_resume(engine)
    late_reads = []
    monkeypatch.setattr(ChunkTable, "gather", lambda table, rows, target: late_reads.append(rows))
    gate.copiers[0].drain()
    assert late_reads == []


def test_a_reset_lets_saves_end_if_they_can(make_engine, use_staging, monkeypatch):
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 60)
    gate = use_staging(max_delay=0.02)
    engine = make_engine()
    gate.clear()
    finish(engine, engine.add(TOKENS))
    gate.set()
    assert (hit(engine, TOKENS), faults(engine)) == (96, {})


@on_each_release
@on_each_interruption
@pytest.mark.parametrize(
    "options", [{}, {"shape": "hybrid", "tp": 2, "async_scheduling": True}], ids=["full", "hybrid"]
)
def test_a_reset_succeeds_beside_a_pending_load_which_starts_again(
    make_engine, use_staging, monkeypatch, interrupt, options
):
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 0.01)
    gate = use_staging()
    engine = make_engine(**options)
    serve(engine, TOKENS)
    engine.reset_prefix_cache()
    gate.clear()
    loading, aborted = engine.add(TOKENS, 3), engine.add(TOKENS, 3)
    running = engine.add(prompt(10, seed=1), 5)
    for _ in range(2):
        engine.step()
    engine.abort(aborted.id)
    interrupt(engine)
    run_out(engine, gate)
    assert (loading.tokens, loading.reused, running.tokens) == (loading.expected, 96, running.expected)
    assert counts(engine)["hit_tokens"] == 96
    assert faults(engine).keys() == {"failed_loads cancelled"}


@on_each_release
def test_loads_that_a_reset_has_ended_do_not_keep_each_other_from_fitting(make_engine, use_staging, monkeypatch):
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 0.01)
    gate = use_staging()
    engine = make_engine(num_blocks=17)
    prompts = [prompt(100, seed) for seed in range(2)]
    for tokens in prompts:
        serve(engine, tokens)
    engine.reset_prefix_cache()
    gate.clear()
    results = [engine.add(tokens, 3) for tokens in prompts]
    engine.step()
    assert [each.request.status.name for each in results] == ["WAITING_FOR_REMOTE_KVS"] * 2
    reset(engine)
    run_out(engine, gate)
    assert [(each.tokens, each.reused) for each in results] == [(each.expected, 96) for each in results]


@on_each_release
@pytest.mark.parametrize("max_seqs", [1, 8], ids=["no slot", "not yet looked at"])
def test_a_pause_succeeds_beside_a_load_that_has_ended_and_whose_request_waits(make_engine, max_seqs):
    engine = make_engine(max_seqs=max_seqs)
    serve(engine, TOKENS)
    engine.reset_prefix_cache()
    loading = engine.add(TOKENS, 3)
    engine.add(prompt(10, seed=1), 5)
    for _ in range(2 if max_seqs == 1 else 1):
        engine.step()
    sleep_and_wake(engine)
    engine.run()
    assert_nothing_left(engine)
    assert (loading.tokens, loading.reused) == (loading.expected, 96)


@pytest.mark.skipif(RELEASE < 35, reason="vLLM polls from 0.35 on")
def test_a_load_that_ends_during_a_step_is_reported_with_that_step(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine()
    serve(engine, TOKENS)
    engine.reset_prefix_cache()
    (rank,) = engine.workers
    post_forward = rank.hooks.post_forward

    def let_the_load_end_afterwards(*arguments, **options):
        output = post_forward(*arguments, **options)
        gate.copiers[0].drain()
        return output

    rank.hooks.post_forward = let_the_load_end_afterwards
    gate.clear()
    engine.add(prompt(10, seed=1), 5)
    engine.add(TOKENS, 3)
    engine.step()
    assert counts(engine)["hit_tokens"] == 96
    run_out(engine, gate)


def test_sliding_blocks_that_no_hit_can_read_are_not_saved(make_engine, either_copier):
    """A hit ends with a block of 256 tokens, and then reads the last two sliding blocks of 16."""
    options = {"shape": (Layer("sliding", head_size=64), Layer(head_size=4, blocks=16)), "max_batch_tokens": 100}
    first, second = make_engine(**options), make_engine(**options)
    serve(first, prompt(600))
    assert (counts(first)["saved_blocks"], faults(first)) == (2 + 2 * 2, {})
    assert [hit(second, prompt(length)) for length in (600, 300)] == [512, 256]
