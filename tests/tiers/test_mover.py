"""The engine's side: it never waits, and the child comes and goes with it."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mooncake_conn.counters import Counters
from mooncake_conn.settings import Settings
from mooncake_conn.tiers import mover
from mooncake_conn.tiers.mover.ipc import MAX_QUEUED_BLOCKS
from tests.tiers.hosts import FACTS, NAMESPACE, chain, is_running, wait_until

HASHES = chain("a", 8)
WHOLE = list(range(8))


@pytest.fixture
def url(tmp_path, start_host):
    """Of a folder that holds HASHES."""
    url = f"file://{tmp_path}?timeout=60"
    writer = start_host(url).wait_for_tiers()
    writer.save(HASHES)
    writer.wait_for_count("written_blocks", 8)
    return url


def test_the_first_request_waits_for_a_child_that_is_starting_and_counts_are_exact(url, start_host):
    reader = start_host(url)
    assert reader.fetch(HASHES) == WHOLE
    label = url.partition("?")[0]
    assert reader.counters.take() == {("tier_fetched_blocks", label): 8, ("tier_fetched_bytes", label): 160_000}
    assert reader.counters.take() == {}


@pytest.mark.parametrize(("option", "seconds"), [("", 2), ("?timeout=300ms", 0.3)])
def test_a_request_waits_for_the_timeout_and_no_longer(tmp_path, start_host, monkeypatch, option, seconds):
    host = start_host(f"file://{tmp_path}{option}").wait_for_tiers()
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    host.mover.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(mover.supervisor, "time", clock)
        handle = host.start_fetch(HASHES)
        clock.monotonic = lambda: seconds - 0.01
        was_pending = host.mover.is_pending(handle)
        clock.monotonic = lambda: seconds
        is_pending = host.mover.is_pending(handle)
    host.mover.process.send_signal(signal.SIGCONT)
    assert was_pending and not is_pending


def test_many_requests_for_one_prefix_copy_it_once(url, start_host):
    reader = start_host(url).wait_for_tiers()
    handles = [reader.start_fetch(HASHES + chain(number, 2)) for number in range(20)]
    wait_until(lambda: not any(map(reader.mover.is_pending, handles)))
    assert reader.held(HASHES) == WHOLE and reader.count("fetched_blocks") == 8


def test_a_killed_child_is_replaced(url, start_host, caplog):
    reader = start_host(url).wait_for_tiers()
    first = reader.mover.process
    first.send_signal(signal.SIGSTOP)
    handle = reader.start_fetch(HASHES)
    first.kill()
    wait_until(lambda: reader.mover.process is not first)
    assert not reader.mover.is_pending(handle)
    assert reader.wait_for_tiers().fetch(HASHES) == WHOLE
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert warning == (
        "The process for the tiers ended with status -9. They miss until it has been restarted, "
        "and the blocks that it had yet to write stay on this host only."
    )


@pytest.mark.tier
def test_a_frozen_child_blocks_nothing_and_is_replaced(url, start_host, monkeypatch, caplog):
    reader = start_host(url.replace("timeout=60", "timeout=0.5")).wait_for_tiers()
    first = reader.mover.process
    monkeypatch.setattr(mover.supervisor, "QUIET_SECONDS", 1)
    monkeypatch.setattr(mover.supervisor, "STUCK_SECONDS", 5)
    reader.save(chain("new", 1))
    reader.wait_for_count("written_blocks", 1)  # That count came in a message under the new limits.
    first.send_signal(signal.SIGSTOP)

    assert reader.fetch(HASHES) == []
    for _ in range(3 * MAX_QUEUED_BLOCKS // 1024):
        reader.mover.offer(NAMESPACE, HASHES * 128)
    assert reader.count("dropped_blocks") >= MAX_QUEUED_BLOCKS
    monkeypatch.setattr(mover.supervisor, "MAX_PENDING_FETCHES", 1 << 30)
    wait_until(lambda: reader.start_fetch(HASHES) is None, "requests to stop waiting")

    wait_until(lambda: reader.mover.process is not first)
    assert not is_running(first.pid) and "stopped answering" in caplog.text
    wait_until(lambda: reader.fetch(HASHES) == WHOLE)


def test_a_cancelled_handle_is_done_and_too_many_requests_do_not_wait(url, start_host, monkeypatch):
    monkeypatch.setattr(mover.supervisor, "MAX_PENDING_FETCHES", 2)
    reader = start_host(url).wait_for_tiers()
    reader.mover.process.send_signal(signal.SIGSTOP)
    first, second, third = (reader.start_fetch(chain(number, 4)) for number in range(3))
    assert reader.mover.num_pending_fetches == 2
    reader.mover.cancel(first)
    assert reader.mover.num_pending_fetches == 1
    assert (reader.mover.is_pending(first), reader.mover.is_pending(second), third) == (False, True, None)
    reader.mover.process.send_signal(signal.SIGCONT)
    assert reader.fetch(HASHES) == WHOLE


def test_an_engine_that_stopped_sharing_moves_nothing(url, start_host):
    host = start_host(url).wait_for_tiers()
    host.mover.set_identity(None, {})
    host.save(chain("private", 3))
    assert host.start_fetch(HASHES) is None
    host.mover.set_identity(FACTS, {})
    host.save(chain("public", 2))
    host.wait_for_count("written_blocks", 2)


def test_closing_writes_what_is_queued_and_ends_the_child(tmp_path, start_host):
    host = start_host(f"file://{tmp_path}?timeout=60").wait_for_tiers()
    host.save(HASHES)
    host.mover.close()
    assert host.count("written_blocks") == 8 and not is_running(host.mover.process.pid)
    assert host.start_fetch(chain("b", 2)) is None


ENGINE = """
import os, sys, time
from tests.tiers.hosts import Host
host = Host(sys.argv[1], directory=sys.argv[2]).wait_for_tiers()
if (fork := os.fork()) == 0:  # It keeps the link to the child open.
    time.sleep(200)
print(host.mover.process.pid, fork, flush=True)
time.sleep(200)
"""


def test_the_child_ends_with_a_killed_engine(tmp_path, pool_dir):
    command = [sys.executable, "-c", ENGINE, str(tmp_path), pool_dir]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as engine:
        try:
            child, fork = map(int, engine.stdout.readline().split())
        finally:
            engine.kill()
    try:
        wait_until(lambda: not is_running(child), "the child to end")
    finally:
        os.kill(fork, signal.SIGKILL)


def test_a_child_that_cannot_start_costs_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    counters = Counters()
    made = mover.Mover(Settings.parse({"tiers": str(tmp_path)}), counters)
    made.set_identity(FACTS, {})
    wait_until(lambda: "could not start" in caplog.text)
    made.offer(NAMESPACE, HASHES)
    assert counters.take() == {("tier_dropped_blocks", f"file://{tmp_path}"): 8}
    made.close()
    assert len(caplog.records) == 1
