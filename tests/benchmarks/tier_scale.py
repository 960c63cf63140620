"""The tiers under many requests, long prompts and many files: python -m tests.benchmarks.tier_scale

Each figure is the time of a hard case over that of an easy one, with a real mover.
"""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

from mooncake_conn.identity import part_digest
from mooncake_conn.pool.index.prefix_index import Group
from mooncake_conn.tiers import Tier
from mooncake_conn.tiers.blocks import PREFIX, Name
from tests.benchmarks.figures import Report, in_turns, ratios, seconds
from tests.tiers.hosts import NAMESPACE, Host, chain, wait_until

REPEATS = 5
ANSWER_SECONDS = 0.03
NUM_MISSES = 100
RANKS = [part_digest(NAMESPACE, f"rank {rank}") for rank in range(8)]
LONG_BLOCKS = 8192  # 128k tokens, in blocks of 16.
SHORT_BLOCKS = 64
REQUESTS_PER_SAMPLE = 50
NUM_FILES = 100_000
FILE_BYTES = 4096
_numbers = itertools.count()


class SlowTier(Tier):
    """Has no block, and says so after ANSWER_SECONDS."""

    is_writable = False

    def connect(self):
        pass

    def contains(self, keys):
        time.sleep(ANSWER_SECONDS)
        return [False] * len(keys)

    def load(self, keys):
        return [None] * len(keys)


class FullTier(SlowTier):
    """Claims the blocks that it is offered at once, which leaves only the mover's own work to measure."""

    is_writable = True

    def contains(self, keys):
        return [not key.endswith("0" * 16) for key in keys]


def register_tiers(folder):
    """Gives the two tiers above their schemes, as installing a package would."""
    metadata = Path(folder, "tier_scale-0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tier-scale\nVersion: 0\n")
    module = "tests.benchmarks.tier_scale"
    entries = f"[mooncake_conn.tiers]\nslow = {module}:SlowTier\nfull = {module}:FullTier\n"
    (metadata / "entry_points.txt").write_text(entries)
    sys.path.append(folder)


def new_chain(length):
    return chain(next(_numbers), length)


def add_ratio(report, name, samples, hard, easy, target=None):
    hard_ms, easy_ms = (sorted(samples[side])[len(samples[side]) // 2] * 1e3 for side in (hard, easy))
    detail = f"{hard_ms:.1f} ms against {easy_ms:.1f}"
    report.add(name, ratios(samples[hard], samples[easy]), target, detail=detail)


def measure_misses(report):
    def burst(is_shared, *, wait_for_all):
        """Returns the time until all of the misses end, or that of one more request right behind them."""
        first = new_chain(1)
        prompts = [(first if is_shared else new_chain(1)) + new_chain(15) for _ in range(NUM_MISSES)]
        began_at = time.perf_counter()
        handles = [host.start_fetch(prompt) for prompt in prompts]
        behind = None if wait_for_all else lone_miss()
        for handle in handles:
            host.wait(handle)
        return behind or time.perf_counter() - began_at

    def lone_miss():
        return seconds(lambda: host.wait(host.start_fetch(new_chain(16))))

    with contextlib.closing(Host("slow://?timeout=60")) as host:
        host.wait_for_tiers()
        sides = {
            "shared": functools.partial(burst, True, wait_for_all=True),
            "distinct": functools.partial(burst, False, wait_for_all=True),
            "behind": functools.partial(burst, True, wait_for_all=False),
            "alone": lone_miss,
        }
        samples = in_turns(sides, REPEATS)
        assert host.count("timeouts") == host.count("errors") == 0
    add_ratio(report, "100 misses with one first block / with distinct ones", samples, "shared", "distinct", "<= 1.2")
    add_ratio(report, "an unrelated miss behind those 100 / alone", samples, "behind", "alone", "<= 4")


def cpu_seconds(pid):
    """Of all of a process's threads."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def settled_cpu_seconds(pid):
    """Waits until the process is idle, since the mover goes on working after a fetch has ended."""
    while True:
        before = cpu_seconds(pid)
        time.sleep(0.05)
        after = cpu_seconds(pid)
        if after - before < 0.002:
            return after


def measure_long_prompt(report):
    def mover_seconds(document, num_requests=REQUESTS_PER_SAMPLE):
        """Returns the mover's CPU time for a request that has one new block after the document."""
        before = settled_cpu_seconds(host.mover.process.pid)
        for _ in range(num_requests):
            missing = os.urandom(24) + bytes(8)
            host.wait(host.start_fetch([*document, missing], start=len(document), groups=[(Group(), [RANKS])]))
        return (settled_cpu_seconds(host.mover.process.pid) - before) / num_requests

    with contextlib.closing(Host("full://?timeout=60", block_bytes=8, capacity="512MiB")) as host:
        host.wait_for_tiers()
        documents = {"long": new_chain(LONG_BLOCKS), "short": new_chain(SHORT_BLOCKS)}
        for document, namespace in itertools.product(documents.values(), RANKS):
            host.put(document, namespace)
        # The first requests offer the whole document to the tier, half a queue at a time.
        first_time = sum(mover_seconds(documents["long"], 1) for _ in range(3))
        sides = {name: functools.partial(mover_seconds, document) for name, document in documents.items()}
        samples = in_turns(sides, REPEATS)
        assert host.count("timeouts") == host.count("errors") == 0
    add_ratio(report, "mover's CPU, TP=8, one block missing: 128k tokens / 1k", samples, "long", "short")
    report.add("the same, once in 5 minutes: offering the 128k tokens", [first_time * 1e3], unit="ms")


def fill_folder(folder, num_files):
    """Makes sparse files, as a folder tier would have left them."""
    root = Path(folder, PREFIX)
    root.mkdir(0o700)
    for ending in range(256):
        (root / f"{ending:02x}").mkdir(0o700)
    for block_hash in new_chain(num_files):
        key = Name(NAMESPACE, block_hash).key
        with open(f"{root}/{key[-2:]}/{key}", "wb") as file:
            file.truncate(FILE_BYTES)
    (root / "usage").write_text(f"{num_files * FILE_BYTES:020}")


def measure_first_write(report):
    def first_write(folder):
        with contextlib.closing(Host(f"file://{folder}?capacity=100GiB&timeout=60")) as host:
            host.wait_for_tiers()
            hashes = new_chain(1)
            host.put(hashes)
            began_at = time.perf_counter()
            host.mover.offer(NAMESPACE, hashes)
            wait_until(lambda: host.count("written_blocks"))
            return time.perf_counter() - began_at

    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as empty:
        fill_folder(large, NUM_FILES)
        fill_folder(empty, 0)
        samples = in_turns({"large": lambda: first_write(large), "empty": lambda: first_write(empty)}, REPEATS)
    add_ratio(report, "a mover's first write: a folder of 100,000 files / of none", samples, "large", "empty", "<= 2")


def main():
    report = Report("tier_scale")
    with tempfile.TemporaryDirectory() as folder:
        register_tiers(folder)
        measure_misses(report)
        measure_long_prompt(report)
        measure_first_write(report)


if __name__ == "__main__":
    main()
