import array
import functools
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mooncake_conn
from mooncake_conn import Pool, PoolError, SettingError
from mooncake_conn.pool.eviction.policy import MAX_CHAIN_BLOCKS
from mooncake_conn.pool.segments.segment import MAX_BLOCK_BYTES

from . import support
from .support import FACTS, SIZE, chain, content, get, put

HASHES = chain("a", 4)
ROOT = Path(__file__).parents[2]


@pytest.fixture
def blocks(pool):
    return pool.namespace(FACTS)


def test_blocks_outlive_their_writer_and_their_readers(pool_name):
    def use(action):
        with Pool(pool_name, "1MiB") as pool:
            return action(pool, HASHES)

    assert [support.in_child(use, action) for action in (get, put, get, get)] == [0, 4, 4, 4]


def test_only_the_leading_run_hits(pool, blocks):
    put(pool, HASHES[:2])
    put(pool, HASHES[3:])
    assert blocks.match(HASHES) == get(pool, HASHES) == 2
    assert blocks.match([]) == get(pool, []) == put(pool, []) == 0


def test_a_present_block_is_not_written_again(pool, blocks):
    put(pool, HASHES[:2])
    assert blocks.put(HASHES[:2], [bytes(SIZE)] * 2) == get(pool, HASHES) == 2


def test_namespaces_pools_and_hashes_of_other_lengths_never_cross(pool, pool_dir):
    put(pool, [bytes(16)])
    assert get(pool, [bytes(16)]) == 1
    assert get(pool, [bytes(17)]) == get(pool, [bytes(32)]) == get(pool, [bytes(16)], facts={"model": "other"}) == 0
    with Pool("p-2", directory=pool_dir) as other:
        assert get(other, [bytes(16)]) == 0
        other.destroy()
    assert get(pool, [bytes(16)]) == 1


def test_a_hash_may_repeat_in_a_chain(pool):
    assert put(pool, HASHES[:1] * 3) == get(pool, HASHES[:1] * 3) == 3
    support.assert_no_capacity_is_lost(pool)


CACHE = np.arange(2 * 3 * 8, dtype=np.float16).reshape(2, 3, 8)
PADDED = np.zeros(2, np.dtype([("a", "u1"), ("b", "<u4")], align=True))


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (b"bytes", b"bytes"),
        (b"", b""),
        (memoryview(b"a-b-c")[::2], b"abc"),
        (array.array("H", [1, 2]), array.array("H", [1, 2]).tobytes()),
        (CACHE[:, 1], CACHE[:, 1].tobytes()),
        (CACHE.T[::-1], CACHE.T[::-1].tobytes()),
        ([b"odd", CACHE[0, 1], b"", CACHE[1, 1]], b"odd" + CACHE[:, 1].tobytes()),
        (PADDED, bytes(16)),
    ],
    ids=["bytes", "empty", "memoryview", "array", "strided", "reversed", "list", "padded"],
)
def test_a_block_of_any_form_is_stored_in_c_order(blocks, block, expected):
    out = bytearray(len(expected))
    assert blocks.put(HASHES[:1], [block]) == blocks.get(HASHES[:1], [out]) == 1
    assert out == expected


def test_a_strided_destination_gets_its_own_bytes_only(blocks):
    out = np.zeros_like(CACHE)
    blocks.put(iter(HASHES[:2]), (CACHE[:, index] for index in range(2)))
    assert blocks.get(map(bytearray, HASHES[:3]), [out[:, 2], list(out[:, 0]), out[:, 1]]) == 2
    assert np.array_equal(out[:, [2, 0]], CACHE[:, :2])
    assert not out[:, 1].any()


def test_long_chains_and_large_blocks_cross_batches_and_threads(open_pool):
    pool = open_pool("32MiB")
    for hashes, size in ((chain("long", 150), 100), (chain("large", 9), 1 << 20)):
        assert put(pool, hashes, size) == get(pool, hashes, size) == len(hashes)
    support.assert_sound(pool)


def test_a_view_is_the_segment_itself_and_read_only(pool, blocks):
    put(pool, HASHES)
    with blocks.view(HASHES[0]) as data:
        assert bytes(data) == content(HASHES[0])
        with pytest.raises(ValueError, match="read-only"):
            data[0] = 0
        support.overwrite(support.path_of(pool, HASHES[0]), 128, b"same page")
        assert bytes(data[:9]) == b"same page"
    with pytest.raises(KeyError, match="not in the pool"), blocks.view(bytes(32)):
        pass


def test_a_view_survives_eviction_and_clearing_and_never_shows_the_next_block(pool, blocks, open_pool):
    put(pool, HASHES)
    other = open_pool()
    with blocks.view(HASHES[0]) as data:
        put(other, chain("b", 100))
        other.clear()
        assert blocks.match(HASHES) == get(pool, HASHES) == 0
        assert bytes(data) == content(HASHES[0])
    support.assert_no_capacity_is_lost(other)
    assert not data.any()


def test_an_error_inside_a_view_is_the_callers(pool, blocks):
    put(pool, HASHES)
    with pytest.raises(OSError, match="mine"), blocks.view(HASHES[0]):
        raise OSError("mine")


def test_the_creator_sets_the_capacity_and_a_later_process_is_told_how_to_resize(pool, open_pool, caplog):
    assert open_pool(None).capacity == open_pool("1024 KiB").capacity == 1 << 20
    assert not caplog.messages
    assert open_pool("2MiB").capacity == 1 << 20
    (message,) = caplog.messages
    assert "1 MiB" in message and "mooncake-conn resize 2MiB --pool p --directory" in message


def test_resize_holds_for_everyone_and_keeps_the_head(pool, open_pool):
    hashes, other = chain("a", 20), open_pool()
    put(pool, hashes)
    other.resize(support.room_for(5))
    assert (pool.capacity, get(pool, hashes)) == (support.room_for(5), 5)
    support.assert_sound(pool)
    other.resize("1M")
    assert put(pool, hashes) == 20


def test_a_resize_below_the_table_is_refused_with_the_fix(open_pool):
    pool, hashes = open_pool("2MiB"), chain("a", 200)
    put(pool, hashes, 1)
    with pytest.raises(PoolError, match="clear --remove"):
        pool.resize("64KiB")
    assert get(pool, hashes, 1) == 200


def test_clear_returns_memory_that_another_attachment_has_mapped(pool, open_pool):
    empty = support.real_bytes(pool)
    put(pool, HASHES)
    assert open_pool().clear() == 4 * 16384
    assert (get(pool, HASHES), support.real_bytes(pool), pool.used_bytes) == (0, empty, empty)


def test_a_closed_pool_says_so_and_a_destroyed_one_leaves_nothing(pool, blocks, pool_dir):
    put(pool, HASHES)
    pool.close()
    with pytest.raises(ValueError, match="closed"):
        blocks.match(HASHES)
    pool.destroy()
    assert not os.listdir(pool_dir)
    assert not support.mapped_files(pool_dir)


@pytest.mark.parametrize(
    ("hashes", "given", "error", "words"),
    [
        (HASHES[0], [b"x"], TypeError, "list of block hashes"),
        ([HASHES[0].hex()], [b"x"], TypeError, "fromhex"),
        ([bytes(15)], [b"x"], ValueError, "16 to 32"),
        ([bytes(33)], [b"x"], ValueError, "16 to 32"),
        (HASHES, [b"x"], ValueError, "4 hashes and 1 blocks"),
        (HASHES[:2], [b"x", "text"], TypeError, "not str"),
        (HASHES[:1], [np.array([None])], TypeError, "Python objects"),
        (HASHES[:1], [np.broadcast_to(np.uint8(0), MAX_BLOCK_BYTES + 1)], ValueError, f"limit is {MAX_BLOCK_BYTES}"),
        (HASHES[:1] * (MAX_CHAIN_BLOCKS + 1), [], ValueError, f"limit is {MAX_CHAIN_BLOCKS}"),
    ],
    ids=["one hash", "hex", "short", "long", "count", "text", "objects", "largest block", "longest chain"],
)
def test_bad_input_is_named_and_stores_nothing(blocks, hashes, given, error, words):
    with pytest.raises(error, match=words):
        blocks.put(hashes, given)
    assert blocks.match(HASHES) == 0


@pytest.mark.parametrize(("out", "words"), [(bytes(SIZE), "read-only"), (bytearray(5), "destination has 5")])
def test_a_bad_destination_is_named_and_costs_no_block(pool, blocks, out, words):
    put(pool, HASHES)
    with pytest.raises(ValueError, match=words):
        blocks.get(HASHES[:1], [out])
    assert get(pool, HASHES) == 4


def test_a_wrong_setting_creates_nothing(open_pool, pool_dir):
    with pytest.raises(SettingError, match="8GiB"):
        open_pool(8)
    assert not os.listdir(pool_dir)


def test_the_manual_names_every_public_name():
    manual = set(re.findall(r"\w+", (ROOT / "docs/python-api.md").read_text()))
    members = [name for kind in (Pool, mooncake_conn.Namespace) for name in vars(kind) if not name.startswith("_")]
    assert {*mooncake_conn.__all__, *members} <= manual


def test_the_example_shares_blocks_between_two_processes_and_cleans_up():
    command = [sys.executable, ROOT / "examples/python_api.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
        lines = example.stdout.read().splitlines()
    assert example.returncode == 0
    assert lines == ["writer: stored 8 blocks", "reader: 6 of 8 blocks hit", "reader: equal bytes: True True"]
    assert not list(Path("/dev/shm").glob(f"mckv.example-{example.pid}.*"))


def test_hashes_in_a_numpy_array_are_refused_since_it_drops_their_last_zeros(pool):
    with pytest.raises(TypeError, match="list of bytes"):
        pool.namespace("facts").match(np.array([b"a" * 31 + b"\0"]))


def test_resizing_to_nothing_is_refused(pool):
    capacity = pool.capacity
    with pytest.raises(TypeError, match="new capacity"):
        pool.resize(None)
    assert pool.capacity == capacity


def test_dates_are_copied_like_any_numbers(pool):
    dates = np.arange(4).astype("datetime64[s]")
    out = np.zeros_like(dates)
    blocks = pool.namespace(FACTS)
    assert blocks.put(chain("a", 1), [dates]) == blocks.get(chain("a", 1), [out]) == 1
    assert np.array_equal(out, dates)


def nested(depth, width=1):
    return functools.reduce(lambda inner, _: [inner] * width, range(depth), 0)


@pytest.mark.parametrize(("depth", "width"), [(450, 1), (20_000, 1), (100, 2)])
def test_facts_that_are_too_deep_or_too_many_are_refused(pool, depth, width):
    with pytest.raises(ValueError, match="Use a digest"):
        pool.namespace(nested(depth, width))
    assert put(pool, HASHES, facts=nested(150)) == 4


def test_an_endless_iterator_is_refused(blocks):
    with pytest.raises(ValueError, match="limit is"):
        blocks.match(itertools.repeat(HASHES[0]))
    with pytest.raises(ValueError, match="one block for each hash"):
        blocks.put(HASHES, itertools.repeat(b"x"))
    with pytest.raises(ValueError, match="limit is"):
        mooncake_conn.block_hashes(itertools.repeat(1))
