"""The Python API against Mooncake Store on one host: python -m tests.benchmarks.mooncake_store

Blocks of 2 MiB lie in 32 pieces, as in an engine's layers. Every side reads and writes the same two aligned buffers,
and may use every core. Mooncake runs with whichever `Tuning` is fastest in a trial. We put into a full pool, while its
store is emptied beforehand, off the clock. A figure is its time divided by ours.
"""

import argparse
import ctypes
import functools
import hashlib
import itertools
import mmap
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from mooncake_conn import Pool
from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool, seconds
from tests.benchmarks.loopback import loopback_only
from tests.tiers.network import why_no_network
from tests.tiers.servers import MooncakeStore

PIECES, PIECE_BYTES = 32, 64 << 10
BLOCK_BYTES = PIECES * PIECE_BYTES
OUR_BATCH = 32
# Its TCP transport fails with more than about 2,048 pieces in flight.
TCP_BLOCKS = 32
VARIABLES = {"MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "2", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}


class Buffers:
    """They come from Mooncake's allocator, since its same-host mode takes no others."""

    def __init__(self, num_blocks):
        from mooncake.store import MooncakeHostMemAllocator

        self._allocator, self.num_blocks = MooncakeHostMemAllocator(), num_blocks
        self.source, self.target = (self._allocate(PIECES, num_blocks) for _ in range(2))
        self.staging = self._allocate(TCP_BLOCKS, PIECES)
        generator = np.random.default_rng(0)
        for layer in self.source:
            layer[:] = generator.integers(1 << 63, size=layer.shape)

    def change(self):
        """So that what an earlier put left in a store's memory cannot pass for a new block."""
        self.source += 1

    def check(self, blocks):
        assert all(np.array_equal(self.source[:, block], self.target[:, block]) for block in blocks), "wrong bytes"

    def _allocate(self, rows, columns):
        size = rows * columns * PIECE_BYTES
        address = self._allocator.alloc(size)
        assert address and address % mmap.PAGESIZE == 0
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint64).reshape(rows, columns, -1)


class Side:
    """`put` stores all blocks under new names, and `get` reads those of the last put."""

    def __init__(self, buffers):
        self.buffers, self.blocks, self.names = buffers, range(buffers.num_blocks), []
        self._rounds = itertools.count()

    def new_names(self):
        number = next(self._rounds)
        return [hashlib.sha256(b"%d %d" % (number, block)).digest() for block in self.blocks]

    def parts(self, size):
        return [slice(start, start + size) for start in self.blocks[::size]]

    def time_get(self):
        self.buffers.target.fill(0)
        elapsed = self.get()
        self.buffers.check(self.blocks)
        return elapsed


class Ours(Side):
    def __init__(self, buffers, pool):
        super().__init__(buffers)
        self._namespace = pool.namespace("bench")
        self._sources, self._targets = (list(array.swapaxes(0, 1)) for array in (buffers.source, buffers.target))

    def put(self):
        self.names = self.new_names()
        return self._time(self._namespace.put, self._sources)

    def get(self):
        return self._time(self._namespace.get, self._targets)

    def check_put(self):
        """A full pool may already have evicted some of the new blocks."""
        self.buffers.target.fill(0)
        kept = [block for block in self.blocks if self._namespace.get([self.names[block]], [self._targets[block]])]
        assert len(kept) > len(self.blocks) / 2, f"the pool kept only {len(kept)} new blocks"
        self.buffers.check(kept)

    def _time(self, call, places):
        batches, counts = [(self.names[part], places[part]) for part in self.parts(OUR_BATCH)], []
        elapsed = seconds(lambda: counts.extend(itertools.starmap(call, batches)))
        assert sum(counts) == len(self.blocks), f"{call.__name__} moved {sum(counts)} blocks"
        return elapsed


class Tuning(NamedTuple):
    threads: int = 1
    batch: int = 16
    # Over TCP every piece is a request, so moving whole blocks through a staging buffer can pay for the extra copy.
    staged: bool = False


class Mooncake(Side):
    def __init__(self, buffers, server, same_host):
        from mooncake.store import MooncakeDistributedStore

        super().__init__(buffers)
        self._store, self._same_host, self.tuning = MooncakeDistributedStore(), same_host, Tuning()
        registered = [buffers.source, buffers.target]
        if same_host:
            host, master_port = server.address.split(":")
            # On a loaded host the lender can listen for some seconds before it answers.
            for _ in range(3):
                status = self._store.setup_dummy(0, 16 << 20, f"{host}:{int(master_port) + 1}")
                if not status:
                    break
                self._store = MooncakeDistributedStore()
        else:
            status = self._store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 0, "tcp", "", server.address)
            registered.append(buffers.staging)
        for array in registered:
            status = status or self._store.register_buffer(array.ctypes.data, array.nbytes)
        if status:
            raise ConnectionError(f"its client did not start (status {status})")
        self._sources, self._targets = (
            [[piece.ctypes.data for piece in array[:, block]] for block in self.blocks]
            for array in (buffers.source, buffers.target)
        )

    def close(self):
        self._store.close()

    def put(self):
        self._store.remove_all(force=True)
        self.names = [name.hex() for name in self.new_names()]
        return self._time(self._put, success=0)

    def get(self):
        return self._time(self._get, success=BLOCK_BYTES)

    def tune(self, timed):
        """Keeps the tuning with which `timed` is fastest."""

        def attempt(tuning):
            self.tuning = tuning
            return timed()

        cores = len(os.sched_getaffinity(0))
        choices = itertools.starmap(Tuning, itertools.product({1, cores, 2 * cores}, (2, 8, 32, 128), (False, True)))
        allowed = [
            each
            for each in choices
            if (not each.staged if self._same_host else each.threads * each.batch <= TCP_BLOCKS)
        ]
        all_blocks = self.blocks
        if not self._same_host:
            self.blocks = all_blocks[:TCP_BLOCKS]  # With all of them, its slow tunings would take minutes.
        trials = in_turns({each: functools.partial(attempt, each) for each in allowed}, 2)
        self.blocks = all_blocks
        self.tuning = min(trials, key=lambda each: statistics.median(trials[each]))

    def _put(self, part, staging):
        if staging is None:
            return self._store.batch_put_from_multi_buffers(*self._in_pieces(part, self._sources))
        np.copyto(staging, self.buffers.source[:, part].swapaxes(0, 1))
        return self._store.batch_put_from(*self._whole(part, staging))

    def _get(self, part, staging):
        if staging is None:
            return self._store.batch_get_into_multi_buffers(*self._in_pieces(part, self._targets))
        statuses = self._store.batch_get_into(*self._whole(part, staging))
        np.copyto(self.buffers.target[:, part].swapaxes(0, 1), staging)
        return statuses

    def _in_pieces(self, part, addresses):
        return self.names[part], addresses[part], [[PIECE_BYTES] * PIECES] * len(self.blocks[part])

    def _whole(self, part, staging):
        return self.names[part], [block.ctypes.data for block in staging], [BLOCK_BYTES] * len(staging)

    def _time(self, move, success):
        num_threads, batch, staged = self.tuning
        parts, statuses = iter(self.parts(batch)), []

        def drain(thread):
            for part in parts:
                staging = self.buffers.staging[thread * batch :][: len(self.blocks[part])] if staged else None
                statuses.extend(move(part, staging))

        with ThreadPoolExecutor(num_threads) as threads:
            elapsed = seconds(lambda: list(threads.map(drain, range(num_threads))))
        assert statuses == [success] * len(self.blocks), f"Mooncake answered {set(statuses)} with {self.tuning}"
        return elapsed


def compare(report, name, target, ours, theirs, peer, repeats):
    in_turns({"ours": ours, "theirs": theirs}, 2)
    samples = in_turns({"ours": ours, "theirs": theirs}, repeats)
    our_rate, their_rate = (len(peer.blocks) * BLOCK_BYTES / statistics.median(each) / 1e9 for each in samples.values())
    detail = f"{our_rate:.2f} against {their_rate:.2f} GB/s with {peer.tuning}"
    report.add(name, ratios(samples["theirs"], samples["ours"]), target, detail=detail)


def open_pool(cleanup, buffers, capacity):
    return Ours(buffers, cleanup.enter_context(Pool(cleanup.enter_context(scratch_pool()), capacity)))


def measure(report, buffers, over_tcp, same_host, repeats):
    working_set = buffers.source.nbytes
    with ExitStack() as cleanup:
        ours = open_pool(cleanup, buffers, 2 * working_set + (32 << 20))
        for name, target, peer in (
            ("get: ours / Mooncake Store's same-host mode", ">= 1.3", same_host),
            ("get: ours / Mooncake Store over TCP", ">= 2.5", over_tcp),
        ):
            buffers.change()
            ours.put()
            peer.put()
            peer.tune(peer.get)
            compare(report, name, target, ours.time_get, peer.time_get, peer, repeats)
    with ExitStack() as cleanup:
        ours = open_pool(cleanup, buffers, working_set)
        over_tcp.tune(over_tcp.put)
        compare(report, "put: ours / Mooncake Store over TCP", ">= 2.5", ours.put, over_tcp.put, over_tcp, repeats)
        buffers.change()
        ours.put()
        ours.check_put()
        over_tcp.put()
        over_tcp.time_get()


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=256, help="of 2 MiB, in the working set")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args(arguments)
    if options.blocks < 2 * OUR_BATCH:
        parser.error(f"--blocks must be at least {2 * OUR_BATCH}")
    report = Report("mooncake_store")
    if reason := MooncakeStore.why_missing() or why_no_network():
        report.skip("Mooncake Store", reason)
        return
    os.environ.update(VARIABLES | os.environ)
    with ExitStack() as cleanup:
        network = cleanup.enter_context(loopback_only())
        buffers = Buffers(options.blocks)
        try:
            server = cleanup.enter_context(closing(MooncakeStore(network, f"{2 * buffers.source.nbytes >> 20}MB")))
            server.start()
            clients = [cleanup.enter_context(closing(Mooncake(buffers, server, mode))) for mode in (False, True)]
        except (AssertionError, OSError) as error:
            report.skip("Mooncake Store", error)
            return
        measure(report, buffers, *clients, options.repeats)


if __name__ == "__main__":
    main(sys.argv[1:])
