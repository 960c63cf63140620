"""What the connector costs vLLM's scheduler on a long document, and what choosing victims costs in a large table."""

import gc
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from unittest import mock

import numpy as np

from mooncake_conn.pool.eviction.policy import POSITION_BITS, REQUEST_SHIFT, RETURNED, Policy
from mooncake_conn.pool.eviction.victims import Victims
from mooncake_conn.pool.index.table import MAX_TICK, Table
from mooncake_conn.pool.segments.directory import Directory
from mooncake_conn.settings import MAX_CAPACITY_BYTES, Settings
from tests.benchmarks.figures import Report, in_ms, ratios, scratch_pool, seconds
from tests.plugins import rig
from tests.plugins.rig.forward import AttentionCache

NUM_REQUESTS = 32
BLOCK = 16
LONG, SHORT = 128 * 1024, 1024
REPEATS = 3
DECODE_STEPS = 2 * BLOCK
CONNECTOR_CALLS = (
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "build_connector_meta",
    "update_connector_output",
    "request_finished",
    "request_finished_all_groups",
    "get_kv_connector_stats",
    "take_events",
)


def without_tokens(execute_model):
    """The rig's workers know the tokens, and pickling them for each would take most of a run."""

    def run(step, **options):
        for request in step.scheduled_new_reqs:
            request.prompt_token_ids = request.prefill_token_ids = None
        return execute_model(step, **options)

    return run


class TimedEngine:
    """An engine of the rig that adds up the CPU time of its scheduler, and of the connector inside that."""

    def __init__(self, stack, num_tokens, *, is_connected=True, capacity="512MiB", tp=8):
        options = rig.Options(
            connector="MooncakeShmConnector" if is_connected else None,
            settings={"pool": stack.enter_context(scratch_pool()), "capacity": capacity},
            tp=tp,
            kv_heads=8,
            num_blocks=num_tokens // BLOCK + 1024,
            max_batch_tokens=8192,
            max_seqs=NUM_REQUESTS,
            engine_args={"hf_overrides": {"max_position_embeddings": 2 * LONG}},
        )
        self.engine = stack.enter_context(closing(rig.Engine(options)))
        executor = self.engine.core.model_executor
        executor.execute_model = without_tokens(executor.execute_model)
        gc.freeze()  # As vLLM does once it has started.
        self.spent = Counter()
        self.time(self.engine.scheduler, ("schedule", "update_from_output"), "scheduler")
        self.time(self.engine.core, ["request_block_hasher"], "hashing")
        if is_connected:
            self.time(self.engine.connector, CONNECTOR_CALLS, "connector")

    def time(self, owner, names, account):
        def timed(call):
            def run(*args, **kwargs):
                start = time.thread_time()
                try:
                    return call(*args, **kwargs)
                finally:
                    self.spent[account] += time.thread_time() - start

            return run

        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))

    def serve_batch(self, document, seed):
        """Returns the times of admitting a question of each request, and those of a mean decode step."""
        self.spent.clear()
        questions = [rig.prompt(20 + number, seed * NUM_REQUESTS + number) for number in range(NUM_REQUESTS)]
        results = [self.engine.add(document + question, DECODE_STEPS + 4) for question in questions]
        while not all(result.tokens for result in results):
            self.engine.step()
        admission = self.spent.copy()
        self.spent.clear()
        for _ in range(DECODE_STEPS):
            self.engine.step()
        step = {account: spent / DECODE_STEPS for account, spent in self.spent.items()}
        self.engine.run()
        assert all(result.tokens == result.expected and result.reused == len(document) for result in results)
        return admission, step


def long_document(report):
    with ExitStack() as stack:
        sides = {
            "long": (TimedEngine(stack, LONG), rig.prompt(LONG)),
            "short": (TimedEngine(stack, SHORT), rig.prompt(SHORT)),
            "without": (TimedEngine(stack, LONG, is_connected=False), rig.prompt(LONG)),
        }
        admissions, steps = ({name: [] for name in sides} for _ in range(2))
        for timed, document in sides.values():
            timed.engine.generate(document)
        for repeat in range(REPEATS):
            for name, (timed, document) in sides.items():
                admission, step = timed.serve_batch(document, repeat + 1)
                admissions[name].append(admission["scheduler"] + admission["hashing"])
                steps[name].append(step.get("connector"))
    name = "the connector in a decode step, 128k tokens to 1k"
    report.add(name, ratios(steps["long"], steps["short"]), "<= 1.2", detail=in_ms(steps["long"], steps["short"]))
    pair = admissions["long"], admissions["without"]
    report.add("admitting 32 requests of 128k tokens, to no connector", ratios(*pair), "<= 1.5", detail=in_ms(*pair))


def slowest_victim(num_rows, num_tenants=0):
    """The longest wait for a victim, among the first 4,096 of a full table."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        directory = Directory(Settings(directory=folder))
        table = Table.open(directory, MAX_CAPACITY_BYTES)
        while table.rows.count < num_rows:
            with table.locked() as file:
                table.double(file)
        rows = table.rows
        rows.size[:] = 4096
        rows.tick[:] = np.random.default_rng(0).permutation(num_rows)
        rows.priority[:] = rows.tick << REQUEST_SHIFT
        table.recount()
        policy = Policy(table)
        if num_tenants:
            rows.key[:] = 1
            rows.used[:] = time.time()
            rows.priority[:] += RETURNED << POSITION_BITS
            rows.owner[:] = 1 + rows.tick % num_tenants
            for owner in np.random.default_rng(0).zipf(1.5, 2000) % num_tenants:
                policy.tenants.note_hit(1 + int(owner), 0, is_regular=True)
        candidates = Victims(policy).candidates(MAX_TICK)
        return max(seconds(lambda: table.uncharge(next(candidates)[0])) for _ in range(4096))


def victims(report):
    small, large = ([slowest_victim(num_rows) for _ in range(REPEATS)] for num_rows in (1 << 16, 1 << 21))
    report.add(
        "the slowest choice of a victim, 2M rows to 64k", ratios(large, small), "<= 3", detail=in_ms(large, small)
    )
    for num_tenants in (8, 100_000):
        shared = [slowest_victim(1 << 21, num_tenants) for _ in range(REPEATS)]
        report.add(
            f"the same at 2M rows, {num_tenants:,} tenants to one", ratios(shared, large), detail=in_ms(shared, large)
        )


def skip(*_):
    """Unlike a mock, this keeps no record of its calls."""


def main():
    report = Report("scheduler")
    # The rig's writing and checking of KV in every step would take minutes, and is no part of the scheduler's time.
    with mock.patch.multiple(AttentionCache, read=skip, write=skip):
        long_document(report)
    victims(report)


if __name__ == "__main__":
    main()
