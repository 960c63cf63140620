"""A stored pool of format 1 opens whole. tests/data/pool-format-1.tar.gz is one, and is never written again."""

import mmap
import os
import signal
import tarfile
from pathlib import Path

import pytest

from mooncake_conn import Pool
from mooncake_conn.pool import store
from mooncake_conn.pool.admin.records import read_records
from mooncake_conn.pool.segments import limits
from tests.cli.program import Program
from tests.tiers.hosts import wait_until

from . import support
from .steps import before_call
from .support import FACTS, Child, chain, get, put

pytestmark = pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="the stored pool has pages of 4 KiB")

HASHES = chain("stored", 3)
OTHER_FACTS = {"model": "other", "layers": [1.5, None, b"x"]}


def unpack(folder):
    with tarfile.open(Path(__file__).parents[1] / "data/pool-format-1.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(folder)
    return folder


def assert_opens_whole(folder):
    with Pool("stored", directory=folder) as pool:
        assert pool.capacity == 128 << 10
        assert pool.namespace(FACTS).match(HASHES) == get(pool, HASHES, 100) == 3
        assert get(pool, [bytes(range(16))], 5000, OTHER_FACTS) == 1
        assert [record.facts for record in read_records(support.slots_of(pool))] == [FACTS, OTHER_FACTS]
        assert max(map(len, os.listdir(folder))) < 32  # No hash is left in sight.
        assert support.table_of(pool).read_bytes()[8] == 2  # Which tells an older release to stay out.
        support.assert_sound(pool)
        support.assert_no_capacity_is_lost(pool)


def test_it_opens_whole_with_no_warning(pool_dir, caplog):
    assert_opens_whole(unpack(pool_dir))
    assert not caplog.messages


def test_it_opens_whole_after_a_kill_at_any_step(pool_dir):
    def migrate(folder, number):
        limits.memory_limits()  # Its first use in a process makes more calls.
        with before_call(number, lambda: signal.raise_signal(signal.SIGKILL)) as calls:
            Pool("stored", directory=folder)
        return calls

    calls = support.in_child(migrate, unpack(pool_dir / "all"), None)
    assert calls.count("migrate: rename") == 4
    for number in range(len(calls)):
        folder = unpack(pool_dir / str(number))
        with Child(migrate, folder, number) as child:
            assert child.wait() == -signal.SIGKILL
        assert_opens_whole(folder)


def test_commands_that_only_read_leave_it_as_it_is(pool_dir):
    before = {path: path.read_bytes() for path in unpack(pool_dir).iterdir()}
    cli = Program("--directory", pool_dir, "--pool", "stored")
    assert cli.json("status")["pools"][0]["blocks"] == cli.json("check")["blocks"] == 4
    assert cli.json("doctor")["problems"] == 0
    cli("hash", 1)
    assert {path: path.read_bytes() for path in pool_dir.iterdir()} == before
    assert cli.json("check", "--fix")["problems"] == []
    assert_opens_whole(pool_dir)


def test_the_links_of_an_older_writers_last_batch_move_at_the_next_opening(pool, open_pool, pool_dir):
    put(pool, HASHES)
    good, stale, _ = (support.path_of(pool, block_hash) for block_hash in HASHES)
    os.link(good, pool_dir / f"mckv.p.{stale.name}")  # Its slot has been recycled since.
    good.rename(pool_dir / f"mckv.p.{good.name}")
    assert get(open_pool(), HASHES) == 3
    assert max(map(len, os.listdir(pool_dir))) < 32
    support.assert_sound(pool)


@pytest.mark.parametrize("is_closed", [False, True])
def test_an_older_write_that_ends_after_the_upgrade_leaves_no_hash_in_sight(pool_dir, monkeypatch, is_closed):
    monkeypatch.setattr(store, "WATCH_SECONDS", 60 if is_closed else 0.01)
    with Pool("stored", directory=unpack(pool_dir)) as pool:
        link = support.path_of(pool, HASHES[0])
        link.rename(pool_dir / f"mckv.stored.{link.name}")
        if is_closed:
            pool.close()
        wait_until(link.exists)
        assert max(map(len, os.listdir(pool_dir))) < 32


def test_doctor_says_that_other_users_can_list_its_hashes(pool_dir):
    unpack(pool_dir).chmod(0o755)
    cli = Program("--directory", pool_dir, "--pool", "stored")
    assert "Any user can list the hashes of 4 blocks" in cli("doctor", status=1)
    cli("check", "--fix")
    assert cli.json("doctor")["problems"] == 0
