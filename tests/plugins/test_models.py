"""Cache groups, layouts, parallelism and drafters, on vLLM's own scheduler and tensors."""

import pytest

from tests.plugins.rig import HASHES_LOOKAHEAD, LAYOUTS, RELEASE, SHAPES, Layer, prompt
from tests.plugins.support import assert_serves_without_the_cache, counts, faults, hit, segments, serve

ALL_FULL = ("full", "mla", "mixed_heads", "padded", "shared_kv")


def stored_bytes(engine):
    return counts(engine)["save_bytes"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.every_release
def test_every_shape_shares_a_prompt_on_and_off_a_block_boundary(make_engine, either_copier, shape):
    first, second = make_engine(shape=shape), make_engine(shape=shape)
    on_boundary = 127 if shape in ALL_FULL else 96 if shape == "mixed_blocks" else 112
    for tokens, expected in ((prompt(128), on_boundary), (prompt(135, seed=1), 128)):
        assert [hit(engine, tokens) for engine in (first, second)] == [0, expected]
    assert not faults(second)


@pytest.mark.parametrize(
    "options",
    [
        *({"layout": layout} for layout in LAYOUTS),
        {"kernel_block_size": 4},
        {"kernel_block_size": 4, "layout": "LBNHC"},
        {"cache_dtype": "fp8", "kv_scale": 0.5},
        {"pp": 2},
        {"shape": "padded"},
        {"shape": "mixed_heads"},
        {"shape": "shared_kv"},
        {"shape": "sliding"},
        {"shape": "mla"},
        {"kv_heads": 2},
    ],
    ids=str,
)
def test_blocks_hit_across_tensor_parallel_sizes(make_engine, either_copier, options):
    engines = [make_engine(tp=tp, **options) for tp in (1, 2, 4)]
    for seed, writer in enumerate(engines):
        assert hit(writer, prompt(70, seed)) == 0
        assert [hit(reader, prompt(70, seed)) for reader in engines] == [64] * 3
    assert len({stored_bytes(engine) for engine in engines}) == 1  # Each stored one prompt, once.
    assert not any(engine.messages("WARNING") for engine in engines)


@pytest.mark.every_release
def test_a_chain_written_under_several_splits_hits_whole(make_engine):
    for tp, length in ((2, 40), (1, 70), (4, 100)):
        serve(make_engine(tp=tp), prompt(length))
    assert hit(make_engine(tp=2), prompt(100)) == 96


@pytest.mark.parametrize(("options", "num_parts"), [({"shape": "mla"}, 1), ({"kv_heads": 2}, 2), ({}, 4)], ids=str)
def test_bytes_that_ranks_hold_alike_are_stored_once(make_engine, pool_name, options, num_parts):
    engine = make_engine(tp=4, **options)
    assert [hit(engine, prompt(20)) for _ in range(2)] == [0, 16]
    assert len(segments(pool_name)) == num_parts


@pytest.mark.parametrize("options", [{"shape": "hybrid"}, {"backend": "ROCM_ATTN"}], ids=str)
def test_kv_that_does_not_split_by_head_needs_equal_sizes_and_says_so(make_engine, options):
    first, second, third = (make_engine(tp=tp, **options) for tp in (2, 2, 1))
    assert [hit(engine, prompt(70)) for engine in (first, second, third)] == [0, 64, 0]
    (warning,) = third.messages("WARNING")
    assert "tensor parallel size is 1 here and 2 there" in warning


@pytest.mark.parametrize("shape", ["full", "sliding", "hybrid"])
def test_a_pipeline_shares_with_an_equal_one(make_engine, either_copier, shape):
    first, second = (make_engine(shape=shape, tp=2, pp=2) for _ in range(2))
    third = make_engine(shape=shape, tp=2)
    assert [hit(engine, prompt(70)) for engine in (first, second, third)] == [0, 64, 0]
    assert "pipeline parallel size is 1 here and 2 there" in third.messages("WARNING")[0]


@pytest.mark.parametrize("options", [{"tp": 2}, {"pp": 2}], ids=str)
def test_a_block_that_lacks_one_ranks_part_is_no_hit(make_engine, pool_name, options):
    engine = make_engine(**options)
    serve(engine, prompt(70))
    segments(pool_name, prompt(70), 2)[1].unlink()
    assert [hit(engine, prompt(70)) for _ in range(2)] == [32, 64]


def test_a_sliding_window_needs_only_its_last_blocks(make_engine, pool_name):
    first, second = make_engine(shape="sliding"), make_engine(shape="sliding")
    serve(first, prompt(135))
    assert hit(second, prompt(135)) == 128
    assert counts(second)["load_bytes"] * 16 == stored_bytes(first) * (8 + 2)
    assert hit(second, prompt(70) + prompt(40, seed=1)) == 64


@pytest.mark.parametrize("shape", ["sliding", "hybrid"])
@pytest.mark.parametrize("group", [0, 1])
def test_one_groups_lost_block_recomputes_that_request_alone(make_engine, either_copier, pool_name, shape, group):
    first, second = make_engine(shape=shape), make_engine(shape=shape)
    prompts = [prompt(70, seed) for seed in range(3)]
    for tokens in prompts:
        serve(first, tokens)
    segments(pool_name, prompts[1], 3)[group].unlink()
    results = [second.add(tokens, 3) for tokens in prompts]
    second.run()
    assert [(result.reused, result.tokens == result.expected) for result in results] == [
        (64, True),
        (0, True),
        (64, True),
    ]
    assert (counts(second)["hit_tokens"], faults(second)) == (128, {"failed_loads damaged": 1})
    assert hit(first, prompts[1]) == 64


@pytest.mark.skipif(RELEASE >= 36, reason="vLLM refuses this option for recurrent layers")
def test_a_recurrent_model_hits_each_state_that_vllm_keeps(make_engine):
    options = {"shape": "hybrid", "max_batch_tokens": 32, "engine_args": {"prefix_cache_retention_interval": 32}}
    first, second = make_engine(**options), make_engine(**options)
    serve(first, prompt(200))
    assert [hit(second, prompt(length) + prompt(20, length)) for length in (20, 50, 100)] == [0, 32, 96]


@pytest.mark.every_release
def test_a_model_with_a_ring_shares_its_other_groups(make_engine, either_copier, pool_name):
    first, second = (make_engine(shape=(Layer(), Layer("ring"))) for _ in range(2))
    assert [hit(engine, prompt(70)) for engine in (first, second)] == [0, 64]
    assert len(segments(pool_name)) == 4
    assert [hit(engine, prompt(64, seed=1)) for engine in (first, second)] == [0, 48]


@pytest.mark.every_release
def test_a_replayed_window_is_computed_again_as_after_vllms_own_hit(make_engine, pool_name):
    first, second = (make_engine(shape=(Layer(), Layer("replay")), layout="BLHNC") for _ in range(2))
    serve(first, prompt(100))
    own_hit = first.generate(prompt(100), 3)
    pooled_hit = second.generate(prompt(100), 3)
    assert pooled_hit.tokens == pooled_hit.expected
    assert pooled_hit.reused == own_hit.reused == counts(second)["hit_tokens"] == 96 - 32
    assert len(segments(pool_name)) == 6


def test_a_model_that_replays_needs_prefix_caching(make_engine, pool_name):
    engine = make_engine(shape=(Layer(), Layer("replay")), layout="BLHNC", prefix_caching=False)
    assert_serves_without_the_cache(engine, pool_name, "replays", "--enable-prefix-caching")


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_ngram_speculation_saves_no_draft_and_shares_with_a_plain_engine(make_engine, async_scheduling):
    speculation = "ngram_gpu" if async_scheduling else "ngram"
    reply = serve(make_engine(speculation=speculation, async_scheduling=async_scheduling), prompt(20), 70).tokens
    assert hit(make_engine(), prompt(20) + reply) == 80


@pytest.mark.parametrize("shape", ["full", "sliding", "hybrid"])
@pytest.mark.parametrize("speculation", ["eagle", "mtp"])
def test_a_drafters_blocks_hit_only_if_the_next_token_agrees(make_engine, either_copier, shape, speculation):
    first, second = (make_engine(shape=shape, speculation=speculation) for _ in range(2))
    serve(first, prompt(100))
    assert hit(second, prompt(100)) == (96 if HASHES_LOOKAHEAD else 80)
    assert hit(second, prompt(64) + prompt(40, seed=1)) == (0 if shape == "hybrid" else 48)


@pytest.mark.parametrize("options", [{"async_scheduling": True}, {"legacy_runner": True}, {"tp": 2}], ids=str)
@pytest.mark.every_release
def test_a_drafters_generated_blocks_hit(make_engine, options):
    reply = serve(make_engine(speculation="eagle", **options), prompt(20), max_tokens=90).tokens
    assert hit(make_engine(speculation="eagle"), prompt(20) + reply) == (96 if HASHES_LOOKAHEAD else 80)
