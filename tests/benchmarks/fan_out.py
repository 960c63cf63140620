"""Three replicas get one new prompt at the same instant, with each connector: python -m tests.benchmarks.fan_out

The connectors run one after another, on the same prompts, since nine engines at once would need too much memory. Every
answer must equal that of an engine with no connector. A figure is ours divided by the peer's.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from tests.benchmarks.connectors import ANSWER_TOKENS, VARIABLES, LmCache, Offloading, Ours
from tests.benchmarks.figures import Report, ratios
from tests.benchmarks.loopback import loopback_only
from tests.benchmarks.peers import SETTLE_SECONDS, download_model
from tests.benchmarks.real_model import Engine
from tests.engine.answers import assert_same_answer, random_prompt
from tests.tiers.network import why_no_network

NUM_REPLICAS = 3
PEERS = {"lmcache": LmCache, "fs": Offloading}
ENGINE_OPTIONS = {"kv_cache_memory_bytes": 1 << 28}


class Round(NamedTuple):
    num_computed_tokens: int  # By all replicas.
    last_first_token_seconds: float


def start_replicas(cleanup, model, **options):
    start_one = functools.partial(Engine, model, **ENGINE_OPTIONS, **options)
    with ThreadPoolExecutor() as threads:
        starts = [threads.submit(start_one) for _ in range(NUM_REPLICAS)]
    for start in starts:
        if not start.exception():
            cleanup.enter_context(start.result())
    replicas = [start.result() for start in starts]
    at_once(replicas, [random_prompt(32, seed=-seed) for seed in range(1, NUM_REPLICAS + 1)])
    return replicas


def at_once(replicas, prompts):
    with ThreadPoolExecutor() as threads:
        return list(
            threads.map(lambda engine, each: engine.generate(each, max_tokens=ANSWER_TOKENS), replicas, prompts)
        )


def fan_out(kind, network, model, prompts, cold_answers):
    print(f"Starting {kind.name}", flush=True)
    rounds = []
    with ExitStack() as cleanup:
        connector = kind(cleanup, network)
        replicas = start_replicas(
            cleanup, model, multiprocess=True, fresh=not kind.survives_a_fork, **connector.options
        )
        for prompt, cold in zip(prompts, cold_answers, strict=True):
            time.sleep(SETTLE_SECONDS)
            answers = at_once(replicas, [prompt] * NUM_REPLICAS)
            for answer in answers:
                assert_same_answer(cold, answer)
            num_computed = sum(max(len(prompt) - answer.num_cached_tokens, 1) for answer in answers)
            rounds.append(Round(num_computed, max(answer.first_token_seconds for answer in answers)))
        assert not any(replica.counts()["failed_loads"] for replica in replicas)
        # A peer that could not share at all would compute as much, so it must show that it can.
        time.sleep(SETTLE_SECONDS)
        num_stored = len(prompts[-1]) - len(prompts[-1]) % replicas[0].block_size
        connector.ask(replicas[0], prompts[-1], cold_answers[-1], num_stored)
    return rounds


def time_the_locks():
    from mooncake_conn_plugins.vllm.scheduler.prefill_locks import PrefillLocks

    PrefillLocks.timings = []

    def timed(method):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            PrefillLocks.timings.append(time.perf_counter() - start)
            return result

        return call

    for name, method in list(vars(PrefillLocks).items()):
        if callable(method) and not name.startswith("_"):
            setattr(PrefillLocks, name, timed(method))


def lock_seconds():
    from mooncake_conn_plugins.vllm.scheduler.prefill_locks import PrefillLocks

    assert PrefillLocks.timings, "The engine did not call the timed methods."
    return sum(PrefillLocks.timings)


def cost_without_overlap(model, num_tokens):
    """The percentage of each replica's time to first token that goes to locks. It is far below the noise of a run."""
    with ExitStack() as cleanup:
        replicas = start_replicas(cleanup, model, **Ours(cleanup, None).options)
        for replica in replicas:
            replica.run(time_the_locks)
        answers = at_once(replicas, [random_prompt(num_tokens, seed=100 + seed) for seed in range(NUM_REPLICAS)])
        assert not any(replica.counts()["waits"] for replica in replicas)
        spent = [100 * replica.run(lock_seconds) for replica in replicas]
        return ratios(spent, [answer.first_token_seconds for answer in answers])


def compare(report, name, ours, theirs):
    for field, title, target, form in (
        ("num_computed_tokens", "tokens computed", "<= 0.4", "{:,.0f}"),
        ("last_first_token_seconds", "time to the last first token", None, "{:.1f} s"),
    ):
        sides = [[getattr(each, field) for each in rounds] for rounds in (ours, theirs)]
        detail = " against ".join(form.format(statistics.median(side)) for side in sides)
        report.add(f"{title}: ours / {name}", ratios(*sides), target, detail=detail)


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", metavar="PEER", help=", ".join(PEERS))
    parser.add_argument("--tokens", type=int, default=1056, help="in the prompt")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    if set(options.peers) - set(PEERS):
        parser.error(f"choose from {', '.join(PEERS)}")
    report = Report("fan_out")
    no_namespace = why_no_network()
    model = download_model()
    os.environ.update(VARIABLES, HF_HUB_OFFLINE="1")
    prompts = [random_prompt(options.tokens, seed) for seed in range(options.repeats)]
    with ExitStack() as cleanup:
        network = None if no_namespace else cleanup.enter_context(loopback_only())
        with Engine(model, **ENGINE_OPTIONS) as engine:
            cold_answers = [engine.generate(prompt, max_tokens=ANSWER_TOKENS) for prompt in prompts]
        ours = fan_out(Ours, network, model, prompts, cold_answers)
        alone = [answer.first_token_seconds for answer in cold_answers]
        slowdown = ratios([each.last_first_token_seconds for each in ours], alone)
        report.add("time to the last first token: ours / one engine alone", slowdown)
        report.add("time in locks when no prompts overlap", cost_without_overlap(model, options.tokens), "<= 1", "%")
        for kind in (PEERS[name] for name in options.peers or PEERS):
            reason = kind.why_missing() or (kind.needs_namespace and no_namespace)
            if reason:
                report.skip(kind.name, reason)
            else:
                compare(report, kind.name, ours, fan_out(kind, network, model, prompts, cold_answers))


if __name__ == "__main__":
    main(sys.argv[1:])
