"""What must not grow with the pool: attaching, the table's lock, lookups, adapters, KV events and `status`."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mooncake_conn import Pool
from mooncake_conn.client import BlockBatch, CacheClient, EngineInfo, Group, GroupLayout
from mooncake_conn.pool.index import doubling
from mooncake_conn.pool.index.table import Field, Table, namespace_key
from mooncake_conn.pool.segments.buffers import Pieces
from mooncake_conn.pool.segments.directory import Directory
from mooncake_conn.settings import Settings
from mooncake_conn.weights import digest_files
from mooncake_conn_plugins.common.files import AdapterDigests
from tests.benchmarks.figures import Report, in_turns, ratios, seconds
from tests.pool.support import FACTS, Child, chain, in_child, put

NUM_BLOCKS = 200_000
NUM_ROWS = 1 << 20
NUM_ADAPTERS = 1024
TP = 8
REPEATS = 5


def new_folder():
    return tempfile.TemporaryDirectory(prefix="mooncake-conn-bench-", dir="/dev/shm")


def settings_for(folder):
    return Settings.parse({"directory": folder, "capacity": "4GiB"})


def grow_to(table, num_rows):
    while table.rows.count < num_rows:
        with table.locked() as file:
            table.double(file)
    return table


def large_pool(report):
    def first_read(folder):
        pieces = [Pieces(bytearray(1), writable=True) for _ in batch.hashes]
        worker = CacheClient(settings_for(folder), is_leader=False)
        start = time.perf_counter()
        assert worker.read(batch, pieces).num_blocks == len(pieces)
        return time.perf_counter() - start

    def status(folder, *options):
        command = [sys.executable, "-m", "mooncake_conn", "status", "--directory", folder, *options]
        return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    def compare(name, measure, target):
        times = in_turns({"large": lambda: measure(large), "small": lambda: measure(small)}, REPEATS)
        report.add(name, ratios(times["large"], times["small"]), target, detail=f"{np.median(times['large']):.3g} s")

    with new_folder() as small, new_folder() as large:
        for folder, num_chains in ((small, 1), (large, NUM_BLOCKS // 100)):
            with Pool(capacity="4GiB", directory=folder) as pool:
                assert all(put(pool, chain(name, 100), 1) == 100 for name in range(num_chains))
                batch = BlockBatch(bytes.fromhex(pool.namespace(FACTS).digest), chain(0, 100), [1] * 100)
        compare("A worker's first read, 200,000 blocks / 100", lambda folder: in_child(first_read, folder), "<= 1.5")
        compare("status --pool, 200,000 blocks / 100", lambda folder: status(folder, "--pool", pool.name), "<= 1.5")
        compare("status, which lists the folder, likewise", status, "<= 2.5")


def longest_wait(double):
    """The longest that another process waits for the lock while a table of a million rows doubles."""

    def wait_again_and_again():
        longest = 0
        while table.header[Field.NUM_ROWS] == NUM_ROWS:
            start = time.perf_counter()
            with table.locked(timeout=10):
                longest = max(longest, time.perf_counter() - start)
            time.sleep(0.001)
        return longest

    with new_folder() as folder:
        table = grow_to(Table.open(Directory(settings_for(folder)), 4 << 30), NUM_ROWS)
        with Child(wait_again_and_again) as neighbour:
            time.sleep(0.05)
            double(table)
            return neighbour.result()


def table_lock(report):
    def in_slices(table):
        assert doubling.double_in_slices(table, timeout=10)

    def at_once(table):
        with table.locked(timeout=10) as file:
            table.double(file)

    waits = in_turns({"sliced": lambda: longest_wait(in_slices), "whole": lambda: longest_wait(at_once)}, 3)
    detail = f"{np.median(waits['sliced']) * 1000:.1f} ms"
    name = "A neighbour's wait as 1M rows double, in slices / at once"
    report.add(name, ratios(waits["sliced"], waits["whole"]), "<= 0.2", detail=detail)


def full_table(report):
    """Fills a table with parts that have no files, and follows them as an engine with KV events does."""
    with new_folder() as folder, contextlib.closing(CacheClient(settings_for(folder))) as client:
        groups = [GroupLayout(0, Group(), {0: 1}, num_shards=TP, num_heads=TP)]
        cache = client.register({"weights": "w"}, groups, EngineInfo("m", "kv_both", TP, "sha256", 16))
        table = grow_to(Table.open(Directory(client.settings), None), NUM_ROWS)
        rows = table.rows
        free_slots = iter(np.flatnonzero(rows.size == 0).tolist())
        watcher = cache.new_watcher()
        all_keys = []
        for adapter in range(NUM_ADAPTERS):
            prefix = cache.new_prefix(adapter)
            prefix.extend(chain(adapter, NUM_ROWS // NUM_ADAPTERS // TP - (adapter == 0)))
            for namespace in groups[0].namespaces(prefix.namespace, TP):
                all_keys.append(prefix.keys ^ namespace_key(namespace))
                for key in all_keys[-1].tolist():
                    rows.publish(next(free_slots), key)
            watcher.watch(prefix, 0, dict(enumerate(prefix.hashes)))
        keys = np.concatenate(all_keys)
        report.add("Parts that a full table of 1M rows cannot find", [int((rows.find(keys) < 0).sum())], "<= 0", "")

        victims = iter(rows.find(keys[: len(all_keys[0])]).tolist())

        def poll(num_evicted):
            for _ in range(num_evicted):
                rows.unindex(next(victims))
                table.header[Field.EVICTIONS] += 1
            start = time.perf_counter()
            assert len(watcher.take(watcher.find_removed())[0]) == num_evicted
            return time.perf_counter() - start

        samples = [(poll(20), poll(0), seconds(lambda: rows.find(keys))) for _ in range(REPEATS)]
        busy, idle, lookups = zip(*samples, strict=True)
        for name, times in (("after 20 evictions", busy), ("after none", idle)):
            detail = f"{np.median(times) * 1000:.2g} ms"
            report.add(
                f"Events' poll of 1M parts {name} / their lookup", ratios(times, lookups), "<= 0.2", detail=detail
            )


def fresh_adapter(report):
    def one_run():
        file.write_bytes(content)
        digests = AdapterDigests()
        start = time.perf_counter()
        pending = {digests.digest(folder) for _ in range(12)}
        blocked = time.perf_counter() - start
        (digest,) = pending
        digest.result()
        return blocked / seconds(lambda: digest_files([file]))

    content = os.urandom(1 << 20) * 160
    with new_folder() as folder:
        file = Path(folder, "adapter_model.safetensors")
        name = "12 lookups with a fresh adapter of 160 MiB / one digest"
        report.add(name, [one_run() for _ in range(REPEATS)], "<= 0.2")


def main():
    logging.disable(logging.INFO)
    report = Report("scale")
    parts = {each.__name__: each for each in (large_pool, table_lock, full_table, fresh_adapter)}
    for name in sys.argv[1:] or parts:
        parts[name](report)


if __name__ == "__main__":
    main()
