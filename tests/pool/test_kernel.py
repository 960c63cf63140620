"""The native kernel against the xxhash package and numpy, with each instruction set that this processor has.

test_builds.py runs this file again under AddressSanitizer.
"""

import contextlib
import fcntl
import itertools
import math
import os
import struct
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mooncake_conn import Pool
from mooncake_conn.errors import MissReason
from mooncake_conn.pool import transfer
from mooncake_conn.pool.eviction.policy import Priorities
from mooncake_conn.pool.index.table import Rows, table_bytes
from mooncake_conn.pool.segments import kernel, mapping
from mooncake_conn.pool.segments.buffers import ArrayRows
from mooncake_conn.pool.slots.lease import BlockBatch, Outcome
from mooncake_conn.pool.slots.room import Room

from . import support
from .support import FACTS, Child, chain, get, put, room_for

pytestmark = pytest.mark.parametrize("either_kernel", ["native"], indirect=True)
examples = settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)

INSTRUCTION_SETS = kernel.native.instruction_sets() if kernel.native else ["portable"]
UNTOUCHED = 0xA5
# Near a stripe, the longest short input, a round of the hash, and what one call moves through a descriptor.
EDGES = (0, 64, 128, 240, 1024, 2048, 65536, 2 * 65536 - 128)
lengths = st.integers(0, 3000) | st.builds(
    lambda edge, by: max(edge + by, 0), st.sampled_from(EDGES), st.integers(-17, 17)
)
offsets = st.integers(0, 63)


@contextlib.contextmanager
def using(instruction_set=INSTRUCTION_SETS[0], num_threads=3):
    """A fixed number of threads, since a loaded machine has no free core."""
    kernel.native.use(instruction_set, num_threads)
    try:
        yield
    finally:
        kernel.native.use(INSTRUCTION_SETS[0], 0)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    with using(request.param):
        yield


def noise(length, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(length + 1), np.uint8)[:length]


def placed(length, offset):
    """An array that ends where its allocation does, so that the sanitizer sees a step past it."""
    return np.full(offset + length, UNTOUCHED, np.uint8)[offset:]


@st.composite
def cuts(draw, length):
    """The lengths of some pieces that add up, each with its offset from an allocation's start."""
    ends = [0, *sorted(draw(st.lists(st.integers(0, length), max_size=6))), length]
    return [(stop - start, draw(offsets)) for start, stop in itertools.pairwise(ends)]


@contextlib.contextmanager
def new_pool(folder, max_mappings):
    with (
        tempfile.TemporaryDirectory(dir=folder) as own,
        Pool("p", "8MiB", directory=own) as pool,
        mock.patch.object(mapping, "MAX_KEPT_MAPPINGS", max_mappings),
    ):
        yield pool


def assert_stored(pool, block_hash, payload, facts=FACTS):
    stored = support.path_of(pool, block_hash, facts).read_bytes()
    assert stored[128 : 128 + len(payload)] == payload
    checksum = xxhash.xxh3_64_intdigest(payload, xxhash.xxh3_64_intdigest(stored[:64]))
    assert stored[128 + len(payload) :][:16] == struct.pack("<Q", checksum) + stored[72:80]


def test_every_length_up_to_two_rounds_has_the_packages_checksum(instruction_set):
    for length in range(2200):
        data = noise(length, length).copy()
        for seed in (0, 2**64 - 1, length * 0x9E3779B97F4A7C15 % 2**64):
            assert kernel.xxh3(data.data, seed) == xxhash.xxh3_64_intdigest(data, seed), length


@examples
@given(length=lengths, offset=offsets, seed=st.integers(0, 2**64 - 1))
def test_any_input_has_the_packages_checksum(instruction_set, length, offset, seed):
    data = placed(length, offset)
    data[:] = noise(length, seed)
    assert kernel.xxh3(data.data, seed) == xxhash.xxh3_64_intdigest(data, seed)


@examples
@given(data=st.data(), length=lengths, max_mappings=st.sampled_from([0, 100]), hash_bytes=st.integers(16, 32))
def test_pieces_of_any_length_and_alignment(instruction_set, pool_dir, data, length, max_mappings, hash_bytes):
    sources = [placed(*cut) for cut in data.draw(cuts(length))]
    targets = [placed(*cut) for cut in data.draw(cuts(length))]
    for number, source in enumerate(sources):
        source[:] = noise(len(source), number)
    payload = b"".join(sources)
    with new_pool(pool_dir, max_mappings) as pool:
        blocks = pool.namespace(FACTS)
        # The first block gets a new slot, and the second recycles it.
        for block_hash in (each[:hash_bytes] for each in chain("a", 2)):
            assert blocks.put([block_hash], [sources]) == 1
            assert_stored(pool, block_hash, payload)
            # Python would make up for a block that the kernel wrongly refuses.
            with mock.patch.object(transfer, "reading", side_effect=AssertionError):
                assert blocks.get([block_hash], [targets]) == 1
            assert b"".join(targets) == payload
            assert all((target.base[: len(target.base) - len(target)] == UNTOUCHED).all() for target in targets)
            with mock.patch.object(Room, "grow", return_value=[]):
                assert blocks.put([bytes(32)], [sources]) == 1
            assert_stored(pool, bytes(32), payload)


@st.composite
def strided(draw):
    """A function that makes five rows of some shape out of a new allocation, and returns both."""
    shape = [*draw(st.lists(st.integers(1, 3), max_size=2)), draw(st.sampled_from([1, 7, 64, 200]))]
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in range(len(shape) + 1)]
    order = draw(st.permutations(range(len(steps))))
    offset = draw(offsets)

    def make():
        spans = [extent * abs(step) for extent, step in zip([5, *shape], steps, strict=True)]
        whole = placed(math.prod(spans), offset)
        array = whole.reshape([spans[axis] for axis in order]).transpose(np.argsort(order))
        return whole, array[tuple(slice(None, None, step) for step in steps)]

    return make


@examples
@given(makers=st.lists(strided(), min_size=1, max_size=4), order=st.permutations(range(5)))
def test_rows_of_any_strides(instruction_set, pool_dir, makers, order):
    sources = [make()[1] for make in makers]
    for number, source in enumerate(sources):
        source[...] = noise(source.size, number).reshape(source.shape)
    wholes, targets = zip(*(make() for make in makers), strict=True)
    hashes = chain("a", 3)
    with new_pool(pool_dir, 100) as pool:
        namespace = bytes.fromhex(pool.namespace(FACTS).digest)
        batch = BlockBatch(namespace, hashes, [sum(source[0].size for source in sources)] * 3)
        store = support.store_of(pool)
        assert transfer.write(store, batch, ArrayRows(sources, order[:3]), Priorities(1, [1] * 3)).num_blocks == 3
        for block_hash, row in zip(hashes, order, strict=False):
            assert_stored(pool, block_hash, b"".join(source[row].tobytes() for source in sources))
        assert transfer.read(store, batch, ArrayRows(targets, order[2:])).num_blocks == 3
    for make, source, whole in zip(makers, sources, wholes, strict=True):
        expected_whole, expected = make()
        expected[order[2:]] = source[order[:3]]
        assert np.array_equal(whole, expected_whole)


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize(("row", "size", "words"), [(5, 8, "outside"), (-1, 8, "outside"), (0, 9, "add up")])
def test_a_row_or_size_that_does_not_fit_its_arrays_is_refused(pool, monkeypatch, is_native, row, size, words):
    monkeypatch.setattr(kernel, "is_native", is_native)
    batch = BlockBatch(bytes(16), chain("a", 1), [size])
    rows = ArrayRows([np.zeros((5, 8), np.uint8)], [row])
    with pytest.raises((IndexError, ValueError), match=words):
        transfer.write(support.store_of(pool), batch, rows, Priorities(1, [1]))
    with pytest.raises((IndexError, ValueError), match=words):
        transfer.read(support.store_of(pool), batch, rows)
    support.assert_no_capacity_is_lost(pool)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_slot_that_is_truncated_under_its_writer_is_a_miss(open_pool, pool_dir, monkeypatch, is_native):
    monkeypatch.setattr(kernel, "is_native", is_native)
    size = 50_000
    pool = open_pool(room_for(1, size))
    assert put(pool, chain("old", 1), size) == get(pool, chain("old", 1), size) == 1

    def write():
        batch = BlockBatch(bytes(16), chain("a", 1), [size])
        outcome = Outcome()
        with transfer.writing(support.store_of(pool), batch, Priorities(1 << 20, [1]), outcome) as leases:
            for _, lease in leases:
                for path in Path(pool_dir).glob("*.slot.*"):
                    os.truncate(path, 0)
                lease.copy_from([bytes(size)])
                lease.commit()
        return outcome.num_blocks, outcome.reason

    with Child(write) as child:  # The fault would be SIGBUS.
        assert child.result() == (0, MissReason.ERROR)


def test_other_threads_run_while_many_mappings_are_dropped(open_pool, pool_dir):
    def num_mapped():
        return Path("/proc/self/maps").read_text().count(str(pool_dir))

    pool = open_pool("16MiB")
    hashes = chain("a", 64)
    put(pool, hashes, 100_000)
    may_run = threading.Event()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a call that gives the GIL up lets the other thread run.
    try:
        with ThreadPoolExecutor(1) as threads:
            for _ in range(2000):
                assert get(pool, hashes, 100_000) == 64
                num_before = num_mapped()
                may_run.clear()
                other = threads.submit(may_run.wait)
                may_run.set()
                was_done = other.done()
                mapping.drop_kept_mappings()
                has_run = other.done() and not was_done
                assert num_mapped() <= num_before - 64
                other.result()
                if has_run:
                    break
    finally:
        sys.setswitchinterval(interval)
    assert has_run


@pytest.mark.parametrize("max_mappings", [0, 100])
def test_a_changed_byte_anywhere_in_a_block_ends_the_hit_there(instruction_set, pool_dir, max_mappings):
    hashes = chain("a", 12)
    size = 3000
    with new_pool(pool_dir, max_mappings) as pool:
        for number, offset in enumerate([0, 8, 12, 16, 63, 64, 72, 128, 1500, 127 + size, 128 + size, 143 + size]):
            assert put(pool, hashes, size) == 12
            path = support.path_of(pool, hashes[number])
            support.overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 2]))
            assert get(pool, hashes, size) == number


def test_a_block_that_a_writer_has_locked_is_not_read(pool):
    hashes = chain("a", 4)
    put(pool, hashes)
    with open(support.path_of(pool, hashes[2])) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert get(pool, hashes) == 2
    assert get(pool, hashes) == 4


def test_readers_without_checksums_get_no_torn_block_from_racing_writers(open_pool):
    size = 300_000
    pool = open_pool(room_for(5, size), verify=False)

    def churn(seed):
        num_hits = 0
        for number in range(seed, seed + 40):
            put(pool, chain(number % 4, 3), size)
            num_hits += sum(get(pool, chain(name, 3), size) for name in range(4))
        return num_hits

    with using(), ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(churn, range(3))) > 0
    support.assert_no_capacity_is_lost(pool, size)


def test_a_child_forked_during_reads_inherits_no_descriptor_and_can_copy(open_pool, pool_dir):
    size = 1 << 20
    pool = open_pool("16MiB")
    hashes = chain("a", 8)
    put(pool, hashes, size)
    must_end = threading.Event()

    def read():
        batch = BlockBatch(bytes.fromhex(pool.namespace(FACTS).digest), hashes * 8, [size] * 64)
        rows = ArrayRows([np.zeros((8, size), np.uint8)], list(range(8)) * 8)
        while not must_end.is_set():
            assert transfer.read(support.store_of(pool), batch, rows).num_blocks == 64

    def inspect():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return [link for link in links if str(pool_dir) in link], get(pool, hashes, size)

    with using(), ThreadPoolExecutor(1) as threads:
        reader = threads.submit(read)
        try:
            for _ in range(10):
                with Child(inspect) as child:
                    assert child.result() == ([], 8)
        finally:
            must_end.set()
        reader.result()


def test_the_kernel_and_its_twin_read_and_write_a_crowded_index_alike(monkeypatch):
    generator = np.random.default_rng(0)
    # The keys fall into four buckets, which overflow. One entry is damaged.
    keys = generator.integers(1, 1 << 57, 64).astype(np.uint64) << np.uint64(6) | np.arange(64, dtype=np.uint64) % 4
    results = []
    for is_native in (True, False):
        monkeypatch.setattr(kernel, "is_native", is_native)
        rows = Rows(np.zeros(table_bytes(64), np.uint8))
        rows.index[1, 2] = 1 << 31
        found = []
        for start in range(0, 64, 8):
            rows.publish_all(list(range(start, start + 8)), keys[start : start + 8])
            rows.unindex(start // 2)
            found.append(rows.find(keys).tolist())
        results.append((found, rows.all.tobytes()))
    assert results[0] == results[1]
    assert found[0][:8] == [-1, *range(1, 8)]


def test_copies_leave_the_switch_interval_alone(pool):
    with mock.patch.object(sys, "setswitchinterval", side_effect=AssertionError):
        assert put(pool, chain("a", 4)) == get(pool, chain("a", 4)) == 4
