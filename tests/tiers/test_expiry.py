"""Under a ttl, a tier's block counts from when it was written."""

import contextlib
import shutil
from pathlib import Path

import pytest

from mooncake_conn.pool.index.table import Field
from mooncake_conn.pool.segments.stamp import Stamp, read_stamp, tenant_of
from tests.tiers.fixtures import KINDS, PATIENT
from tests.tiers.hosts import chain, has_bytes, wait_until

pytestmark = pytest.mark.tier

HASHES = chain("a", 70)


def skip_back(skip_time, seconds):
    """The blocks that this process writes meanwhile are that old to the movers, whose clocks are right."""
    skip_time(-seconds)
    back = contextlib.ExitStack()
    back.callback(skip_time, seconds)
    return back


@pytest.mark.parametrize("kind", KINDS)
def test_an_old_block_misses_until_it_is_saved_again(make_route, start_host, skip_time, kind):
    route = make_route(kind)
    writer = start_host(**route.writer, inside=route.near).wait_for_tiers()
    with skip_back(skip_time, 7200):
        writer.save(HASHES)
    if kind != "peer":
        writer.wait_for_count("written_blocks", 70)
    assert len(start_host(**route.reader, ttl="3h", inside=route.far).wait_for_tiers().fetch(HASHES)) == 70
    reader = start_host(**route.reader, ttl="1h", inside=route.far).wait_for_tiers()
    assert reader.fetch(HASHES) == []
    wait_until(lambda: reader.count("expired_blocks") >= 70)
    assert reader.count("damaged_blocks") == 0
    if kind != "peer":
        wait_until(lambda: reader.save(HASHES) or reader.count("written_blocks") >= 70)
        assert len(start_host(**route.reader, ttl="1h", inside=route.far).wait_for_tiers().fetch(HASHES)) == 70


def test_a_peer_serves_nothing_that_has_expired_in_its_pool(make_route, start_host):
    route = make_route("peer")
    writer = start_host(**route.writer, ttl="1h", inside=route.near)
    writer.put(HASHES)
    table = writer.store.attach().table
    table.header[Field.SWEPT_AT] = table.rows.used.max()
    table.rows.used[10:] -= 3600
    assert start_host(**route.reader, inside=route.far).wait_for_tiers().fetch(HASHES) == list(range(10))


def test_a_block_that_is_in_use_reaches_a_tier_with_that_date_and_its_owner(start_host, skip_time, tmp_path):
    url = f"{tmp_path}?timeout={PATIENT}"
    writer = start_host(url).wait_for_tiers()
    with skip_back(skip_time, 7200):
        writer.put(HASHES, salt="ours")
    writer.store.attach().table.rows.used[:] += 7200
    assert len(writer.fetch([*HASHES, *chain("more", 1)])) == 70
    writer.wait_for_count("written_blocks", 70)
    assert len(start_host(url, ttl="1h").wait_for_tiers().fetch(HASHES)) == 70
    assert {read_stamp(path.read_bytes()).tenant for path in tmp_path.glob("*/??/*")} == {tenant_of("ours")}


def test_an_idle_mover_deletes_a_folders_expired_blocks_though_they_are_looked_up(start_host, skip_time, tmp_path):
    url = f"{tmp_path}?timeout={PATIENT}"
    shutil.copytree(Path(__file__).parent / "sample", tmp_path, dirs_exist_ok=True)
    unstamped = list(tmp_path.glob("*/??/*"))
    assert {read_stamp(path.read_bytes()) for path in unstamped} == {Stamp()}
    writer = start_host(url).wait_for_tiers()
    with skip_back(skip_time, 7200):
        writer.save(HASHES)
    writer.save(chain("new", 2))
    writer.wait_for_count("written_blocks", 72)
    assert len(start_host(url).wait_for_tiers().fetch(HASHES)) == 70
    shutil.copy(next(tmp_path.glob(f"*/??/*{HASHES[0].hex()}")), tmp_path / "mckv1/drafts/0123")  # A killed writer's.

    idle = start_host(url, ttl="1h")
    idle.wait_for_count("expired_blocks", 70 + len(unstamped) + 1)
    assert not has_bytes(tmp_path, HASHES)
    assert idle.fetch(chain("new", 2)) == [0, 1]


def test_a_stamp_is_void_under_another_nonce_or_with_any_byte_changed():
    stamp = Stamp(tenant_of("ours"), 1_800_000_000)
    header = bytes(72) + stamp.pack(nonce=5)
    assert read_stamp(header) == stamp
    for offset in range(72, 128):
        assert read_stamp(header[:offset] + bytes([header[offset] ^ 1]) + header[offset + 1 :]) == Stamp()
        assert read_stamp(header[:offset]) == Stamp()


def test_a_salts_digest_never_changes():
    assert [tenant_of(salt).hex() for salt in (None, "team-a")] == [
        "d362cfcf4f9924513e0d7604b5121189",
        "71289bd7c17c3e91ea4102f0d7cfd397",
    ]
