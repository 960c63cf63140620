"""The highest rate of KV at which no save is cancelled, on a GPU's path with CPU tensors.

The model's thread computes in Python throughout, and ends a step with 64 MiB of KV at fixed times. Saves may hold the
blocks of eight steps. A ninth would need blocks that are still held, and so would cancel a save. The copy from the
device, which takes no CPU time on a GPU, is left out on both sides. A further row has a thread make it.
"""

import functools
import itertools
import os
import shutil
import tempfile
import time
from contextlib import ExitStack, closing

import torch
from vllm.v1.kv_offload.tiering.fs.io import batch_store_block
from vllm.v1.kv_offload.tiering.fs.thread_pool import DualQueueThreadPool

from mooncake_conn.client import CacheClient, EngineInfo, Group, GroupLayout
from mooncake_conn.settings import Settings
from mooncake_conn_plugins.common.jobs import Job
from mooncake_conn_plugins.common.layout import KVLayout, Layer
from mooncake_conn_plugins.common.selftest import BLOCK_TOKENS, HEADS_BY_SHAPE, NUM_LAYERS, WORDS_PER_HEAD
from mooncake_conn_plugins.common.staging import StagedCopier
from mooncake_conn_plugins.common.streams import ThreadStream
from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool

POOL_BYTES = 4 << 30
STEP_BYTES = 64 << 20
NUM_HELD_STEPS = 8
NUM_STEPS = 40
REPEATS = 3


def make_layout(num_heads):
    kv = torch.empty(NUM_HELD_STEPS * STEP_BYTES // 8, dtype=torch.int64).random_()
    kv = kv.view(NUM_LAYERS, -1, num_heads, BLOCK_TOKENS, WORDS_PER_HEAD)
    return KVLayout.of({str(index): Layer(each, num_heads, each[0].nbytes) for index, each in enumerate(kv)})


class NoCopy(ThreadStream):
    def pinned(self, num_bytes):
        return super().pinned(num_bytes).random_()

    def run(self, after, work):
        return after


class Ours:
    def __init__(self, stack, layout, make_stream):
        self.step_blocks = STEP_BYTES // layout.block_bytes
        client = stack.enter_context(closing(CacheClient(Settings(stack.enter_context(scratch_pool()), POOL_BYTES))))
        self._copier = stack.enter_context(closing(StagedCopier(client, {0: layout}, make_stream=make_stream)))
        group = GroupLayout(0, Group(), {0: layout.block_bytes})
        self._cache = client.register({"weights": "bench"}, [group], EngineInfo("bench", "kv_both", 1, "random"))
        self._plans = {}
        self._ids = itertools.count()
        for _ in range(2 * POOL_BYTES // STEP_BYTES):
            self.save(range(self.step_blocks))
            self.drain()

    def save(self, block_ids):
        prefix = self._cache.new_prefix()
        prefix.extend([os.urandom(32) for _ in block_ids])
        job_id = next(self._ids)
        plan = self._cache.plan_save(prefix, {0: dict(enumerate(block_ids))}, 0, len(prefix), len(prefix))
        self._plans[job_id] = plan
        self._copier.save([Job(job_id, "", prefix.namespace, plan.transfers)])

    def num_open(self):
        for job_id, outcome in self._copier.take_results():
            assert outcome.num_stored == self.step_blocks, outcome
            self._cache.end_save(self._plans.pop(job_id), has_stored=True)
        return len(self._plans)

    def drain(self):
        self._copier.drain()
        assert not self.num_open()


class FsTier:
    """vLLM's writer and its 16 threads, on tmpfs. A save holds its place in the CPU tier until it is written."""

    def __init__(self, stack, layout):
        self.step_blocks = STEP_BYTES // layout.block_bytes
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm"))
        self._threads = DualQueueThreadPool(0, 16)
        stack.callback(self._threads.shutdown)
        self._block_bytes = layout.block_bytes
        self._tier = memoryview(torch.ones(NUM_HELD_STEPS * STEP_BYTES, dtype=torch.uint8).numpy())
        self._num_open = 0

    def save(self, block_ids):
        paths = [f"{self._folder}/blocks/{os.urandom(32).hex()}" for _ in block_ids]
        offsets = [block_id * self._block_bytes for block_id in block_ids]
        write = functools.partial(batch_store_block, paths, self._tier, offsets, self._block_bytes, False)
        self._threads.enqueue_store(0, 1, [write])
        self._num_open += 1

    def num_open(self):
        for _, has_succeeded, _ in self._threads.get_finished():
            assert has_succeeded
            self._num_open -= 1
        return self._num_open

    def drain(self):
        while self.num_open():
            time.sleep(0.01)
        shutil.rmtree(f"{self._folder}/blocks")  # Off the clock, while we evict on it.


def run_steps(side, step_seconds, *, may_wait=False):
    """Returns the bytes saved in a second, or None if a save would have been cancelled."""
    start = time.perf_counter()
    try:
        for step in range(NUM_STEPS):
            while time.perf_counter() < start + step * step_seconds or (may_wait and side.num_open() == NUM_HELD_STEPS):
                sum(range(100))
            if side.num_open() == NUM_HELD_STEPS:
                return None
            first = step % NUM_HELD_STEPS * side.step_blocks
            side.save(range(first, first + side.step_blocks))
        return (NUM_STEPS - side.num_open()) * STEP_BYTES / (time.perf_counter() - start)
    finally:
        side.drain()


def highest_rate(side):
    """Starts at what the side saves when the model waits for it, since the held steps can hide a higher rate."""
    rate = run_steps(side, 0, may_wait=True)
    while not run_steps(side, STEP_BYTES / rate):
        rate *= 0.9
    return rate / 1e9


def main():
    report = Report("saves")
    torch.set_num_threads(1)
    for name, num_heads in HEADS_BY_SHAPE.items():
        layout = make_layout(num_heads)
        with ExitStack() as stack:
            sides = Ours(stack, layout, NoCopy), FsTier(stack, layout), Ours(stack, layout, ThreadStream)
            calls = {side: functools.partial(highest_rate, side) for side in sides}
            ours, theirs, copying = in_turns(calls, REPEATS).values()
        report.add(f"no save is cancelled, {name}", ours, unit="GB/s")
        report.add(f"the same while a thread plays the device, {name}", copying, unit="GB/s")
        report.add(f"vLLM's fs tier, {name}", theirs, unit="GB/s")
        report.add(f"ours to that tier's, {name}", ratios(ours, theirs))


if __name__ == "__main__":
    main()
