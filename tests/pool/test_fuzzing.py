"""Garbage in a segment, the table or a record is a miss or a clear error: no crash, and no huge allocation."""

import contextlib
import struct
import tempfile
import tracemalloc

import cbor2
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mooncake_conn import Pool, PoolError
from mooncake_conn.pool.admin.records import Record, read_records
from mooncake_conn.pool.index.table import HEADER_BYTES, MAGIC, ROW, VERSION, Field
from mooncake_conn.pool.segments import segment

from . import support
from .support import FACTS, chain, get, put

HASHES, KEY = chain("a", 3), segment.key_of(bytes(16), bytes(32))
EDGES = [0, 1, 2, 63, 128, 4096, 1 << 22, 1 << 32, (1 << 41) - 1, (1 << 62) - 1, (1 << 63) - 1, -1, -(1 << 63)]

garbage = st.sampled_from(EDGES).map(lambda number: struct.pack("<q", number)) | st.binary(min_size=1, max_size=24)
table_offsets = st.integers(0, max(Field)).map(lambda field: 8 * field) | st.integers(0, 5 * ROW.itemsize // 8).map(
    lambda word: HEADER_BYTES + 8 * word
)


def seeded(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


@contextlib.contextmanager
def small_pool():
    with (
        tempfile.TemporaryDirectory(prefix="mooncake-conn-test-", dir="/dev/shm") as folder,
        Pool("p", support.room_for(4), directory=folder) as pool,
    ):
        put(pool, HASHES)
        yield pool


@contextlib.contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@seeded(300)
@given(st.lists(st.tuples(st.integers(0, 160), garbage), max_size=3), st.sampled_from([0, 100, 150, 4096, 4096, 8192]))
def test_a_garbled_segment_gives_its_own_payload_or_none(changes, length):
    memory = np.zeros(8192, np.uint8)
    segment.begin(memory, KEY, 8).data[:] = b"contents"
    segment.seal(memory, KEY)
    for offset, data in changes:
        memory.data[offset : offset + len(data)] = data
    payload = segment.payload_of(memory[:length], KEY, verify=True)
    assert payload is None or bytes(payload) == b"contents"
    assert payload is not None or changes or length != segment.slot_bytes(8)


@seeded(80)
@given(st.lists(st.tuples(table_offsets, garbage), min_size=1, max_size=4))
def test_a_garbled_table_gives_no_wrong_block_and_can_be_repaired(changes):
    with small_pool() as pool:
        for offset, data in changes:
            support.overwrite(support.table_of(pool), offset, data)
        with allocating_little():
            get(pool, HASHES)
            put(pool, chain("b", 2), 2 * support.SIZE)
            get(pool, chain("b", 2), 2 * support.SIZE)
            with contextlib.suppress(PoolError):
                read_records(support.slots_of(pool))
        magic, version = struct.unpack_from("<8sI", support.table_of(pool).read_bytes())
        if magic == MAGIC and version > VERSION:
            return  # It passes for a later release's pool.
        with Pool("p", directory=support.table_of(pool).parent) as fresh:
            support.problems_of(fresh, fix=True)
            fresh.resize(support.room_for(4))
            fresh.clear()
            assert put(fresh, HASHES) == get(fresh, HASHES) == 3
            support.assert_sound(fresh)


values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.builds(cbor2.CBORTag, st.integers(0, 40), inner),
    max_leaves=4,
)


@seeded(50)
@given(
    st.binary(max_size=40) | st.fixed_dictionaries({"facts": values, "engine": values | st.just({})}).map(cbor2.dumps)
)
@example(b"\x5b" + (1 << 40).to_bytes(8))  # A terabyte of bytes,
@example(b"\x7b" + (1 << 31).to_bytes(8))  # gigabytes of text,
@example(b"\x9b" + (1 << 30).to_bytes(8))  # a billion items,
@example(b"\xbb" + (1 << 30).to_bytes(8))  # a billion pairs,
@example(b"\x81" * 3900)  # and deep nesting.
def test_a_garbled_record_with_a_right_checksum_is_skipped_or_well_formed(content):
    with small_pool() as pool:
        slots = support.slots_of(pool)
        memory, key = np.zeros(segment.slot_bytes(0), np.uint8), segment.key_of(slots.table.rows.label_of(0)[0], b"")
        segment.begin(memory, key, len(content)).data[:] = content
        segment.seal(memory, key)
        support.overwrite(slots.directory.path_of(slots.name_of(0)), 0, memory)
        support.store_of(pool).join(Record(bytes(16), FACTS, {"name": "intact"}))
        with allocating_little():
            records = read_records(slots)
        assert all(isinstance(record.engine, dict) for record in records)
        assert [record.engine for record in records if record.is_live] == [{"name": "intact"}]
