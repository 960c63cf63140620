"""The pool through its Python API, against one thread of numpy that copies the same pieces."""

import mmap
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np

from mooncake_conn import Pool, block_hashes
from mooncake_conn.pool.index.table import hash_keys
from mooncake_conn.pool.segments import kernel, mapping
from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool, seconds
from tests.cli.program import Program
from tests.engine.counts import wait_until

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
NUM_PIECES = 32
POOL_BYTES = 4 * GIB
WORKING_SET_BYTES = 512 * MIB
CHAIN_BYTES = 128 * MIB
REPEATS = 7


class Size(NamedTuple):
    """A size of block, with its targets."""

    label: str
    block_bytes: int
    get: str
    put: str
    busy_get: str
    busy_put: str
    past_the_cap: str | None = None
    first_fill: str | None = None


SIZES = (
    Size("64 KiB", 64 * KIB, ">= 1.0", ">= 0.8", ">= 0.6", ">= 0.4"),
    Size("352 KiB", 352 * KIB, ">= 1.2", ">= 1.3", ">= 0.9", ">= 0.7"),
    Size("2 MiB", 2 * MIB, ">= 1.3", ">= 1.6", ">= 0.9", ">= 0.8", ">= 0.7", ">= 0.9"),
)


def aligned(*shape):
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)), flags=mmap.MAP_PRIVATE), np.uint8).reshape(shape)


class Blocks:
    """A KV cache in which each block is one piece of every layer, and a plain copy of it for numpy to use."""

    def __init__(self, block_bytes, total_bytes=WORKING_SET_BYTES):
        self.block_bytes = block_bytes
        self.count = total_bytes // block_bytes
        self.num_bytes = self.count * block_bytes
        self.cache = aligned(NUM_PIECES, self.count, block_bytes // NUM_PIECES)
        self.flat = aligned(self.count, NUM_PIECES, block_bytes // NUM_PIECES)
        words = self.flat.reshape(-1).view(np.uint64)
        words[:] = np.arange(len(words), dtype=np.uint64)
        words *= np.uint64(0x9E3779B97F4A7C15)
        self.views = [self.cache[:, index] for index in range(self.count)]
        self.chain_length = CHAIN_BYTES // block_bytes
        self.numpy_get()

    def chains(self, hashes, views=None):
        for start in range(0, self.count, self.chain_length):
            yield hashes[start : start + self.chain_length], (views or self.views)[start : start + self.chain_length]

    def new_hashes(self):
        return [os.urandom(32) for _ in range(self.count)]

    def put(self, space, hashes):
        assert sum(space.put(*chain) for chain in self.chains(hashes)) == self.count

    def get(self, space, hashes, views=None):
        assert sum(space.get(*chain) for chain in self.chains(hashes, views)) == self.count

    def numpy_get(self):
        for view, block in zip(self.views, self.flat, strict=True):
            view[...] = block

    def numpy_put(self):
        for view, block in zip(self.views, self.flat, strict=True):
            block[...] = view

    def verified(self, read, timer=seconds):
        """Times a read into an emptied cache, and checks every byte."""
        self.cache.fill(0)
        elapsed = timer(read)
        for index, layer in enumerate(self.cache):
            assert np.array_equal(layer.view(np.uint64), self.flat[:, index].view(np.uint64))
        return elapsed


@contextmanager
def filled_pool(blocks):
    """A namespace with checksums, one without, and the hashes of the blocks, in a pool that has been filled twice."""
    with scratch_pool() as name, Pool(name, POOL_BYTES) as pool, Pool(name, verify=False) as raw:
        space = pool.namespace("bench")
        for _ in range(2 * POOL_BYTES // blocks.num_bytes):
            hashes = blocks.new_hashes()
            blocks.put(space, hashes)
        blocks.get(space, hashes)
        yield space, raw.namespace("bench"), hashes


def add_speeds(report, blocks, samples, targets, base="numpy"):
    for name, target in targets.items():
        speeds = (blocks.num_bytes / np.median(samples[side]) / 1e9 for side in (name, base))
        detail = "{:.1f} GB/s against {:.1f}".format(*speeds)
        report.add(name, ratios(samples[base], samples[name]), target, detail=detail)


class BusyThread:
    """Times an action on another thread, while this one computes in Python and counts its rounds."""

    def __init__(self):
        self.rates = []

    def __call__(self, action):
        ends = []

        def timed():
            try:
                return seconds(action)
            finally:
                ends.append(True)

        with ThreadPoolExecutor(1) as thread:
            start = time.perf_counter()
            future = thread.submit(timed)
            num_rounds = 0
            while not ends:
                sum(range(100))
                num_rounds += 1
            self.rates.append(num_rounds / (time.perf_counter() - start))
            return future.result()


def write_new_files(blocks):
    """Times a new tmpfs file for each block, written on every core. Its pieces are adjacent, which is easier."""
    num_threads = len(os.sched_getaffinity(0))

    def write(first):
        for index in range(first, blocks.count, num_threads):
            fd = os.open(f"{folder}/{index}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            assert os.write(fd, blocks.flat[index]) == blocks.block_bytes
            os.close(fd)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ThreadPoolExecutor(num_threads) as threads:
        return seconds(lambda: list(threads.map(write, range(num_threads))))


def copies(report, size):
    blocks = Blocks(size.block_bytes)

    def get(namespace=None, views=None, timer=seconds):
        return blocks.verified(lambda: blocks.get(namespace or space, hashes, views), timer)

    def first_get():
        mapping.drop_kept_mappings()  # As in a process that has never seen these blocks.
        return get()

    def put_new(timer=seconds):
        hashes[:] = blocks.new_hashes()
        elapsed = timer(lambda: blocks.put(space, hashes))
        get()
        return elapsed

    def first_fill():
        with scratch_pool() as name, Pool(name, 2 * WORKING_SET_BYTES) as pool:
            fresh = pool.namespace("bench")
            elapsed = seconds(lambda: blocks.put(fresh, hashes))
            get(fresh)
        return elapsed

    def measure(base, sides, repeats=REPEATS):
        """A side is its call and its target."""
        calls = {f"{name}, {size.label}": call for name, (call, _) in sides.items()}
        targets = {f"{name}, {size.label}": target for name, (_, target) in sides.items()}
        add_speeds(report, blocks, in_turns(calls | {"base": base}, repeats), targets, "base")

    def beside_a_busy_thread(name, base, call, target):
        busy = BusyThread()
        alone = BusyThread()

        def beside_and_alone():
            alone(lambda: time.sleep(0.1))
            return call(busy)

        measure(base, {f"{name} beside a busy Python thread": (beside_and_alone, target)})
        report.add(f"speed that the thread keeps, {name}, {size.label}", ratios(busy.rates, alone.rates), ">= 0.75")

    def numpy_get():
        return blocks.verified(blocks.numpy_get)

    def numpy_put():
        return seconds(blocks.numpy_put)

    with filled_pool(blocks) as (space, raw, hashes):
        measure(numpy_get, {"get": (get, size.get)})
        beside_a_busy_thread("get", numpy_get, lambda timer: get(timer=timer), size.busy_get)

        listed = [list(view) for view in blocks.views]
        sides = {"get without checksums": (lambda: get(raw), None)}
        sides["get into lists of pieces"] = (lambda: get(views=listed), None)
        sides["a process's first get"] = (first_get, None)
        measure(numpy_get, sides, 3)

        put_new()
        measure(numpy_put, {"put into a full pool": (put_new, size.put)})
        beside_a_busy_thread("put", numpy_put, put_new, size.busy_put)

        # With a cap of zero no block has a mapping, as in a pool that is far larger than the cap covers.
        mapping.drop_kept_mappings()
        with mock.patch.object(mapping, "MAX_KEPT_MAPPINGS", 0):
            measure(numpy_get, {"get past the cap on mappings": (get, size.past_the_cap)}, 5)
            measure(numpy_put, {"put past the cap on mappings": (put_new, None)}, 3)
    measure(lambda: write_new_files(blocks), {"first fill, to writing new files": (first_fill, size.first_fill)}, 5)


def with_a_holder(report):
    """The writer has mapped none of the slots on either side, as an engine that has just started."""
    blocks = Blocks(352 * KIB)

    def first_put(*, is_held, is_full):
        with ExitStack() as stack:
            name = stack.enter_context(scratch_pool())
            pool = stack.enter_context(Pool(name, WORKING_SET_BYTES * 5 // 4))
            if is_held:
                holder = stack.enter_context(Program().start("hold", "--pool", name))
                stack.callback(holder.kill)
                holder.stdout.readline()
            space = pool.namespace("bench")
            assert space.put(blocks.new_hashes()[:1], blocks.views[:1]) == 1
            for _ in range(2 * is_full):
                blocks.put(space, blocks.new_hashes())
            wait_until(lambda: not is_held or pool.used_bytes > 0.99 * pool.capacity, "the holder")
            time.sleep(0.5)
            mapping.drop_kept_mappings()
            hashes = blocks.new_hashes()
            elapsed = seconds(lambda: blocks.put(space, hashes))
            blocks.verified(lambda: blocks.get(space, hashes))
        return elapsed

    sides = {
        "put into a new pool with a holder, to a full one": lambda: first_put(is_held=True, is_full=False),
        "the same without a holder": lambda: first_put(is_held=False, is_full=False),
    }
    samples = in_turns(sides | {"full": lambda: first_put(is_held=False, is_full=True)}, 5)
    add_speeds(report, blocks, samples, dict(zip(sides, (">= 0.95", None), strict=True)), "full")


def match(report):
    tokens = np.random.default_rng(0).integers(50_000, size=2048 * 16).tolist()
    hashes = block_hashes(tokens)
    with scratch_pool() as name, Pool(name, GIB) as pool:
        space = pool.namespace("bench")
        assert space.put(hashes, [b"kv"] * 2048) == 2048
        for _ in range(49):
            assert space.put([os.urandom(32) for _ in range(2000)], [b"kv"] * 2000) == 2000
        assert (space.match(hashes), space.match([*hashes[:999], bytes(32), *hashes[1000:]])) == (2048, 999)
        sides = {
            "match": lambda: seconds(lambda: space.match(hashes)),
            "hash": lambda: seconds(lambda: block_hashes(tokens)),
        }
        sides["lookup"] = lambda: seconds(lambda: pool._store.present([space._digest], hash_keys(hashes)))
        samples = in_turns(sides, 31)
    for side, name, target in (("match", "match", "<= 2"), ("lookup", "the table's lookup", None)):
        detail = f"{np.median(samples[side]) * 1e3:.2f} ms against {np.median(samples['hash']) * 1e3:.2f}"
        report.add(
            f"time of {name}, to hashing 2,048 blocks", ratios(samples[side], samples["hash"]), target, detail=detail
        )


def _read_in_step(name, hashes, barrier):
    blocks = Blocks(2 * MIB, 128 * MIB)
    with Pool(name) as pool:
        space = pool.namespace("bench")
        blocks.verified(lambda: blocks.get(space, hashes))
        for _ in range(5):
            for action in (lambda: blocks.get(space, hashes), blocks.numpy_get):
                barrier.wait()
                for _ in range(4):
                    action()
                barrier.wait()
        blocks.verified(lambda: blocks.get(space, hashes))


def eight_processes(report):
    blocks, context = Blocks(2 * MIB, 128 * MIB), multiprocessing.get_context("spawn")
    barrier = context.Barrier(9, timeout=300)
    with scratch_pool() as name, Pool(name, 2 * GIB) as pool:
        readers = []
        for _ in range(8):
            hashes = blocks.new_hashes()
            blocks.put(pool.namespace("bench"), hashes)
            readers.append(context.Process(target=_read_in_step, args=(name, hashes, barrier)))
            readers[-1].start()
        samples = {"get in eight processes at once": [], "numpy": []}
        for _ in range(5):
            for side in samples.values():
                barrier.wait()
                side.append(seconds(barrier.wait) / 32)
        for reader in readers:
            reader.join()
            assert reader.exitcode == 0
    add_speeds(report, blocks, samples, {"get in eight processes at once": None})


def main(labels):
    """Measures the sizes named, such as "2 MiB", or else everything."""
    report = Report("pool")
    print(kernel.describe(), flush=True)
    for size in SIZES:
        if not labels or size.label in labels:
            copies(report, size)
    if not labels:
        with_a_holder(report)
        match(report)
        eight_processes(report)


if __name__ == "__main__":
    main(sys.argv[1:])
