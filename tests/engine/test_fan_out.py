"""Several real engines get one prompt at once, and leaders are killed, stopped and aborted."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from mooncake_conn import Pool
from mooncake_conn.pool.admin.audit import audit
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import assert_served, wait_until

CHUNK_TOKENS = 512
NUM_CHAOS_SEEDS = int(os.environ.get("CHAOS_SEEDS", "1"))
FATES = ("finishes", "is killed", "is stopped", "aborts")


def be_patient():
    """The tests' machine is loaded, so a leader must never be left for being slow."""
    from mooncake_conn.client import prefill_lock

    prefill_lock.GRACE_SECONDS = prefill_lock.MAX_SECONDS_WITHOUT_BLOCKS = 600


def add(llm, prompt, num_steps):
    from vllm import SamplingParams

    llm.llm_engine.add_request("led", {"prompt_token_ids": prompt}, SamplingParams(max_tokens=1))
    for _ in range(num_steps):
        llm.llm_engine.step()


def run_to_end(llm):
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()


def abort(llm):
    llm.llm_engine.abort_request(["led"])


def answer_after(llm, prompt, signal_file):
    """Answers a prompt, and makes a file once the engine has taken its first step."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    llm.llm_engine.add_request("waiting", {"prompt_token_ids": prompt}, params)
    outputs = llm.llm_engine.step()
    signal_file.touch()
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
    return outputs[0].outputs[0]


@pytest.fixture
def start_replica(start_engine, llama, pool_dir):
    def start(**options):
        options = {"max_model_len": 4352, "max_num_batched_tokens": CHUNK_TOKENS, **options}
        return start_engine(llama, {"directory": pool_dir, "capacity": "256MiB"}, prepare=be_patient, **options)

    return start


def test_one_prompt_at_once_is_computed_once_and_siblings_load_once(start_replica):
    engines = [start_replica(), start_replica(multiprocess=True)]
    prompt = random_prompt(4000)
    cold = engines[0].generate(prompt, cache_salt="cold")
    before = [engine.counts() for engine in engines]
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda engine: engine.generate(prompt), engines))
    for answer in answers:
        assert_same_answer(cold, answer)
    first, second = (engine.counts() - counts for engine, counts in zip(engines, before, strict=True))
    added = first + second
    assert added["asked_tokens"] == 2 * len(prompt)
    assert added["asked_tokens"] - added["hit_tokens"] <= 4600
    assert added["abandoned_waits"] == added["failed_loads"] == 0

    siblings = [prompt[:2048] + random_prompt(20, seed) for seed in range(1, 9)]
    expected = engines[0].generate_batch(siblings, cache_salt="cold")
    engines[0].reset_prefix_cache()
    before = engines[0].counts()
    for cold, answer in zip(expected, engines[0].generate_batch(siblings), strict=True):
        assert_same_answer(cold, answer)
        assert answer.num_cached_tokens == 2048
    assert (engines[0].counts() - before)["hit_tokens"] == 2048


@pytest.mark.parametrize("seed", range(NUM_CHAOS_SEEDS))
def test_waiters_answer_rightly_whatever_becomes_of_their_leader(start_replica, reference, pool_dir, tmp_path, seed):
    rng = random.Random(seed)
    engines = [start_replica() for _ in range(3)]
    fates = rng.sample(FATES * 2, k=2 * len(FATES))
    for turn, fate in enumerate(fates):
        prompt = random_prompt(2100, seed=1000 * seed + turn)
        cold = reference.generate(prompt)
        leader, *waiters = rng.sample(engines, k=len(engines))
        num_steps = rng.randint(1, 2)
        leader.call(add, prompt, num_steps)
        before = [waiter.counts() for waiter in waiters]
        with ThreadPoolExecutor() as threads:
            files = [tmp_path / f"{turn}-{waiter.pid}" for waiter in waiters]
            answers = [threads.submit(w.call, answer_after, prompt, f) for w, f in zip(waiters, files, strict=True)]
            for file in files:
                wait_until(file.exists, "a waiter's first step")
            if fate == "is killed":
                leader.kill()
            elif fate == "is stopped":
                leader.signal(signal.SIGSTOP)
            else:
                leader.call(run_to_end if fate == "finishes" else abort)
        for completion in (answer.result() for answer in answers):
            assert list(completion.token_ids) == cold.tokens
            logprobs = [step[token].logprob for token, step in zip(cold.tokens, completion.logprobs, strict=True)]
            assert logprobs == pytest.approx(cold.logprobs, abs=cold.tolerance)
        first, second = (waiter.counts() - counts for waiter, counts in zip(waiters, before, strict=True))
        assert first["waits"] == second["waits"] == 1, fate
        added = first + second
        if fate == "finishes":
            assert (added["hit_tokens"], added["abandoned_waits"]) == (2 * 2080, 0)
        elif fate == "is stopped":
            assert added["abandoned_waits stopped"] >= 1
            witness = waiters[0] if first["abandoned_waits"] else waiters[1]
            with Pool(directory=pool_dir) as pool:
                pool.clear()
            # Only what the leader still has locked is to be missing.
            witness.reset_prefix_cache()
            witness.generate(prompt[: num_steps * CHUNK_TOKENS + 1])
            num_waits = witness.counts()["waits"]
            assert_served(witness, prompt, cold, 0)
            assert witness.counts()["waits"] == num_waits, "It waited for the stopped leader again."
            leader.signal(signal.SIGCONT)
            leader.call(run_to_end)
        else:
            # One waiter takes over, and the other waits for it.
            assert added["hit_tokens"] >= num_steps * CHUNK_TOKENS + len(prompt) - 600
            assert added["abandoned_waits"] == added["abandoned_waits unstored"] >= 1
        if fate == "is killed":
            engines[engines.index(leader)] = start_replica()
    with Pool(directory=pool_dir) as pool:
        assert audit(pool._store.attach()).problems == []
