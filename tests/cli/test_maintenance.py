import fcntl
import os
import subprocess

import pytest

from mooncake_conn import Pool
from tests.cli.program import SLOT_BYTES, fill, held_bytes, num_readable
from tests.tiers.hosts import wait_until


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def test_check_finds_damage_and_only_fix_drops_it(cli, pool, pool_dir, join):
    join()
    blocks, hashes = fill(pool, "llama")
    overwrite(next(pool_dir.rglob(f"*.{hashes[6].hex()}")), 1000, b"rot")
    (pool_dir / f"mckv.{pool.name}.\x1b[2J").touch(0o600)

    text = cli("check", status=1)
    assert "damaged block" in text and rf"stray file: mckv.{pool.name}.\x1b[2J" in text and "--fix" in text
    assert blocks.match(hashes) == 10
    problems = cli.json("check", "--fix")["problems"]
    assert sorted((each["kind"], each["fixed"]) for each in problems) == [("damaged block", True), ("stray file", True)]
    assert blocks.match(hashes) == num_readable(blocks, hashes) == 6
    assert "9 intact blocks" in cli("check")


@pytest.mark.parametrize("is_deleted", [False, True])
def test_fix_rebuilds_a_table_and_returns_its_blocks_memory(cli, pool, pool_dir, is_deleted):
    fill(pool, "llama")
    pool.close()
    table = pool_dir / f"mckv.{pool.name}.table"
    table.unlink() if is_deleted else overwrite(table, 4096, b"\xff" * 4096)

    assert "damaged table" in cli("check", status=1)
    assert ("was lost" if is_deleted else "capacity of 8 MiB") in cli("check", "--fix")
    assert [path for path in pool_dir.rglob("*") if path.is_file()] == [table]
    with Pool(directory=pool_dir) as again:
        assert num_readable(*fill(again, "llama")) == 10


def test_clear_returns_memory_that_a_live_process_has_mapped(cli, pool, pool_dir):
    blocks, hashes = fill(pool, "llama")
    assert num_readable(blocks, hashes) == 10
    before = held_bytes(pool_dir, pool.name)
    with open(next(pool_dir.rglob(f"*.{hashes[0].hex()}"))) as file:
        report = cli.json("clear", "--yes")
        assert os.fstat(file.fileno()).st_blocks == 0  # Deleting the name alone would keep the memory.
    assert (report["blocks"], report["returned_bytes"]) == (10, 10 * SLOT_BYTES)
    assert before - held_bytes(pool_dir, pool.name) >= 10 * SLOT_BYTES
    assert num_readable(blocks, hashes) == 0
    assert num_readable(*fill(pool, "llama")) == 10


def test_clear_fails_while_a_reader_holds_a_block_whose_bytes_go_when_it_ends(cli, pool, pool_dir):
    blocks, hashes = fill(pool, "llama", 2)
    with blocks.view(hashes[1]) as data:
        text, errors = cli.run("clear", "--yes", status=2)
        assert f"got {SLOT_BYTES >> 10} KiB back" in text and "still holds the bytes of 1 block" in errors
        assert (data == 1).all() and blocks.match(hashes[1:]) == 0
        assert "uncleared block" in cli("check", status=1)
        cli.run("clear", "--yes", status=2)
    assert not list(pool_dir.glob("*.slot.*"))
    assert cli.json("clear", "--yes")["held_blocks"] == 0


def test_a_cleared_block_goes_when_its_reader_dies(cli, pool, pool_dir):
    _, hashes = fill(pool, "llama", 1)
    with open(next(pool_dir.rglob(f"*.{hashes[0].hex()}"))) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        cli.run("clear", "--yes", status=2)
    wait_until(lambda: not list(pool_dir.glob("*.slot.*")))
    assert "No problems" in cli("check")


@pytest.mark.parametrize("command", [("check", "--fix"), ("clear", "--yes", "--remove")])
def test_a_pool_that_all_can_write_is_refused_with_the_chmod(cli, pool, pool_dir, command):
    subprocess.run(["chmod", "-R", "777", pool_dir], check=True)
    assert f"`chmod -R go= {pool_dir}/mckv.{pool.name}.*`" in cli.error(*command)


def test_clearing_one_model_spares_the_others(cli, pool, join):
    llama, qwen, mistral = (fill(pool, name) for name in ("llama", "qwen", "mistral"))
    join(model="llama")
    assert "names 2 models" in cli.error("clear", "--yes", "--model", "llama")
    assert "(qwen)" in cli.error("clear", "--yes", "--model", "")
    assert cli.json("clear", "--yes", "--model", "qwen")["returned_bytes"] == 10 * SLOT_BYTES
    cli("clear", "--yes", "--model", llama[0].digest[:8])
    assert [num_readable(*each) for each in (llama, qwen, mistral)] == [0, 0, 10]


def test_clear_changes_nothing_without_a_yes(cli, pool):
    stored = fill(pool, "llama")
    assert "--yes" in cli.error("clear", text="y\n")
    assert "with 10 blocks" in cli.answer("clear", "--remove", typed="", status=2)[1]
    assert num_readable(*stored) == 10
    cli.answer("clear", typed="Y")
    assert num_readable(*stored) == 0


def test_remove_deletes_one_pool_and_a_live_process_starts_it_again(cli, pool, pool_dir):
    with Pool(f"{pool.name}0", "8MiB", directory=pool_dir) as neighbour:
        kept, stored = fill(neighbour, "llama"), fill(pool, "llama")
        assert cli.json("clear", "--yes", "--remove")["returned_bytes"] >= 10 * SLOT_BYTES
        assert not list(pool_dir.glob(f"mckv.{pool.name}.*"))
        assert (num_readable(*stored), num_readable(*kept)) == (0, 10)
    assert num_readable(*fill(pool, "llama")) == 10


def test_a_damaged_pool_can_be_removed(cli, pool, pool_dir):
    fill(pool, "llama")
    pool.close()
    overwrite(pool_dir / f"mckv.{pool.name}.table", 0, b"garbage")
    assert cli.json("clear", "--yes", "--remove")["returned_bytes"] >= 10 * SLOT_BYTES
    assert not list(pool_dir.iterdir())


def test_resize_evicts_the_tail_and_holds_for_live_processes(cli, pool, pool_dir):
    stored = fill(pool, "llama", 30)
    report = cli.json("resize", "1", "MiB")
    assert pool.capacity == report["capacity_bytes"] == 1 << 20 >= held_bytes(pool_dir, pool.name)
    assert 0 < num_readable(*stored) == 30 - report["evicted_blocks"] < 30

    assert "did you mean 8GiB" in cli.error("resize", 8)
    assert "will stop growing" in cli.run("resize", "1000TiB")[1]
    assert num_readable(*fill(pool, "llama", 30)) == 30


def test_clear_warns_only_of_engines_that_can_publish_the_blocks_again(cli, join):
    join(role="kv_consumer")
    join(problem="It is broken.")
    assert "come back" not in cli("clear", "--yes")
    join()
    join({"weights": "other"}, model="qwen")
    assert "can come back from 1 live engine:" in cli("clear", "--yes", "--model", "qwen")
    assert cli.json("clear", "--yes")["saving_engines"] == 2
