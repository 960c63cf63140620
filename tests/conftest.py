"""Fixtures for every test, and the rule for a test that lacks what it runs on."""

import contextlib
import importlib.util
import os
import secrets
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from mooncake_conn.pool.segments import limits

pytest_plugins = ["tests.engine.fixtures", "tests.tiers.fixtures"]

SHARED_MEMORY = Path("/dev/shm")
# Their engines start in new interpreters, each of which imports vLLM.
LONGEST_FILES = ("test_examples.py", "test_installed.py", "test_servers.py")

for variable in ("MOONCAKE_CONN_POOL", "MOONCAKE_CONN_DIRECTORY"):
    os.environ.pop(variable, None)

# A shell's background job ignores SIGINT, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def ignore_broken_pipes():
    """The command's `main` lets SIGPIPE end its process, and some tests call that in their own."""
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def require(available, reason):
    """Skips the calling test or module unless `available`. In CI, where a skip would hide a gap, fails it."""
    if available:
        return
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason} (CI is set, so this fails instead of skipping)", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_module(name):
    require(importlib.util.find_spec(name), f"{name} is not installed: `make test` sets it up")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("engine") or item.get_closest_marker("scheduler"):
        require_module("vllm")


def pytest_collection_modifyitems(items):
    """Puts the long tests first, so that no worker of pytest-xdist is left alone with one at the end."""
    items.sort(key=lambda item: (item.path.name not in LONGEST_FILES, not item.get_closest_marker("engine")))


def delete_pool(name, folder=SHARED_MEMORY):
    """Deletes a pool's files, as logind or `rm -r` would."""
    shutil.rmtree(folder / f"mckv.{name}.blocks", ignore_errors=True)
    for segment in folder.glob(f"mckv.{name}.*"):
        with contextlib.suppress(OSError):
            segment.unlink()


@pytest.fixture
def pool_name():
    """A pool name that nobody else uses. Its segments in /dev/shm are removed afterwards."""
    name = f"test-{secrets.token_hex(6)}"
    yield name
    delete_pool(name)


@pytest.fixture
def pool_dir():
    """A private tmpfs folder, for the `directory` setting."""
    folder = Path(tempfile.mkdtemp(prefix="mooncake-conn-test-", dir=SHARED_MEMORY))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def skip_time(monkeypatch):
    """`skip_time(seconds)` sets this process's wall clock ahead. Waits take as long as ever."""
    real_ns = time.time_ns
    skipped = []
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + int(sum(skipped) * 1e9))
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    return skipped.append


@pytest.fixture
def make_cgroup():
    """`make_cgroup(limit_bytes, parent)` makes a memory cgroup, by default inside this process's own."""
    folders = limits._cgroup_folders(os.getpid())
    own = [each for each in folders if not any(other.parent == each[0] for other, _ in folders)]
    made = []

    def make(limit_bytes, parent=None):
        for innermost, kind in own:
            folder = (parent or innermost) / f"test-{secrets.token_hex(6)}"
            with contextlib.suppress(OSError):
                if parent and kind == "cgroup2":
                    (parent / "cgroup.subtree_control").write_text("+memory")
                folder.mkdir()
                made.append(folder)
                with open(folder / limits._CGROUP_FILES[kind].limit, "r+") as limit:
                    limit.write(str(limit_bytes))
                return folder
        pytest.skip("needs root, and a writable cgroup with the memory controller")

    yield make
    for folder in reversed(made):
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()
