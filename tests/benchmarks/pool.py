"""The pool through its Python API, against one thread of numpy that copies the same pieces."""

import functools
import mmap
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np

from mooncake_conn import Pool, block_hashes
from mooncake_conn.pool.directory import File
from mooncake_conn.pool.mapping import drop_kept_mappings, map_file
from mooncake_conn.pool.table import hash_keys
from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool, seconds

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
NUM_PIECES = 32
REPEATS = 9


def aligned(*shape):
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)), flags=mmap.MAP_PRIVATE), np.uint8).reshape(shape)


class Blocks:
    """A KV cache in which each block is one piece of every layer, and a plain copy of it for numpy to use."""

    def __init__(self, block_bytes, total_bytes=GIB):
        self.count = total_bytes // block_bytes
        self.num_bytes = self.count * block_bytes
        self.cache = aligned(NUM_PIECES, self.count, block_bytes // NUM_PIECES)
        self.flat = aligned(self.count, NUM_PIECES, block_bytes // NUM_PIECES)
        words = self.flat.reshape(-1).view(np.uint64)
        words[:] = np.arange(len(words), dtype=np.uint64)
        words *= np.uint64(0x9E3779B97F4A7C15)
        self.views = [self.cache[:, index] for index in range(self.count)]
        self.chain_length = max(4, 128 * MIB // block_bytes)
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

    def verified(self, read):
        """Times a read into an emptied cache, and checks every byte."""
        self.cache.fill(0)
        elapsed = seconds(read)
        for view, block in zip(self.views, self.flat, strict=True):
            assert np.array_equal(view.view(np.uint64), block.view(np.uint64))
        return elapsed


@contextmanager
def filled_pool(blocks):
    """A namespace with checksums, one without, and the hashes of the blocks, in a pool that they just about fill."""
    with (
        scratch_pool() as name,
        Pool(name, blocks.num_bytes * 33 // 32 + 4 * MIB) as pool,
        Pool(name, verify=False) as raw,
    ):
        space, hashes = pool.namespace("bench"), blocks.new_hashes()
        blocks.put(space, hashes)
        yield space, raw.namespace("bench"), hashes


def add_speeds(report, blocks, samples, targets):
    for name, target in targets.items():
        speeds = (blocks.num_bytes / np.median(samples[side]) / 1e9 for side in (name, "numpy"))
        detail = "{:.1f} GB/s against {:.1f}".format(*speeds)
        report.add(name, ratios(samples["numpy"], samples[name]), target, detail=detail)


def copies(report, label, block_bytes, has_targets=False):
    blocks = Blocks(block_bytes)
    listed = [list(view) for view in blocks.views]

    def first_read():
        drop_kept_mappings()  # As in a process that has never seen these blocks.
        return blocks.verified(lambda: blocks.get(space, hashes))

    def put_new():
        hashes[:] = blocks.new_hashes()
        elapsed = seconds(lambda: blocks.put(space, hashes))
        blocks.verified(lambda: blocks.get(space, hashes))
        return elapsed

    def first_fill():
        with scratch_pool() as name, Pool(name, 2 * GIB) as pool:
            elapsed = seconds(lambda: blocks.put(pool.namespace("bench"), hashes))
            blocks.verified(lambda: blocks.get(pool.namespace("bench"), hashes))
        drop_kept_mappings()
        return elapsed

    def measure(numpy, sides, repeats=REPEATS):
        """A side is its call and its target."""
        calls = {f"{name}, {label}": call for name, (call, _) in sides.items()}
        samples = in_turns(calls | {"numpy": numpy}, repeats)
        add_speeds(
            report, blocks, samples, {f"{name}, {label}": has_targets and side[1] for name, side in sides.items()}
        )

    with filled_pool(blocks) as (space, raw, hashes):
        numpy_get, numpy_put = lambda: blocks.verified(blocks.numpy_get), lambda: seconds(blocks.numpy_put)
        warm = {
            "get": (lambda: blocks.verified(lambda: blocks.get(space, hashes)), ">= 0.65"),
            "get without checksums": (lambda: blocks.verified(lambda: blocks.get(raw, hashes)), ">= 0.9"),
            "get into lists of pieces": (lambda: blocks.verified(lambda: blocks.get(space, hashes, listed)), ">= 0.65"),
        }
        measure(numpy_get, warm)
        measure(numpy_get, {"a process's first get": (first_read, None)}, 5)
        put_new()
        measure(numpy_put, {"put into a full pool": (put_new, ">= 0.6")})
    measure(numpy_put, {"first fill of a pool": (first_fill, None)}, 5)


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


def beside_a_busy_thread(report):
    blocks = Blocks(2 * MIB, 256 * MIB)

    def in_background(action):
        # numpy gets the short switch interval too, which the pool sets for itself.
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(action)
            while not future.done():
                sum(range(100))
            future.result()

    def read(action):
        return lambda: blocks.verified(lambda: in_background(action))

    def put_new():
        hashes[:] = blocks.new_hashes()
        elapsed = seconds(lambda: in_background(lambda: blocks.put(space, hashes)))
        blocks.verified(lambda: blocks.get(space, hashes))
        return elapsed

    with filled_pool(blocks) as (space, _, hashes):
        for call, ours, numpy in (
            ("get", read(lambda: blocks.get(space, hashes)), read(blocks.numpy_get)),
            ("put", put_new, lambda: seconds(lambda: in_background(blocks.numpy_put))),
        ):
            name = f"{call} beside a busy Python thread"
            add_speeds(report, blocks, in_turns({name: ours, "numpy": numpy}, 5), {name: None})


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


def page_costs(report):
    """Where the time of a first fill goes."""
    source, samples = aligned(2 * MIB), {"allocate": [], "clear and map": [], "copy to": []}
    source.fill(1)
    with ExitStack() as files:
        for _ in range(100):
            file = files.enter_context(File(os.memfd_create("bench")))
            memory = []
            steps = (
                functools.partial(file.allocate, 2 * MIB),
                lambda file=file, memory=memory: memory.append(map_file(file, 2 * MIB)),
                lambda memory=memory: np.copyto(memory[0], source),
            )
            for times, step in zip(samples.values(), steps, strict=True):
                times.append(seconds(step) * 1e3)
    for name, times in samples.items():
        report.add(f"time to {name} 2 MiB of new pages", times, unit="ms")


def main():
    report = Report("pool")
    copies(report, "2 MiB", 2 * MIB, has_targets=True)
    copies(report, "360 KiB", 360 * KIB)
    copies(report, "32 MiB", 32 * MIB)
    page_costs(report)
    match(report)
    beside_a_busy_thread(report)
    eight_processes(report)


if __name__ == "__main__":
    main()
