import grp
import os
from datetime import timedelta
from pathlib import Path

import pytest

from mooncake_conn import SettingError
from mooncake_conn.settings import Settings, Share, format_size, parse_size


def parsed(name, value):
    return getattr(Settings.parse({name: value}), name)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((typed, 8 << 30) for typed in ("8GiB", "8 gib", "8G", "8g", "8Gi", " 8  GiB ", 8 << 30, str(8 << 30))),
        *((typed, 8 * 10**9) for typed in ("8GB", "8 gb", "8,000,000,000", "8_000_000_000", "8e9", 8e9)),
        ("512M", 512 << 20),
        ("1.5GiB", 3 << 29),
        (".5T", 1 << 39),
        ("65536 bytes", 65536),
        ("25%", Share(0.25)),
        ("100 %", Share(1)),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, size):
    assert parsed("capacity", typed) == size


@pytest.mark.parametrize("size", [64 << 10, 3 << 29, 5 << 40])
def test_a_printed_size_can_be_typed_back(size):
    assert parse_size(format_size(size)) == size


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(("verify", typed, True) for typed in (True, 1, "true", "True", " YES ", "on", None)),
        *(("verify", typed, False) for typed in (False, 0, "false", "False", "no", "off", "0")),
        ("on_unreproducible", "ERROR", "error"),
        ("pool", " team-a ", "team-a"),
        ("pool", 7, "7"),
        ("directory", Path("/dev/shm/kv"), "/dev/shm/kv"),
        ("directory", "/dev/shm//kv/", "/dev/shm/kv"),
        ("directory", "~/kv", os.path.expanduser("~/kv")),
    ],
)
def test_other_values_are_read_as_people_type_them(name, typed, value):
    assert parsed(name, typed) == value


def test_a_group_is_a_name_or_a_number():
    names = [group.gr_name for group in grp.getgrall() if group.gr_gid == os.getegid()]  # None in some containers.
    for group in (os.getegid(), str(os.getegid()), *names):
        assert Settings.parse({"group": group, "directory": "/dev/shm/kv"}).group == os.getegid()


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("capacty", "8GiB", "nearest valid choice is 'capacity'"),
        ("Pool", "a", "nearest valid choice is 'pool'"),
        ("verify", "flase", "nearest valid choice is 'false'"),
        ("on_unreproducible", "warning", "nearest valid choice is 'warn'"),
        ("capacity", 8, "did you mean 8GiB"),
        ("capacity", 0.25, "did you mean 25%"),
        ("capacity", "150%", "up to 100%"),
        ("capacity", "9999999T", "the most is"),
        *(("capacity", typed, "such as 8GiB") for typed in ("lots", "-1G", "1,5GB", "", True, [1], float("inf"))),
        ("pool", "my pool", "such as 'my-pool'"),
        ("model_id", "", "not empty"),
        ("directory", __file__, "that is a file"),
        ("directory", 5, "path of a folder"),
        ("group", "no-such-group", "no such group"),
    ],
)
def test_a_mistake_names_the_setting_the_value_and_the_fix(name, value, advice):
    with pytest.raises(SettingError) as caught:
        Settings.parse({name: value})
    assert all(words in str(caught.value) for words in (repr(name), repr(value), advice))


@pytest.mark.parametrize("name", ["../up", "a/b", "/abs", "..", "a.b", "a\0b", "a\nb", "-a", "x" * 65, "é"])
def test_a_pool_name_cannot_escape_the_directory_or_reach_another_pool(name):
    with pytest.raises(SettingError) as caught:
        parsed("pool", name)
    assert str(caught.value).isprintable()


def test_a_group_needs_a_directory():
    with pytest.raises(SettingError, match="needs 'directory'"):
        Settings.parse({"group": os.getegid()})


def test_the_default_pool_is_private_to_the_user_and_verified():
    settings = Settings.parse({})
    assert (settings.pool, settings.group, settings.verify) == (f"user-{os.geteuid()}", None, True)


def test_a_directory_may_use_variables_that_are_set(monkeypatch):
    monkeypatch.setenv("KV_HOME", "/dev/shm")
    assert Settings.parse({"directory": "$KV_HOME/kv"}).directory == "/dev/shm/kv"
    with pytest.raises(SettingError, match="not set"):
        Settings.parse({"directory": "$NO_SUCH_VARIABLE/kv"})


def test_a_suggested_command_acts_on_the_same_pool():
    assert Settings().command("check") == "`mooncake-conn check`"
    settings = Settings(pool="p", directory="/dev/shm/a b", group=0)
    assert settings.command("check") == "`mooncake-conn check --pool p --directory '/dev/shm/a b' --group 0`"


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[("1h", 3600), (" 1H 30m ", 5400), ("1h30m", 5400), ("2 days", 172_800), ("1.5 hours", 5400), ("90 sec", 90)],
        *[("10min", 600), ("1w", 604_800), (3600, 3600), ("3600", 3600), (1.0, 1), (timedelta(hours=1), 3600)],
        *[("never", None), (None, None)],
    ],
    ids=repr,
)
def test_a_ttl_is_read_as_people_type_it(given, seconds):
    assert Settings.parse({"ttl": given}).ttl == seconds


@pytest.mark.parametrize(
    "given", [0, -5, "", "h", "1 month", "500ms", "1h30", "1:30", "1,5h", "99999d", True, [1]], ids=repr
)
def test_any_other_ttl_is_refused(given):
    with pytest.raises(SettingError, match=r"'ttl'.*use a time"):
        Settings.parse({"ttl": given})
