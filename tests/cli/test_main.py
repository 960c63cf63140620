import os
import subprocess
import sys
from argparse import ArgumentTypeError

import pytest

from mooncake_conn import Pool
from mooncake_conn.cli.main import _bytes, _count, _seconds
from tests.cli.program import Program, fill
from tests.conftest import require

COMMANDS = [["status"], ["doctor"], ["hash", 1], ["check", "--fix"], ["clear", "--yes", "--remove"], ["resize", "1G"]]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_wrong_pool_name_lists_the_pools_and_creates_none(cli, pool, pool_dir, command):
    before = sorted(pool_dir.iterdir())
    assert f"Choose one with --pool: {pool.name}." in cli.error(*command, "--pool", "typo")
    assert sorted(pool_dir.iterdir()) == before


def test_a_wrong_folder_is_named_and_not_created(pool_dir):
    assert f"no folder {pool_dir}/typo" in Program().error("status", "--directory", pool_dir / "typo")
    assert not list(pool_dir.iterdir())


def test_a_groups_pool_needs_the_group_option(cli, pool_dir):
    with Pool(capacity="8MiB", directory=pool_dir, group=os.getegid()) as pool:
        fill(pool, "llama")
    assert "'group'" in cli.error("clear", "--yes", "--remove")
    assert cli.json("check", "--group", os.getegid())["blocks"] == 10


def test_nothing_heavy_is_imported(pool, pool_dir):
    command = [sys.executable, "-X", "importtime", "-m", "mooncake_conn", "status", "--directory", pool_dir]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "mooncake_conn.cli.inspect" in imported
    assert not imported & {"torch", "vllm", "matplotlib"}


def test_a_closed_pipe_ends_the_command_quietly(cli):
    with cli.start("hash", "--block-size", 1, *range(5000)) as process:
        assert process.stdout.readline().startswith("5,000 tokens")
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_full_disk_is_an_error_without_a_traceback(cli):
    require(os.path.exists("/dev/full"), "needs /dev/full")
    with open("/dev/full", "w") as full, cli.start("status", "--json", stdout=full) as process:
        errors = process.stderr.read()
    assert process.returncode != 0
    assert "No space left" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (_count, "3,000", 3000),
        (_count, "100,000", 100_000),
        (_bytes, "45 KiB", 46_080),
        (_bytes, "1.5gb", 1_500_000_000),
        (_bytes, "131,072", 131_072),
        (_seconds, "0.5s", 0.5),
    ],
)
def test_numbers_are_read_as_people_type_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [(_count, "0"), (_count, "100,200"), (_count, "-1"), (_bytes, "0.1"), (_bytes, "5%"), (_seconds, "nan")],
)
def test_a_wrong_or_ambiguous_number_is_refused(parse, text):
    with pytest.raises(ArgumentTypeError, match=text):
        parse(text)


def test_a_wrong_flag_gets_its_commands_usage(cli):
    errors = cli.error("clear", "--force")
    assert errors.startswith("usage: mooncake-conn clear") and "--force" in errors
