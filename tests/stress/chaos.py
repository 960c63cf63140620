"""Workers fight over a small pool, and are killed and stopped at any instruction."""

import contextlib
import logging
import mmap
import os
import random
import signal
import time
from collections import Counter

import numpy as np

from mooncake_conn import Pool, PoolError
from mooncake_conn.pool.admin.records import Record, read_records
from mooncake_conn.pool.segments import kernel, mapping
from mooncake_conn.pool.segments.file import File
from tests.pool import support
from tests.pool.support import FACTS, Child, chain, get, put

NUM_WORKERS = 4
CAPACITIES = (3 << 20, 4 << 20)
# More than fits, so that slots are recycled under readers. The largest blocks are copied on several threads.
CHAINS = [(chain(name, 16), (1000, 9000, 9000, 30_000)[name % 4]) for name in range(24)]
LARGE = (chain("large", 4), 600_000)
READS, WRITES, DAMAGE_WARNINGS = range(3)


def work(folder, seed, counts):
    generator = random.Random(seed)

    def count_damage(entry):
        counts[DAMAGE_WARNINGS] += "was damaged" in entry.getMessage()
        return False

    def lock_late_at_times(file, try_lock=File.try_lock, **options):
        # A stop seldom falls between opening a block and locking it, where only the key check protects a reader.
        if not options["exclusive"] and generator.random() < 0.002:
            time.sleep(0.05)
        return try_lock(file, **options)

    File.try_lock = lock_late_at_times
    mapping.MAX_KEPT_MAPPINGS = generator.choice([20, mapping.MAX_KEPT_MAPPINGS])
    if kernel.is_native:
        # The host has no free core, so only a fixed number gets the kernel's threads killed too.
        kernel.native.use(generator.choice(kernel.native.instruction_sets()), generator.choice([0, 2]))
        kernel.is_native = generator.random() < 0.8  # The others run the twin, as an install without a compiler does.
    logging.getLogger("mooncake_conn").addFilter(count_damage)
    # Half of the workers have no checksums to hide a torn block behind.
    pool = Pool("chaos", directory=folder, verify=generator.random() < 0.5)
    blocks = pool.namespace(FACTS)
    pool._store.join(Record(bytes.fromhex(blocks.digest), FACTS, {"seed": seed}))
    descriptors = support.num_descriptors()
    while True:
        hashes, size = LARGE if generator.random() < 0.01 else generator.choice(CHAINS)
        count = get(pool, hashes, size)
        counts[READS] += count
        if count < len(hashes) and generator.random() < 0.5:
            counts[WRITES] += max(0, put(pool, hashes, size) - count)
        chance = generator.random()
        if chance < 0.1:
            with contextlib.suppress(KeyError), blocks.view(hashes[0]) as data:
                os.sched_yield()
                assert bytes(data) == support.content(hashes[0], size), "a view showed a wrong block"
                counts[READS] += 1
            assert support.num_descriptors() <= descriptors + 1, "descriptors leak"  # One is a record that came late.
        elif chance < 0.103:
            with contextlib.suppress(PoolError):  # A stopped worker may hold the lock.
                pool.resize(generator.choice(CAPACITIES)) if chance < 0.1025 else pool.clear()


class Workers(contextlib.ExitStack):
    def __init__(self, folder, generator):
        super().__init__()
        self._folder, self._generator = folder, generator
        self._counts = np.frombuffer(mmap.mmap(-1, NUM_WORKERS * 3 * 8), np.int64).reshape(NUM_WORKERS, 3)
        self._children, self._stopped, self.signals = {}, set(), Counter()
        self.callback(lambda: [child.__exit__() for child in self._children.values()])
        for index in range(NUM_WORKERS):
            self._start(index)

    def total(self, counter):
        return int(self._counts[:, counter].sum())

    def disturb(self):
        index = self._generator.randrange(NUM_WORKERS)
        if index in self._stopped and self._generator.random() < 0.8:
            self._stopped.remove(index)
            self._children[index].resume()
            return
        if index in self._stopped or len(self._stopped) == 2 or self._generator.random() < 0.4:
            with self._children.pop(index) as child:
                child.kill()
                if child.wait() != -signal.SIGKILL:
                    child.result()  # Raises the worker's own error.
            self._stopped.discard(index)
            self._start(index)
            self.signals["kills"] += 1
        else:
            self._stop(index)
            self._stopped.add(index)
            self.signals["stops"] += 1

    @contextlib.contextmanager
    def paused(self):
        for index in self._children:
            self._stop(index)
        yield
        for index in set(self._children) - self._stopped:
            self._children[index].resume()

    def _stop(self, index):
        os.kill(self._children[index].pid, signal.SIGSTOP)
        self._children[index].wait_until_stopped()

    def _start(self, index):
        self._children[index] = Child(work, self._folder, self._generator.getrandbits(32), self._counts[index])


def run(folder, num_signals, num_reads, seed):
    generator, peak_bytes, reported_at = random.Random(seed), 0, time.monotonic()
    print(kernel.describe())
    print(f"chaos: {NUM_WORKERS} workers, until {num_signals:,} kills and stops and {num_reads:,} verified reads")
    with Pool("chaos", max(CAPACITIES), directory=folder) as pool:
        with Workers(folder, generator) as workers:
            while workers.signals.total() < num_signals or workers.total(READS) < num_reads:
                # A worker that is killed often spends its life on starting, so ease off once only reads are lacking.
                longest_calm = 0.02 if workers.signals.total() < num_signals else 0.2
                for _ in range(10):
                    time.sleep(generator.uniform(0, longest_calm))
                    workers.disturb()
                with workers.paused():
                    peak_bytes = max(peak_bytes, support.real_bytes(pool))
                assert peak_bytes <= max(CAPACITIES), f"the pool's files took {peak_bytes} bytes"
                if time.monotonic() - reported_at > 15:
                    reported_at = time.monotonic()
                    print(f"  {workers.signals.total():,} kills and stops, {workers.total(READS):,} reads")
            with workers.paused():
                pass  # None has failed since it was last looked at.
        print(
            f"  {workers.signals['kills']:,} kills, {workers.signals['stops']:,} stops, {workers.total(READS):,} "
            f"verified reads, {workers.total(WRITES):,} writes: no wrong block"
        )
        print(f"  blocks reported as damaged: {workers.total(DAMAGE_WARNINGS)}")
        assert not workers.total(DAMAGE_WARNINGS), "a race or a kill was taken for damage"
        assert not any(record.is_live for record in read_records(support.slots_of(pool))), "a dead worker seems alive"
        pool.resize(max(CAPACITIES))
        assert not (problems := support.problems_of(pool)), f"the audit found {problems}"
        support.assert_no_capacity_is_lost(pool)
        pool.destroy()
    assert not os.listdir(folder) and not support.mapped_files(folder), "files outlive the pool"
    print(f"  at most {peak_bytes:,} of {max(CAPACITIES):,} bytes in use, audit clean, all capacity usable: no leak")
