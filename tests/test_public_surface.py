"""What the docs of a release have shown is still there. Additions pass. tests/engine/test_released.py has the rest."""

import inspect
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

import mooncake_conn
from mooncake_conn import tiers
from mooncake_conn.settings import Settings
from tests import released
from tests.cli.program import Program


def test_functions_take_the_documented_arguments():
    manual = (Path(__file__).parents[1] / "docs/python-api.md").read_text().replace('"', "'")
    members = [getattr(mooncake_conn.Namespace, name) for name in ("put", "match", "get")]
    for function in (mooncake_conn.block_hashes, mooncake_conn.Pool, mooncake_conn.Pool.resize, *members):
        given = inspect.signature(function).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"])
        assert f"`{function.__name__}{bare}`" in manual


def test_errors_are_caught_by_the_same_clauses():
    assert issubclass(mooncake_conn.SettingError, ValueError)
    assert issubclass(mooncake_conn.PoolError, OSError)
    assert issubclass(mooncake_conn.UnreproducibleHashWarning, UserWarning)
    assert issubclass(tiers.TierError, OSError)


def test_a_third_partys_tier_needs_no_new_method():
    assert tiers.Tier.__abstractmethods__ <= {"connect", "contains", "load"}


def test_settings_keep_their_names_and_meanings(pool_dir):
    urls = ["file:///mnt/kv?capacity=1GiB", "s3://bucket/kv?timeout=5", "mooncake://master:50051", "peer://host"]
    same = {"pool": "chat", "directory": str(pool_dir), "group": os.getegid(), "verify": False}
    same |= {"on_unreproducible": "error", "model_id": "v1"}
    settings = Settings.parse({**same, "capacity": "8GiB", "tiers": urls, "listen": "127.0.0.1"})
    assert {name: getattr(settings, name) for name in same} == same
    assert settings.capacity == 8 << 30
    assert list(map(str, settings.tiers)) == urls
    assert str(settings.listen) == "127.0.0.1:7600"


def test_settings_keep_their_defaults():
    settings = Settings.parse({})
    assert settings.pool == f"user-{os.geteuid()}"
    assert settings.verify is True
    assert settings.on_unreproducible == "warn"
    assert not settings.tiers and not settings.listen


@pytest.mark.parametrize("command", released.recorded("flags"))
def test_commands_keep_their_flags(command):
    assert set(released.recorded("flags")[command]) <= set(released.flags_of(command))


def test_reports_keep_their_json_fields(pool_dir, tmp_path):
    assert set(released.recorded("fields")) <= set(released.fields_without_engines(pool_dir, tmp_path))


def test_the_module_is_the_same_command():
    output = subprocess.check_output([sys.executable, "-m", "mooncake_conn", "--version"], text=True)
    assert output == Program()("--version")


@pytest.mark.parametrize(
    ("group", "names"),
    [
        ("console_scripts", {"mooncake-conn"}),
        ("vllm.general_plugins", {"mooncake_conn"}),
        ("mooncake_conn.tiers", {"file", "mooncake", "peer", "s3"}),
    ],
)
def test_entry_points_keep_their_names_and_load(group, names):
    entry_points = distribution("mooncake-conn").entry_points.select(group=group)
    assert names <= entry_points.names
    for name in names:
        assert callable(entry_points[name].load())


def test_extras_keep_their_names():
    assert {"mooncake", "peer", "s3", "plot"} <= set(distribution("mooncake-conn").metadata.get_all("Provides-Extra"))
