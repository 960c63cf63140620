"""Models with sliding windows or recurrent state, whose KV is in several cache groups."""

import pytest

from mooncake_conn import block_hashes
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import assert_served
from tests.engine.segments import block_files, damage

NUM_GROUPS = {"gemma": 2, "qwen_next": 2, "mamba": 1}


@pytest.mark.parametrize(
    ("name", "keeps_every_state"),
    [("gemma", False), ("qwen_next", False), ("qwen_next", True), ("mamba", False), ("mamba", True)],
)
def test_hybrids_share_and_survive_a_lost_block(request, start_engine, pool_dir, monkeypatch, name, keeps_every_state):
    """By default vLLM keeps a recurrent state only near a prompt's end, and the pool can get no other."""
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    model, options = request.getfixturevalue(name), {}
    if keeps_every_state:  # There is one only where a step ends.
        options = {"max_num_batched_tokens": 128, **model.options, "prefix_cache_retention_interval": None}
        # A neighbour must not move a step's end off the kernel's chunks of 64. In bfloat16 that changes the rounding
        # enough to decide a near tie, in vLLM alone too.
        options["long_prefill_token_threshold"] = 64
    first, second = (start_engine(model, {"directory": pool_dir}, **options) for _ in range(2))
    has_every_block = name == "gemma" or keeps_every_state
    size = first.block_size

    def computed(prompt, **request):
        first.reset_prefix_cache()
        before = first.counts()
        answer = first.generate(prompt, **request)
        assert answer.num_cached_tokens == (first.counts() - before)["hit_tokens"] == 0
        return answer

    prompt = random_prompt(4 * size + 5)
    cold = computed(prompt)
    assert_served(second, prompt, cold, 4 * size)

    # A state must not take the last token twice, so a whole hit stops a block short.
    aligned = random_prompt(4 * size, seed=1)
    assert_served(second, aligned, computed(aligned), 3 * size)
    # The longer prompt has left a state at this one's very end.
    second.reset_prefix_cache()
    head, hit = prompt[: 4 * size], 3 * size if has_every_block else 0
    assert_served(second, head, computed(head, cache_salt="cold"), hit)

    question = random_prompt(2 * size - 4, seed=2)
    next_turn = question + computed(question).tokens + random_prompt(5, seed=3)
    if name == "qwen_next" and keeps_every_state:
        # In bfloat16 a state from decoding rounds unlike one from a prefill, so compare with vLLM's own hit on it.
        num_loaded, expected = first.counts()["hit_tokens"], first.generate(next_turn)
        assert (expected.num_cached_tokens, first.counts()["hit_tokens"]) == (2 * size, num_loaded)
    else:
        expected = computed(next_turn, cache_salt="cold")
    assert_served(second, next_turn, expected, 2 * size if has_every_block else size)

    sibling = random_prompt(2 * size + 3, seed=4)
    sibling_cold = computed(sibling)
    for file in block_files(pool_dir, block_hashes(prompt, size)[3]):  # Of each cache group in turn.
        damage(file)
        second.reset_prefix_cache()
        before = second.counts()
        for expected, answer in zip([cold, sibling_cold], second.generate_batch([prompt, sibling]), strict=True):
            assert_same_answer(expected, answer)
        added = second.counts() - before
        assert (added["failed_loads"], added["hit_tokens"]) == (1, 2 * size)
        second.reset_prefix_cache()
        assert_served(second, prompt, cold, 4 * size)
    assert second.counts()["failed_loads damaged"] == NUM_GROUPS[name]


def test_a_recurrent_model_without_prefix_caching_is_told_the_fix(start_engine, mamba, pool_dir):
    engine = start_engine(mamba, {"directory": pool_dir}, enable_prefix_caching=False)
    prompt = random_prompt(70)
    assert_served(engine, prompt, engine.generate(prompt), 0)
    (warning,) = engine.messages()
    assert "--enable-prefix-caching" in warning


def test_a_finer_match_unit_hits_as_far_as_vllms_own_cache(start_engine, qwen_next, pool_dir):
    first, second = (start_engine(qwen_next, {"directory": pool_dir}, prefix_match_unit=16) for _ in range(2))
    prompt = random_prompt(2 * first.block_size + 70)
    cold = first.generate(prompt)
    own_hit = first.generate(prompt).num_cached_tokens
    assert own_hit == 2 * first.block_size + 64
    assert_served(second, prompt, cold, own_hit)
    next_turn = prompt + random_prompt(first.block_size, seed=1)
    second.reset_prefix_cache()
    before = second.counts()
    answer = second.generate(next_turn)
    assert (second.counts() - before)["hit_tokens"] == own_hit
    # In bfloat16 the ends of the steps change the rounding, so compare with vLLM's own hit on the same state.
    assert_same_answer(first.generate(next_turn, extra_args={"kv_transfer_params": {"max_load_tokens": 0}}), answer)
