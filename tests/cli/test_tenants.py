"""`clear --salt`, `status --salt` and `ttl`."""

import contextlib
import fcntl
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from mooncake_conn.pool.admin.hit_counters import Counts
from mooncake_conn.pool.index.table import hash_keys, namespace_key
from mooncake_conn.pool.segments.stamp import tenant_of
from tests.cli.program import Program
from tests.tiers.fixtures import PATIENT
from tests.tiers.hosts import NAMESPACE, BarePool, chain, has_bytes, holds_any

SALT = "équipe [bold] ünë 'secret'"
OURS, THEIRS, UNSALTED = chain("ours", 70), chain("theirs", 4), chain("unsalted", 3)
ERASE = ("clear", "--yes", "--salt", SALT)


def fill(put):
    put(OURS, salt=SALT)
    put(THEIRS, salt="theirs")
    put(UNSALTED)


def held(pool):
    return [len(pool.held(hashes)) for hashes in (OURS, THEIRS, UNSALTED)]


@pytest.fixture
def shared(pool_dir):
    with contextlib.closing(BarePool(str(pool_dir))) as pool:
        fill(pool.put)
        yield pool


def test_clear_removes_one_tenants_bytes_and_no_others(cli, shared, pool_dir):
    assert has_bytes(pool_dir, OURS) and not holds_any(pool_dir, [SALT.encode()])
    assert "Clear 70 blocks (1.37 MiB) with that salt" in cli.error("clear", "--salt", SALT)
    out = cli(*ERASE)
    assert "Cleared 70 blocks with that salt" in out and "secret" not in out
    assert held(shared) == [0, 4, 3]
    assert not has_bytes(pool_dir, OURS) and not holds_any(pool_dir, OURS)
    assert "matched nothing" in cli(*ERASE)
    assert cli.json("clear", "--yes", "--no-salt")["blocks"] == 3
    assert held(shared) == [0, 4, 0]
    cli("check")


def test_a_salt_can_come_from_standard_input_and_is_never_empty(cli, shared):
    assert "--no-salt" in cli.error("clear", "--yes", "--salt", "")
    assert "--no-salt" in cli.error("clear", "--yes", "--salt", "-", text="")
    assert "one --salt" in cli.error(*ERASE, "--salt", "theirs")
    assert cli.json("clear", "--yes", "--salt", "-", text=f"{SALT}\r\n")["blocks"] == 70
    assert held(shared) == [0, 4, 3]


def test_clear_fails_while_a_reader_holds_the_tenants_bytes(cli, shared, pool_dir):
    with next(pool_dir.glob(f"*.blocks/*{OURS[5].hex()}")).open("rb") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        out, errors = cli.run(*ERASE, status=2)
        assert "Cleared 70 blocks" in out and "still holds the bytes of 1 block" in errors
        assert held(shared) == [0, 4, 3]
        cli.run(*ERASE, status=2)
    cli(*ERASE)
    assert not has_bytes(pool_dir, OURS)


def test_clear_finds_the_bytes_in_a_slot_whose_next_writer_was_killed(cli, shared, pool_dir):
    table = shared.store.attach().table
    slot = table.rows.find(hash_keys(OURS[:1]) ^ namespace_key(NAMESPACE)).item()
    next(pool_dir.glob(f"*.blocks/*{OURS[0].hex()}")).unlink()
    table.rows.unindex(slot)
    table.rows.label(slot, NAMESPACE, bytes(32), table.owner_of(tenant_of("theirs")))
    cli(*ERASE)
    assert not has_bytes(pool_dir, OURS)


def test_blocks_of_an_older_release_are_counted_until_they_are_cleared(cli, pool_dir, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/pool-format-1.tar.gz") as archive:
        archive.extractall(pool_dir, filter="fully_trusted")
    (name,) = {path.name.split(".")[1] for path in pool_dir.glob("mckv.*")}
    num_old = cli.json("status")["pools"][0]["blocks"]
    shutil.copytree(Path(__file__).parents[1] / "tiers/sample", tmp_path / "kv")
    options = ("--pool", name, "--tier", tmp_path / "kv")
    out, errors = cli.run(*ERASE, *options, "--json", status=1)
    assert (json.loads(out)["unowned_blocks"], json.loads(out)["tiers"][0]["unowned_blocks"]) == (num_old, 2)
    assert f"{num_old + 2} blocks from an older release" in errors and "--unowned" in errors
    out, _ = cli.run("clear", "--yes", "--unowned", *options)
    assert f"Cleared {num_old} blocks with no owner" in out and "Cleared 2 blocks of tier" in out
    cli.run(*ERASE, *options)


@pytest.mark.parametrize("kind", ["file", "s3", "sqlite"])
def test_any_host_can_erase_a_tenant_from_a_tier(make_route, start_host, tmp_path, kind):
    route = make_route(kind)
    writer = start_host(**route.writer, inside=route.near).wait_for_tiers()
    fill(writer.save)
    writer.wait_for_count("written_blocks", 77)
    reader = start_host(**route.reader, inside=route.far).wait_for_tiers()
    assert len(reader.fetch(OURS, salt=SALT)) == 70
    with route.far():
        out, _ = Program("--directory", reader.directory).run(*ERASE, "--tier", route.url, "--json")
    assert (json.loads(out)["blocks"], json.loads(out)["tiers"][0]["blocks"]) == (70, 70)
    assert [len(reader.fetch(hashes)) for hashes in (OURS, THEIRS, UNSALTED)] == [0, 4, 3]
    assert kind == "sqlite" or not has_bytes(tmp_path, OURS)


def test_a_killed_writers_draft_is_erased_too(cli, start_host, tmp_path):
    writer = start_host(f"{tmp_path}?timeout={PATIENT}").wait_for_tiers()
    writer.save(OURS[:1], salt=SALT)
    writer.wait_for_count("written_blocks", 1)
    next(tmp_path.glob("*/??/*")).rename(tmp_path / "mckv1/drafts/0123")
    (tmp_path / "mckv1/drafts/4567").write_bytes(bytes(1000))  # Another writer has only just begun.
    cli.run(*ERASE, "--tier", tmp_path)
    assert [path.name for path in tmp_path.glob("*/drafts/*")] == ["4567"]


def test_a_tier_that_cannot_list_its_blocks_fails_and_says_so(cli, shared, make_route):
    route = make_route("mooncake")
    with route.far():
        _, errors = cli.run(*ERASE, "--tier", route.url, status=2)
    assert "cannot list its blocks" in errors
    assert held(shared) == [0, 4, 3]


def test_status_shows_the_largest_tenants_or_one(cli, shared, join):
    engine = join()
    engine.join(engine._membership, counts_hits=True)
    engine.count(Counts(1, 1000, 750), tenant_of(SALT))
    for number in range(500):
        engine.count(Counts(1, 20, 0), tenant_of(str(number)))
    (pool,) = cli.json("status")["pools"]
    assert [(each["blocks"], each["hit_tokens"]) for each in pool["tenants"]] == [(70, 750), (4, 0), (3, 0)]
    ours, theirs, unsalted = (each["id"] for each in pool["tenants"])
    assert unsalted == "no salt" and ours not in tenant_of(SALT).hex()
    assert cli.json("status", "--salt", "theirs")["pools"][0]["tenants"] == pool["tenants"][1:2]
    out = cli("status", "--salt", SALT)
    assert f"{ours} 1.37 MiB 70 750 75.0%" in " ".join(out.split())
    assert theirs not in out and "secret" not in out
    assert theirs in cli("status")
    assert "has no blocks and no requests" in cli("status", "--salt", "thiers")


def test_ttl_changes_a_live_pool(cli, shared, pool_dir):
    rows = shared.store.attach().table.rows
    rows.used[:70] -= 7200
    assert "expire after 90m" in cli("ttl", "1h", "30m")
    assert held(shared) == [0, 4, 3]
    assert "with a ttl of 90m" in cli("status")
    assert "do not expire" in cli("ttl", "never")
    rows.used[70:77] -= 7200
    assert held(shared) == [0, 4, 3]
    assert "use a time such as" in cli.error("ttl", "soon")
    assert "a unit" in cli.error("ttl", "1")
