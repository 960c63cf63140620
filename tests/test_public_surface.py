"""All that version 0.1.0 made public is still there. Additions pass. tests/engine/test_released.py has the rest."""

import os
import subprocess
import sys
from importlib.metadata import distribution

import pytest

import mooncake_conn
from mooncake_conn import tiers
from mooncake_conn.settings import Settings
from tests import released
from tests.cli.program import Program


def test_exported_names_take_the_same_arguments():
    today = released.python_names()
    for name, parameters in released.recorded("python").items():
        assert name in today
        if parameters is None:
            continue
        positional = [each for each in parameters if each[1] != "KEYWORD_ONLY"]
        assert today[name][: len(positional)] == positional, name
        assert [each for each in parameters if each not in today[name]] == [], name
        for added_name, kind, default in (each for each in today[name] if each not in parameters):
            assert default is not None or kind.startswith("VAR_"), f"{name} now requires {added_name}"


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
