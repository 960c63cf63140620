"""The staged GPU copies, against one pinned copy of the same bytes. Needs torch alone.

`python -m tests.benchmarks.cuda cpu` runs the same code with a thread for a stream, to check it without a GPU.
"""

import os
import sys
import threading
import time

import torch

from mooncake_conn.client import CacheClient, Priorities, Transfer
from mooncake_conn.settings import Settings
from mooncake_conn_plugins.common.jobs import Job
from mooncake_conn_plugins.common.layout import KVLayout, Layer
from mooncake_conn_plugins.common.staging import CudaStream, StagedCopier
from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool, seconds

NUM_BLOCKS = 256  # Of 2 MiB: 32 layers, 8 heads and 16 tokens, as in an 8B Llama.


def stream_maker(device):
    if device.type == "cuda":
        return lambda: CudaStream(device)
    from tests.plugins.streams import SlowStream

    gate = threading.Event()
    gate.set()
    return lambda: SlowStream(gate, max_delay=0)


def measure(report, client, device):
    kv = torch.randn(32, 2 * NUM_BLOCKS, 8, 16, 256, device=device, dtype=torch.bfloat16)
    layout = KVLayout.of({str(index): Layer(layer, 8, layer[0].nbytes) for index, layer in enumerate(kv)})
    make_stream, num_bytes = stream_maker(device), NUM_BLOCKS * layout.block_bytes
    memory = torch.empty(num_bytes + (64 << 20), dtype=torch.uint8, device=device)
    copier = StagedCopier(client, {0: layout}, make_stream=make_stream, memory=memory)
    pinned = make_stream().pinned(num_bytes, torch.uint8)
    on_device = torch.empty_like(pinned, device=device)
    sources, targets = torch.randperm(2 * NUM_BLOCKS).view(2, -1).tolist()
    hashes, ticks, held = [], iter(range(1, 1000)), []

    def wait():
        if device.type == "cuda":
            torch.cuda.synchronize()

    def until_done(start):
        start()
        while not (results := copier.take_results()):
            time.sleep(0.0002)
        assert (results[0].outcome.num_blocks, results[0].outcome.reason) == (NUM_BLOCKS, None)

    def save():
        hashes[:], tick = [os.urandom(32) for _ in sources], next(ticks)
        job = Job(0, "", bytes(16), [Transfer(0, 1, list(hashes), sources, Priorities(tick, [tick] * NUM_BLOCKS))])
        return seconds(lambda: until_done(lambda: held.append(seconds(lambda: copier.save([job])))))

    def load():
        kv[:, targets] = 0
        wait()
        elapsed = seconds(
            lambda: until_done(lambda: copier.load(Job(0, "", bytes(16), [Transfer(0, 1, hashes, targets)])))
        )
        assert torch.equal(kv[:, targets], kv[:, sources])
        return elapsed

    def plain(target, source):
        return lambda: seconds(lambda: (target.copy_(source, non_blocking=True), wait()))

    save(), save(), load()
    sides = {"save": save, "down": plain(pinned, on_device), "load": load, "up": plain(on_device, pinned)}
    samples = in_turns(sides, 9)
    report.add(f"load, to one pinned copy, on {device.type}", ratios(samples["up"], samples["load"]), ">= 0.8")
    report.add(f"save, to one pinned copy, on {device.type}", ratios(samples["down"], samples["save"]), ">= 0.8")
    report.add("time that a save holds the engine's thread", [each * 1e3 for each in held[2:]], unit="ms")
    copier.close()


def main(device_name="cuda"):
    report = Report("cuda")
    if device_name == "cuda" and not torch.cuda.is_available():
        return report.skip("staged copies", "no CUDA device")
    with scratch_pool() as name:
        client = CacheClient(Settings.parse({"pool": name, "capacity": "530MiB"}))
        return measure(report, client, torch.empty(0, device=device_name).device)


if __name__ == "__main__":
    main(*sys.argv[1:])
