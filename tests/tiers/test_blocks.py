"""The stored format. `sample/` is a folder tier of format 1, which every later release must still read."""

import contextlib
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash

from mooncake_conn.pool.index.prefix_index import Group
from mooncake_conn.pool.segments.stamp import NO_SALT
from mooncake_conn.settings import parse_tier
from mooncake_conn.tiers import Context, blocks
from mooncake_conn.tiers.backends.folder import FolderTier
from mooncake_conn.tiers.blocks import Name
from tests.tiers.hosts import BarePool

SAMPLE = Path(__file__).with_name("sample")
NAMESPACE = bytes(range(16))
HASHES = [b"\x11" * 32, b"\x22" * 16]
PAYLOADS = [b"the first block", b"and the second one"]
NAME = Name(NAMESPACE, HASHES[0])
STORED = SAMPLE / "mckv1/11" / NAME.key


def test_the_stored_sample_still_hits(tmp_path, start_host):
    shutil.copytree(SAMPLE, tmp_path / "kv")
    (tmp_path / "kv/mckv1").chmod(0o700)
    host = start_host(f"file://{tmp_path}/kv?timeout=60").wait_for_tiers()
    host.wait(host.start_fetch(HASHES, groups=[(Group(), [[NAMESPACE]])]))
    for block_hash, payload in zip(HASHES, PAYLOADS, strict=True):
        with blocks.lend(host.store, Name(NAMESPACE, block_hash)) as stored:
            assert stored[128:-16] == payload


def test_a_new_block_has_the_documented_layout():
    with contextlib.closing(BarePool(block_bytes=100)) as pool:
        pool.put([HASHES[1]], NAMESPACE)
        with blocks.lend(pool.store, Name(NAMESPACE, HASHES[1])) as view:
            stored = bytes(view)
    assert stored[:72] == b"MCKVBLCK" + struct.pack("<II16s32sQ", 1, 16, NAMESPACE, HASHES[1], 100)
    assert len(stored) == 128 + 100 + 16 and stored[80:104] == b"MCKVOWNR" + NO_SALT
    checksum = xxhash.xxh3_64_intdigest(stored[128:228], seed=xxhash.xxh3_64_intdigest(stored[:64]))
    assert stored[228:236] == checksum.to_bytes(8, "little")


@pytest.mark.parametrize("way", ["buffer", "in place"])
def test_no_changed_bit_cut_or_other_name_gives_another_payload(tmp_path, way):
    tier = FolderTier(parse_tier(f"file://{tmp_path}"), Context())
    folder = tmp_path / "mckv1/11"
    folder.mkdir(parents=True)

    def read(name, stored):
        if way == "buffer":
            payload = blocks.unpack(name, stored)
            return payload and bytes(payload.data)
        (folder / name.key).write_bytes(stored)
        with contextlib.suppress(blocks.UnreadableError):
            slot = np.empty(blocks.load_header(tier, name).num_bytes, np.uint8)
            blocks.load_payload_into(tier, name, slot)
            return bytes(slot)
        return None

    stored = STORED.read_bytes()
    unused = {*range(72, 128), *range(len(stored) - 8, len(stored))}
    for bit in range(8 * len(stored)):
        changed = bytearray(stored)
        changed[bit // 8] ^= 1 << bit % 8
        assert read(NAME, changed) == (PAYLOADS[0] if bit // 8 in unused else None)
    assert all(read(NAME, stored[:length]) is None for length in range(len(stored)))
    assert read(NAME, stored + b"\0") is None
    for name in (Name(bytes(16), HASHES[0]), Name(NAMESPACE, HASHES[0][:16])):
        assert read(name, stored) is None
