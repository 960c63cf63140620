"""What waiters, claims and long contexts cost an engine that is decoding: python -m tests.benchmarks.waiting"""

import functools
import itertools
import os
import tempfile
import time
from contextlib import ExitStack, closing

from mooncake_conn.client.prefill_board import PrefillBoard
from mooncake_conn.client.prefill_lock import MARK_SPACING_TOKENS
from mooncake_conn.pool.store import Store
from mooncake_conn.settings import Settings
from tests.benchmarks.figures import Report, in_ms, in_turns, ratios, scratch_pool, seconds
from tests.engine.answers import random_prompt
from tests.engine.models import make_model
from tests.engine.process import CPU_BUILD
from tests.engine.rig import Engine

NUM_WAITERS = 256
PROMPT_TOKENS = 4000
LONG, SHORT = 64 * 1024, 1024
NUM_STEPS = 64
REPEATS = 5
SEEDS = itertools.count(1)
CONNECTOR_CALLS = (
    *("build_connector_meta", "update_connector_output", "get_kv_connector_stats", "take_events"),
    *("bind_connector_metadata", "wait_for_save", "get_transfer_results", "build_connector_worker_meta"),
)


def add(llm, prompts, max_tokens):
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    return [llm.llm_engine.add_request(os.urandom(8).hex(), {"prompt_token_ids": each}, sampling) for each in prompts]


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def begin_prefill(llm, prompt):
    """Computes one step of a prompt, and leaves the rest claimed."""
    llm.llm_engine.abort_request(list(scheduler_of(llm).requests), internal=True)
    add(llm, [prompt], 1)
    llm.llm_engine.step()


def step_beside(llm, prompts):
    """Returns the CPU time of a step in which one request decodes, and the others do not run."""
    add(llm, [random_prompt(8), *prompts], 1000)
    for _ in range(8):
        llm.llm_engine.step()
    start = time.thread_time()
    for _ in range(NUM_STEPS):
        llm.llm_engine.step()
    spent = time.thread_time() - start
    assert scheduler_of(llm).get_request_counts() == (1, len(prompts))
    llm.llm_engine.abort_request(list(scheduler_of(llm).requests), internal=True)
    return spent / NUM_STEPS


def waiters(report, folder):
    model = make_model(f"{folder}/llama")
    with ExitStack() as stack:
        connector = {"pool": stack.enter_context(scratch_pool()), "capacity": "256MiB"}
        make = functools.partial(Engine, model, connector, max_model_len=4096, max_num_batched_tokens=64)
        leader, waiting, queued = (stack.enter_context(make(max_num_seqs=count)) for count in (1, 16, 1))

        def time_step(engine):
            prompt = random_prompt(PROMPT_TOKENS, seed=next(SEEDS))
            leader.call(begin_prefill, prompt)
            return engine.call(step_beside, [prompt] * NUM_WAITERS)

        sides = {"waiting": lambda: time_step(waiting), "queued": lambda: time_step(queued)}
        pair = in_turns(sides, REPEATS).values()
    report.add(
        f"a decode step beside {NUM_WAITERS} waiters, to as many queued", ratios(*pair), "<= 1.2", "x", in_ms(*pair)
    )


def claims(report):
    def names(num_tokens):
        return [os.urandom(48) for _ in range(num_tokens // MARK_SPACING_TOKENS)]

    def claim_beside(num_tokens):
        with ExitStack() as stack:
            store = stack.enter_context(closing(Store(Settings(stack.enter_context(scratch_pool()), 1 << 20))))
            ours, theirs = (stack.enter_context(closing(PrefillBoard(store))) for _ in range(2))
            ours.attach()
            theirs.attach()
            assert all(map(theirs.take, names(num_tokens)))
            marks = names(128 * 1024)
            return seconds(lambda: all(map(ours.take, marks)))

    pair = in_turns({count: functools.partial(claim_beside, count) for count in (2 << 20, 0)}, REPEATS).values()
    report.add("claiming 128k tokens beside 2M claimed, to beside none", ratios(*pair), detail=in_ms(*pair))


def time_the_connector():
    from mooncake_conn_plugins.vllm.connector import MooncakeShmConnector

    def timed(method):
        def call(*args, **kwargs):
            start = time.thread_time()
            result = method(*args, **kwargs)
            MooncakeShmConnector.spent += time.thread_time() - start
            return result

        return call

    MooncakeShmConnector.spent = 0
    for name in CONNECTOR_CALLS:
        setattr(MooncakeShmConnector, name, timed(getattr(MooncakeShmConnector, name)))


def connector_in_a_step(llm, document, seed):
    connector = type(scheduler_of(llm).connector)
    add(llm, [document + random_prompt(20 + number, seed=seed * 16 + number) for number in range(16)], NUM_STEPS + 8)
    while not all(each.num_output_tokens for each in scheduler_of(llm).requests.values()):
        llm.llm_engine.step()
    connector.spent = 0
    for _ in range(NUM_STEPS):
        llm.llm_engine.step()
    spent = connector.spent
    assert scheduler_of(llm).get_request_counts() == (16, 0)
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    return spent / NUM_STEPS


def long_context(report, folder):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = make_model(f"{folder}/long", max_position_embeddings=2 * LONG, **shape)
    options = {"max_model_len": LONG + 256, "kv_cache_memory_bytes": 64 << 20, "prepare": time_the_connector}
    with (
        scratch_pool() as pool,
        Engine(model, {"pool": pool, "capacity": "256MiB"}, release=CPU_BUILD, **options) as engine,
    ):
        documents = {length: random_prompt(length, seed=next(SEEDS)) for length in (LONG, SHORT)}
        for document in documents.values():
            engine.generate(document, max_tokens=1)
        sides = {
            length: lambda document=document: engine.call(connector_in_a_step, document, next(SEEDS))
            for length, document in documents.items()
        }
        pair = in_turns(sides, REPEATS).values()
    report.add("the connector in a step of 16 requests, 64k tokens to 1k", ratios(*pair), "<= 1.2", detail=in_ms(*pair))


def main():
    report = Report("waiting")
    claims(report)
    with tempfile.TemporaryDirectory() as folder:
        waiters(report, folder)
        long_context(report, folder)


if __name__ == "__main__":
    from tests.benchmarks import waiting  # The engines' processes find its functions by this name.

    waiting.main()
