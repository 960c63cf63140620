"""What hits between two engines on the real scheduler. The rig checks every byte that a forward pass reads."""

import gc
import sys
import tracemalloc

import pytest
import torch

from mooncake_conn.pool.segments.segment import slot_bytes
from tests.plugins.rig import Media, prompt
from tests.plugins.support import BLOCK, assert_nothing_left, counts, faults, hit, segments, serve

BLOCK_BYTES = 2 * 4 * BLOCK * 16 * 2  # layers, heads, tokens, content, float16


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}, {"legacy_runner": True}], ids=str)
def test_a_prompt_of_any_length_hits_its_full_blocks_less_one_token(make_engine, either_copier, options):
    first, second = make_engine(**options), make_engine(**options)
    for length, expected in {1: 0, BLOCK - 1: 0, BLOCK: BLOCK - 1, BLOCK + 1: BLOCK, 4 * BLOCK: 4 * BLOCK - 1}.items():
        tokens = prompt(length, seed=length)
        assert [hit(engine, tokens, max_tokens=1) for engine in (first, second, first)] == [0, expected, expected]
    assert not faults(first) and not faults(second)


@pytest.mark.every_release
def test_counts_are_exact(make_engine, either_copier):
    first, second = make_engine(tp=2), make_engine(tp=2)
    serve(first, prompt(70))
    serve(second, prompt(100))
    exact = ("asked_tokens", "hit_tokens", "load_bytes", "saved_blocks", "save_bytes")
    assert [counts(first)[name] for name in exact] == [70, 0, 0, 4, 4 * BLOCK_BYTES]
    assert [counts(second)[name] for name in exact] == [100, 64, 4 * BLOCK_BYTES, 2, 2 * BLOCK_BYTES]
    assert counts(second)["load_seconds"] > 0 and counts(second)["save_seconds"] > 0


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.every_release
def test_the_next_turn_of_a_chat_hits_the_generated_blocks(make_engine, async_scheduling):
    first = make_engine(async_scheduling=async_scheduling)
    reply = serve(first, prompt(20), max_tokens=50).tokens
    assert hit(make_engine(), prompt(20) + reply + prompt(9, seed=1)) == 64


def test_a_batch_saves_a_shared_prefix_once(make_engine, either_copier, pool_name):
    first, second = make_engine(prefix_caching=False), make_engine(prefix_caching=False)
    prompts = [prompt(48) + prompt(20, seed=seed) for seed in range(1, 5)]
    for engine, reused in ((first, 0), (second, 64)):
        results = [engine.add(tokens, 3) for tokens in prompts]
        engine.run()
        assert [(result.reused, result.tokens) for result in results] == [(reused, each.expected) for each in results]
    assert counts(first)["saved_blocks"] == len(segments(pool_name)) == 3 + 4


def test_a_local_hit_that_ends_before_the_pools_gets_only_new_blocks_written(make_engine):
    first, second = make_engine(), make_engine()
    serve(second, prompt(40))
    serve(first, prompt(100))
    result = serve(second, prompt(100))
    assert (result.reused, result.hit, counts(second)["load_bytes"]) == (96, 64, 4 * BLOCK_BYTES)


def test_a_prompt_that_another_engine_is_still_saving_gets_a_shorter_hit(make_engine):
    first, second = make_engine(max_batch_tokens=40), make_engine()
    slow = first.add(prompt(200))
    first.step()
    first.step()
    assert hit(second, prompt(200)) == 80
    first.run()
    assert slow.tokens == slow.expected
    assert counts(first)["saved_blocks"] == 5  # The second engine got to the rest first.


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_prompt_too_long_for_the_pool_keeps_its_head(make_engine, either_copier, pool_name, async_scheduling):
    options = {"block_size": 64, "max_batch_tokens": 4 * 64, "async_scheduling": async_scheduling}
    slot = slot_bytes(4 * BLOCK_BYTES)
    engine = make_engine({"capacity": 10 * slot}, **options)
    serve(engine, prompt(12 * 64 + 1, seed=1))
    num_slots = len(segments(pool_name))
    assert 5 <= num_slots < 12
    assert [hit(engine, prompt(12 * 64 + 1)) for _ in range(3)] == [0, num_slots * 64, num_slots * 64]
    assert faults(engine) == {"skipped_saves full": 4 * (12 - num_slots)}
    (warning,) = engine.messages("WARNING")
    assert f"`mooncake-conn resize SIZE --pool {pool_name}`" in warning


@pytest.mark.parametrize("options", [{"tp": 4}, {"pp": 2}, {"shape": "sliding"}], ids=str)
def test_no_rank_or_group_fills_a_small_pool_with_its_own_parts(make_engine, either_copier, options):
    engine = make_engine({"capacity": "400KiB"}, **options)
    cold, warm, again = (hit(engine, prompt(2000)) for _ in range(3))
    assert cold == 0 and 10 * BLOCK <= warm <= again < 2000


def test_roles_are_enforced(make_engine, pool_name):
    consumer, producer = make_engine(role="kv_consumer"), make_engine(role="kv_producer")
    assert (hit(consumer, prompt(40)), segments(pool_name)) == (0, [])
    assert [hit(engine, prompt(40)) for engine in (producer, producer, consumer)] == [0, 0, 32]


@pytest.mark.every_release
def test_salts_media_and_embeddings_never_cross(make_engine):
    first, second = make_engine(), make_engine()
    inputs = [
        {"tokens": prompt(40)},
        {"tokens": prompt(40), "salt": "a"},
        {"tokens": prompt(40), "salt": "b"},
        {"tokens": prompt(40), "media": [Media(4, 20, "cat")]},
        {"tokens": prompt(40), "media": [Media(4, 20, "dog")]},
        {"tokens": None, "embeddings": torch.ones(40, 64)},
        {"tokens": None, "embeddings": -torch.ones(40, 64)},
    ]
    assert {hit(first, **each) for each in inputs} == {0}
    assert {hit(second, **each) for each in inputs} == {32}


def test_two_images_behind_the_same_text_share_only_the_text(make_engine):
    assert hit(make_engine(), prompt(100), media=[Media(40, 20, "cat")]) == 0
    assert hit(make_engine(), prompt(100), media=[Media(40, 20, "dog")]) == 32


def test_media_named_by_a_counter_never_share(make_engine, pool_name):
    first, second = make_engine(prefix_caching=False), make_engine(prefix_caching=False)
    for _ in range(2):
        serve(first, prompt(100), media=[Media(40, 20, "cat", identifier="0-image-0")])
    assert hit(second, prompt(100), media=[Media(40, 20, "dog", identifier="0-image-0")]) == 32
    assert len(segments(pool_name)) == 2
    (warning,) = first.messages("WARNING")
    assert "named by its content" in warning and "--enable-prefix-caching" in warning
    assert faults(first) == {"unshared_requests media": 2}


@pytest.mark.every_release
def test_a_request_for_the_prompts_log_probabilities_computes_it_all_and_still_saves(make_engine):
    first, second = make_engine(), make_engine()
    assert [hit(first, prompt(40), prompt_logprobs=1) for _ in range(2)] == [0, 0]
    assert hit(second, prompt(40)) == 32


def test_a_request_with_streamed_input_is_served_without_the_cache(make_engine, pool_name):
    engine = make_engine()
    result = engine.add(prompt(40), max_tokens=5)
    result.request.resumable = True
    engine.step()
    engine.abort(result.id)
    engine.run()
    assert_nothing_left(engine)
    assert (segments(pool_name), faults(engine)) == ([], {"unshared_requests streaming": 1})


@pytest.mark.every_release
def test_a_preempted_request_resumes_from_the_pool(make_engine):
    engine = make_engine(prefix_caching=False, num_blocks=9)
    results = [engine.add(prompt(48, seed=seed), max_tokens=40) for seed in range(2)]
    engine.run()
    assert all(result.tokens == result.expected for result in results)
    assert (results[1].num_preemptions, results[1].computed, counts(engine)["hit_tokens"]) == (1, 48, 64)


def test_a_long_running_engine_keeps_no_more_memory_at_ten_times_the_load(make_engine):
    engine = make_engine({"capacity": "256KiB"})

    def kept_bytes(seeds):
        for seed in seeds:
            assert [hit(engine, prompt(70, seed)) for _ in range(2)] == [0, 64]
            engine.connector_stats.clear()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 attribute names alive.
        ours = [
            tracemalloc.Filter(True, pattern)
            for pattern in ("*/*plugins/vllm/*", "*/*plugins/common/*", "*/mooncake_conn/*")
        ]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)

    tracemalloc.start()
    try:
        usual, tenfold = kept_bytes(range(15)), kept_bytes(range(15, 150))
    finally:
        tracemalloc.stop()
    assert tenfold < usual + 12_000


@pytest.mark.parametrize("tp", [1, 2])
def test_a_block_that_lost_the_race_to_another_engine_does_not_count_as_saved(make_engine, either_copier, tp):
    slow, fast = make_engine(tp=tp), make_engine(tp=tp)
    executor = slow.core.model_executor
    execute = executor.execute_model

    def after_the_other_engine(*args, **kwargs):
        executor.execute_model = execute
        serve(fast, prompt(40))
        return execute(*args, **kwargs)

    executor.execute_model = after_the_other_engine  # By then its scheduler has planned to save all four blocks.
    serve(slow, prompt(70))
    assert (counts(fast)["saved_blocks"], counts(slow)["saved_blocks"]) == (2, 2)
    assert hit(fast, prompt(70)) == 64
