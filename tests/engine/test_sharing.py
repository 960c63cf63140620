"""Two real engines share KV, and answer as if they had computed it."""

import random

import pytest

from mooncake_conn import block_hashes
from tests.cli.program import Program
from tests.engine.answers import assert_same_answer, logprob_gap, random_prompt
from tests.engine.counts import assert_served
from tests.engine.process import CPU_BUILD, NEWEST
from tests.engine.segments import block_files, damage, stored_hashes

B = 32
PROMPT = random_prompt(4 * B)
HUNDRED_BLOCKS = 3840 << 10  # A capacity that holds about so many.


@pytest.mark.parametrize("as_a_user_runs_it", [False, True])
def test_blocks_outlive_a_killed_engine(start_engine, llama, pool_name, as_a_user_runs_it):
    first = start_engine(llama, {"pool": pool_name}, multiprocess=as_a_user_runs_it)
    cold = first.generate(PROMPT)
    assert (cold.num_cached_tokens, first.counts()["saved_blocks"]) == (0, 4)
    first.kill()

    second = start_engine(llama, {"pool": pool_name}, multiprocess=as_a_user_runs_it, fresh=as_a_user_runs_it)
    assert_served(second, PROMPT, cold, len(PROMPT) - 1)
    (greeting,) = second.messages()
    assert "0 other engines and 4 blocks" in greeting


def _describe_runner(llm):
    import threading

    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    is_gpu_runner = any(each.__module__ == "vllm.v1.worker.gpu.model_runner" for each in type(runner).__mro__)
    is_staged = any(thread.name.startswith("mooncake-conn-save") for thread in threading.enumerate())
    return is_gpu_runner, llm.llm_engine.vllm_config.scheduler_config.async_scheduling, is_staged


@pytest.mark.parametrize("release", [NEWEST, CPU_BUILD])
def test_two_engines_share_and_only_the_newest_runs_as_on_a_gpu(start_engine, llama, reference, pool_name, release):
    first, second = (start_engine(llama, {"pool": pool_name}) for _ in range(2))
    cold = reference.generate(PROMPT)
    assert_served(first, PROMPT, cold, 0)
    assert_served(second, PROMPT, cold, len(PROMPT) - 1)
    assert not second.messages("WARNING")
    assert second.run(lambda: __import__("vllm").__version__).startswith(f"{release}.")
    assert second.call(_describe_runner) == (release == NEWEST,) * 3


def _count_kv_left_by_a_shutdown(llm):
    import gc

    from torch.multiprocessing.reductions import StorageWeakRef

    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in runner.kv_caches]
    del runner
    llm.llm_engine.engine_core.shutdown()
    gc.collect()
    return len(storages), sum(not storage.expired() for storage in storages)


def test_a_shutdown_frees_the_kv_cache(start_engine, llama, pool_name):
    for settings in (None, {"pool": pool_name}):
        engine = start_engine(llama, settings)
        engine.generate(PROMPT)
        assert engine.call(_count_kv_left_by_a_shutdown) == (2, 0)


def test_the_comparison_of_answers_notices_wrong_kv(start_engine, llama, reference, tiny_model, pool_name):
    """A false `model_id` is the one way to a wrong hit, so it shows that the other tests can fail."""
    settings, other = {"pool": pool_name, "model_id": "untrue"}, tiny_model("llama", seed=1)
    start_engine(other, settings).generate(PROMPT)
    cold = reference.generate(PROMPT)
    with pytest.raises(AssertionError, match="differ"):
        assert_served(start_engine(llama, settings), PROMPT, cold, len(PROMPT) - 1)


def test_prompts_around_a_block_boundary_each_sent_twice(start_engine, llama, reference, pool_name):
    first, second = (start_engine(llama, {"pool": pool_name}) for _ in range(2))
    for length, hit in {1: 0, B - 1: 0, B: B - 1, B + 1: B, 4 * B: 4 * B - 1}.items():
        prompt = random_prompt(length, seed=length)
        cold = reference.generate(prompt)
        assert_served(first, prompt, cold, 0)
        assert_served(second, prompt, cold, hit)
        # vLLM's own cache now has all but the last token's block.
        own = (length - 1) // B * B
        for engine in (first, second):
            assert_served(engine, prompt, cold, hit - own)


def test_a_local_hit_that_ends_early_is_continued_from_the_pool(start_engine, llama, reference, pool_name):
    first, second = (start_engine(llama, {"pool": pool_name}) for _ in range(2))
    second.generate(PROMPT[: B + 3])
    cold = reference.generate(PROMPT)
    assert_served(first, PROMPT, cold, B)
    assert_served(second, PROMPT, cold, 3 * B - 1)
    block_bytes = second.counts()["save_bytes"]
    assert (first.counts()["save_bytes"], second.counts()["load_bytes"]) == (3 * block_bytes, 3 * block_bytes)


def test_generated_blocks_serve_the_next_turn(start_engine, llama, reference, pool_name):
    first, second = (start_engine(llama, {"pool": pool_name}) for _ in range(2))
    question = PROMPT[: B + 8]
    # The reply ends on a block boundary, and its last token has no KV yet.
    reply = first.generate(question, max_tokens=3 * B - 8).tokens
    next_turn = question + reply + random_prompt(10, seed=1)
    assert_served(second, next_turn, reference.generate(next_turn), 3 * B)


def test_batches_with_chunked_prefill_and_then_sizing(start_engine, llama, reference, pool_name):
    shared = PROMPT[: 2 * B]
    prompts = [shared + random_prompt(length, seed=length) for length in (1, 30, 32, 100, 200, 333)]
    colds = reference.generate_batch(prompts, max_tokens=1)
    settings = {"pool": pool_name, "capacity": HUNDRED_BLOCKS}
    first = start_engine(llama, settings, max_num_batched_tokens=50)
    second = start_engine(llama, settings, max_num_batched_tokens=50, enable_prefix_caching=False)
    for engine in (first, second):
        for cold, answer in zip(colds, engine.generate_batch(prompts, max_tokens=1), strict=True):
            assert_same_answer(cold, answer)
    assert first.counts()["saved_blocks"] == 2 + sum(len(prompt) // B - 2 for prompt in prompts)
    counts = second.counts()
    assert counts["hit_tokens"] == sum(min(len(prompt) // B * B, len(prompt) - 1) for prompt in prompts)
    assert counts["saved_blocks"] == counts["failed_loads"] == 0

    assert_sizing_foretells_the_hits_after_a_resize(second, Program("--pool", pool_name))


def assert_sizing_foretells_the_hits_after_a_resize(engine, cli):
    """The engine has no prefix cache of its own, and the documents have twice the blocks that the pool holds."""
    documents = random.Random(0).choices(range(50), k=100)
    answers = {}

    def hit_rate(capacity):
        cli("clear", "--yes")
        cli("resize", capacity)
        before = engine.counts()
        for document in documents:
            answer = engine.generate(random_prompt(4 * B + 1, seed=1000 + document), max_tokens=1)
            assert_same_answer(answers.setdefault(document, answer), answer)
        added = engine.counts() - before
        return added["hit_tokens"] / added["asked_tokens"]

    really = {1: hit_rate(HUNDRED_BLOCKS)}
    (report,) = cli.json("status")["pools"]
    foretold = {point["capacity_ratio"]: point["hit_rate"] for point in report["sizing"]}
    for ratio in (0.5, 2):
        really[ratio] = hit_rate(int(HUNDRED_BLOCKS * ratio))
    # A hit rate over a hundred requests has a standard error of about five points.
    assert {ratio: foretold[ratio] for ratio in really} == pytest.approx(really, abs=0.08)
    assert really[2] > really[0.5] + 0.25
    assert report["sizing_advice"].startswith("Twice the memory would raise")


def test_preempted_requests_answer_rightly_and_store_right_blocks(start_engine, llama, reference, pool_name):
    prompts = [random_prompt(2 * B - 4, seed) for seed in range(4)]
    colds = reference.generate_batch(prompts, max_tokens=2 * B)
    cramped = start_engine(llama, {"pool": pool_name}, num_gpu_blocks_override=10, max_model_len=8 * B)
    for cold, answer in zip(colds, cramped.generate_batch(prompts, max_tokens=2 * B), strict=True):
        assert_same_answer(cold, answer)
    preemptions = cramped.call(lambda llm: [m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions"])
    assert sum(preemptions) > 0

    reader = start_engine(llama, {"pool": pool_name})
    for prompt, cold in zip(prompts, colds, strict=True):
        assert_served(reader, prompt + cold.tokens, reference.generate(prompt + cold.tokens), 3 * B)


def test_a_producer_never_loads_and_a_consumer_never_saves(start_engine, llama, pool_name):
    producer = start_engine(llama, {"pool": pool_name}, kv_role="kv_producer")
    consumer = start_engine(llama, {"pool": pool_name}, kv_role="kv_consumer")
    cold = consumer.generate(PROMPT)
    assert consumer.counts()["saved_blocks"] == 0
    assert_served(producer, PROMPT, cold, 0)
    for engine, hit in ((producer, 0), (consumer, len(PROMPT) - 1)):
        engine.reset_prefix_cache()
        assert_served(engine, PROMPT, cold, hit)


def test_the_connector_loads_by_module_path_with_plugins_off(start_engine, llama, pool_name):
    transfer = {
        "kv_connector": "MooncakeShmConnector",
        "kv_connector_module_path": "mooncake_conn_plugins.vllm.connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"pool": pool_name},
    }
    cold = start_engine(llama, {"pool": pool_name}).generate(PROMPT)
    engine = start_engine(llama, kv_transfer_config=transfer, env={"VLLM_PLUGINS": ""})
    assert_served(engine, PROMPT, cold, len(PROMPT) - 1)


def test_requests_for_prompt_logprobs_get_them_all(start_engine, llama, pool_name):
    cold = start_engine(llama, {"pool": pool_name}).generate(PROMPT)
    assert_served(start_engine(llama, {"pool": pool_name}), PROMPT, cold, 0, prompt_logprobs=0)


def test_salts_never_cross(start_engine, llama, reference, pool_dir):
    first, second = (start_engine(llama, {"directory": pool_dir}) for _ in range(2))
    cold, expected = reference.generate(PROMPT), set()
    for salt in ("a", "b", None):
        assert_served(first, PROMPT, cold, 0, cache_salt=salt)
        assert_served(second, PROMPT, cold, len(PROMPT) - 1, cache_salt=salt)
        expected.update(block_hashes(PROMPT, B, cache_salt=salt))
    assert stored_hashes(pool_dir) == expected


def test_prompt_embeddings_share_only_as_far_as_they_agree(start_engine, llama, pool_dir):
    import numpy as np

    plain = start_engine(llama, enable_prompt_embeds=True, enable_prefix_caching=False)
    first, second = (start_engine(llama, {"directory": pool_dir}, enable_prompt_embeds=True) for _ in range(2))
    one, other = np.random.default_rng(0).normal(0, 0.1, (2, 4 * B, 128)).astype("float32")
    mixed = np.concatenate([one[: 2 * B + 1], other[2 * B + 1 :]])
    assert_served(first, one, plain.generate(one), 0)
    assert_served(second, other, plain.generate(other), 0)
    assert_served(second, mixed, plain.generate(mixed), 2 * B)
    assert_served(first, other, plain.generate(other), 4 * B - 1)
    # The worker needs the embeddings after a load that has failed.
    for file in block_files(pool_dir):
        damage(file)
    first.reset_prefix_cache()
    assert_served(first, other, plain.generate(other), 0, failed_loads=1)


def test_prompts_that_differ_only_in_which_positions_are_tokens_stay_apart(start_engine, llama, pool_name):
    import torch

    options = {"enable_prompt_embeds": True, "enable_prefix_caching": False}
    plain, engine = start_engine(llama, **options), start_engine(llama, {"pool": pool_name}, **options)
    embeddings = torch.randn(2 * B + 1, 128, generator=torch.Generator().manual_seed(0))
    embeddings[:4] = 0
    # Only the first has zeros for its tokens and for nothing else, as vLLM's own front end makes them.
    prompts = [
        {
            "prompt_embeds": embeddings,
            "prompt_token_ids": [0] * len(embeddings),
            "prompt_is_token_ids": [position < num_tokens for position in range(len(embeddings))],
        }
        for num_tokens in (4, 40, 2)
    ]
    colds = plain.generate_batch(prompts)
    assert logprob_gap(*colds[:2]) > colds[0].tolerance
    for index, hit in ((1, 0), (0, 0), (2, 0), (1, 0), (0, 2 * B)):
        assert_served(engine, prompts[index], colds[index], hit)
