"""Each tier against its bare client: python -m tests.benchmarks.tiers [KIND ...]

Ours is timed as the engine sees it, from `fetch` until the blocks are verified and in a full pool, and from `offer`
until they are counted as written. The bare client moves the same bytes to or from plain memory, with no lookup and no
check, on whichever number of threads is fastest. Every byte that either side read is compared afterwards.
"""

import argparse
import contextlib
import itertools
import mmap
import multiprocessing
import os
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mooncake_conn.pool.index.table import hash_keys
from tests.benchmarks.figures import Report, in_turns, ratios, seconds
from tests.tiers.hosts import NAMESPACE, Host, chain, content, wait_until
from tests.tiers.network import Network, why_no_network
from tests.tiers.servers import VARIABLES, MooncakeStore, SeaweedFs

BLOCK_BYTES = 2 << 20
THREAD_COUNTS = (1, 4)
TARGET = ">= 0.7"


class BareClient:
    """`write` stores the rows of `source` under new names, and `read` gets those of the last write."""

    def __init__(self, place, length):
        self.place, self.rows = place, range(length)
        # On page boundaries: some processors copy three times slower to where numpy would put an array.
        memory = np.frombuffer(mmap.mmap(-1, 2 * length * BLOCK_BYTES, mmap.MAP_PRIVATE), np.uint8)
        self.source, self.target = memory.reshape(2, length, BLOCK_BYTES)
        self.source[:] = [content(NAMESPACE, each, BLOCK_BYTES) for each in chain("bare", length)]
        self.names, self._rounds = [], itertools.count()
        self.connect()

    def time_write(self, num_threads):
        number = next(self._rounds)
        self.names = [f"bare-{number}-{row}" for row in self.rows]
        return self._time(self.write, num_threads)[0]

    def time_read(self, num_threads):
        self.target.fill(1)
        self.prepare_read()
        elapsed, blocks = self._time(self.read, num_threads)
        for row, block in zip(self.rows, itertools.chain(*blocks), strict=True):
            assert np.array_equal(np.frombuffer(block, np.uint8), self.source[row])
        return elapsed

    def connect(self):
        pass

    def prepare_read(self):
        pass

    def _time(self, move, num_threads):
        results, shares = [], [share.tolist() for share in np.array_split(self.rows, num_threads)]
        with ThreadPoolExecutor(num_threads) as threads:
            return seconds(lambda: results.extend(threads.map(move, shares))), results


class BareFolder(BareClient):
    def write(self, rows):
        for row in rows:
            Path(self.place, self.names[row]).write_bytes(self.source[row])

    def read(self, rows):
        for row in rows:
            with open(Path(self.place, self.names[row]), "rb", buffering=0) as file:
                file.readinto(self.target[row])
        return [self.target[row] for row in rows]


class BareColdFolder(BareFolder):
    def prepare_read(self):
        forget_cached_pages(self.place)


def forget_cached_pages(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class BareS3(BareClient):
    def connect(self):
        from obstore.store import S3Store

        self.store = S3Store(SeaweedFs.BUCKET, endpoint=self.place, client_options={"allow_http": True})

    def write(self, rows):
        for row in rows:
            self.store.put(self.names[row], self.source[row].tobytes())

    def read(self, rows):
        return [self.store.get(self.names[row]).bytes() for row in rows]


class BareMooncake(BareClient):
    def connect(self):
        os.environ["MC_LOG_LEVEL"] = "ERROR"
        from mooncake.store import MooncakeDistributedStore

        self.store, (own_address, master) = MooncakeDistributedStore(), self.place
        assert self.store.setup(own_address, "P2PHANDSHAKE", 0, 0, "tcp", "", master) == 0
        for array in (self.source, self.target):
            assert self.store.register_buffer(array.ctypes.data, array.nbytes) == 0

    def write(self, rows):
        assert not any(self.store.batch_put_from(*self._arguments(self.source, rows)))

    def read(self, rows):
        self.store.batch_get_into(*self._arguments(self.target, rows))
        return [self.target[row] for row in rows]

    def _arguments(self, array, rows):
        return [self.names[row] for row in rows], [array[row].ctypes.data for row in rows], [BLOCK_BYTES] * len(rows)


class BarePeer(BareClient):
    """pyzmq under CURVE, as the tier is. One of these serves, and another reads."""

    def connect(self):
        import zmq

        self.context = zmq.Context(io_threads=max(THREAD_COUNTS))
        self.idle = []

    def serve(self):
        import zmq

        socket = self.context.socket(zmq.ROUTER)
        socket.curve_server, socket.curve_secretkey = True, self.place[1][1]
        socket.bind(self.place[0])

        def answer():
            while True:
                route, row = socket.recv_multipart()
                socket.send_multipart([route, self.source[int(row)]], copy=False)

        threading.Thread(target=answer, daemon=True).start()

    def read(self, rows):
        import zmq

        try:
            socket = self.idle.pop()
        except IndexError:
            socket = self.context.socket(zmq.DEALER)
            socket.curve_serverkey = self.place[1][0]
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.connect(self.place[0])
        for row in rows:
            socket.send(b"%d" % row)
        blocks = [socket.recv(copy=False).buffer for _ in rows]
        self.idle.append(socket)
        return blocks


def _make(kind, *arguments):
    global _client
    _client = kind(*arguments)


def _call(method, *arguments):
    return getattr(_client, method)(*arguments)


def start_bare(cleanup, inside, *arguments):
    """In a process of its own, as the mover is. Returns a function that calls its methods."""
    with inside():
        process = cleanup.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        process.submit(_make, *arguments).result()
    return lambda *call: process.submit(_call, *call).result()


def compare(report, name, ours, bare, options):
    sides = {"ours": ours} | {count: lambda count=count: bare(count) for count in THREAD_COUNTS}
    in_turns(sides, 2)  # This fills the pools, whose slots are then recycled, and opens the connections.
    samples = in_turns(sides, options.repeats)
    best = min(THREAD_COUNTS, key=lambda count: np.median(samples[count]))
    ours_rate, bare_rate = (options.blocks * BLOCK_BYTES / np.median(samples[side]) / 1e9 for side in ("ours", best))
    detail = f"{ours_rate:.2f} against {bare_rate:.2f} GB/s on {best} thread(s)"
    report.add(f"{name} / bare client", ratios(samples[best], samples["ours"]), TARGET, detail=detail)


def measure(report, name, options, url, bare, near, far, *, listen=None, before_read=None):
    """Writes come from the far side too, so that they cross the network."""
    sizes = {"block_bytes": BLOCK_BYTES, "capacity": options.blocks * BLOCK_BYTES * 3 // 2}
    rounds, stored = itertools.count(), []
    with contextlib.ExitStack() as hosts:
        with (near if listen else far)():
            writer = Host(**({"listen": listen} if listen else {"tiers": [url]}), **sizes)
            hosts.callback(writer.close)
        with far():
            reader = hosts.enter_context(contextlib.closing(Host(url, **sizes)))
        reader.wait_for_tiers()

        def write():
            stored[:] = chain(next(rounds), options.blocks)
            writer.put(stored)
            total = writer.count("written_blocks") + options.blocks

            def offer():
                writer.mover.offer(NAMESPACE, stored)
                wait_until(lambda: writer.count("written_blocks") == total)

            return None if listen else seconds(offer)

        def read():
            while reader.store.present([NAMESPACE], hash_keys(stored)).any():
                reader.put(chain(f"filler {next(rounds)}", options.blocks))
            if before_read:
                before_read()
            elapsed = seconds(lambda: reader.wait(reader.start_fetch(stored)))
            assert len(reader.held(stored)) == options.blocks
            return elapsed

        if listen or before_read:
            write()
            if not listen:
                bare("time_write", 1)
        else:
            compare(report, f"{name}: write", write, lambda count: bare("time_write", count), options)
        compare(report, f"{name}: read", read, lambda count: bare("time_read", count), options)


def run(kind, report, options, cleanup):
    here = contextlib.nullcontext
    if kind == "file":
        for name, client in (("folder", BareFolder), ("folder, cold page cache", BareColdFolder)):
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                bare = start_bare(cleanup, here, client, folder, options.blocks)
                prepare = (lambda folder=folder: forget_cached_pages(folder)) if client is BareColdFolder else None
                url = f"file://{folder}?capacity=100GiB&timeout=60"
                measure(report, name, options, url, bare, here, here, before_read=prepare)
        return
    server_kind = {"s3": SeaweedFs, "mooncake": MooncakeStore}.get(kind)
    if reason := why_no_network() or (server_kind and server_kind.why_missing()):
        report.skip(kind, reason)
        return
    network = cleanup.enter_context(contextlib.closing(Network()))
    near, far = network.near.entered, network.far.entered
    if kind == "peer":
        import zmq

        place, listen = (f"tcp://{network.near.address}:7601", zmq.curve_keypair()), f"{network.near.address}:7600"
        start_bare(cleanup, near, BarePeer, place, options.blocks)("serve")
        bare = start_bare(cleanup, far, BarePeer, place, options.blocks)
        measure(report, kind, options, f"peer://{listen}?timeout=60", bare, near, far, listen=listen)
        return
    if kind == "s3":
        server = cleanup.enter_context(contextlib.closing(SeaweedFs(network))).start()
        bare = start_bare(cleanup, far, BareS3, server.endpoint, options.blocks)
    else:
        memory = f"{(options.repeats + 3) * 4 * options.blocks * BLOCK_BYTES >> 20}MB"
        server = cleanup.enter_context(contextlib.closing(MooncakeStore(network, memory))).start()
        bare = start_bare(cleanup, far, BareMooncake, (network.far.address, server.address), options.blocks)
    measure(report, kind, options, server.url(timeout=60), bare, near, far)


def main(arguments=()):
    kinds = ("file", "s3", "mooncake", "peer")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(kinds))
    parser.add_argument("--blocks", type=int, default=64, help="of 2 MiB, in each transfer")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", help="on the disk to measure")
    options = parser.parse_args(arguments)
    if set(options.kinds) - set(kinds):
        parser.error(f"choose from {', '.join(kinds)}")
    os.environ.update(VARIABLES)
    report = Report("tiers")
    for kind in options.kinds or kinds:
        with contextlib.ExitStack() as cleanup:
            run(kind, report, options, cleanup)


if __name__ == "__main__":
    main(sys.argv[1:])
