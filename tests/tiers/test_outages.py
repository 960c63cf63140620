"""Real servers are killed, frozen and restarted under traffic: no wrong or hung request, and hits resume."""

import contextlib
import itertools
import logging
import signal
import threading

import pytest

from mooncake_conn.settings import Settings, parse_tier
from mooncake_conn.tiers import admin
from tests.tiers.hosts import NAMESPACE, chain, wait_until
from tests.tiers.servers import VARIABLES, MooncakeStore

LENGTH = 6
WHOLE = list(range(LENGTH))


def warnings_of(caplog, text=""):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING and text in r.getMessage()]


class Traffic:
    """One host saves chains while another asks for recent ones. `Host.fetch` fails on a wrong byte or a hang."""

    def __init__(self, writer, reader):
        self.writer, self.reader = writer, reader
        self.num_requests = self.num_hits = 0
        self._error = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def wait_for_hit(self):
        hits = self.num_hits
        self.wait(lambda: self.num_hits > hits, "a hit")

    def wait(self, condition, what):
        wait_until(lambda: self._error or condition(), what)
        if self._error:
            raise self._error

    def close(self):
        self._stop.set()
        self._thread.join()
        self.wait(lambda: True, "the end")

    def _run(self):
        try:
            for number in itertools.count():
                if self._stop.wait(0.1):
                    return
                self.writer.save(chain(number, LENGTH))
                self.num_hits += self.reader.fetch(chain(number - 10, LENGTH)) == WHOLE
                self.num_requests += 1
        except BaseException as error:
            self._error = error


class PeerProcess:
    """The listener as a server. Its engine restarts it."""

    def __init__(self, host):
        self._host = host

    def freeze(self):
        self._host.mover.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._host.mover.process.send_signal(signal.SIGCONT)

    def kill(self):
        self._host.mover.process.kill()

    def start(self):
        pass


@pytest.mark.parametrize("kind", ["s3", "mooncake", "peer"])
def test_hits_resume_after_a_freeze_and_after_a_kill(make_route, start_host, kind, caplog, capfd):
    route = make_route(kind, timeout=2)
    writer = start_host(inside=route.near, capacity="256MiB", **route.writer)
    reader = start_host(inside=route.far, **route.reader)
    server = route.server or PeerProcess(writer)

    with contextlib.closing(Traffic(writer, reader)) as traffic:
        for fault, repair in [(server.freeze, server.thaw), (server.kill, server.start)]:
            traffic.wait_for_hit()
            outages = reader.count("outages")
            fault()
            traffic.wait(lambda: reader.count("outages") > outages, "the breaker")  # noqa: B023
            if fault == server.freeze:
                assert reader.start_fetch(chain("new", LENGTH)) is None
            repair()
        traffic.wait_for_hit()

    assert reader.count("damaged_blocks") == 0
    assert 1 <= len(warnings_of(caplog, "is skipped")) <= 2  # One for each host that has the tier.
    assert capfd.readouterr() == ("", "")  # The clients' own logs would flood the engine's.
    assert not any(VARIABLES[name] in caplog.text for name in VARIABLES if "SECRET" in name or "KEY" in name)


def test_hits_resume_after_mooncake_loses_the_host_that_lends_memory(make_route, start_host):
    route = make_route("mooncake", timeout=2)
    writer, reader = start_host(inside=route.near, **route.writer), start_host(inside=route.far, **route.reader)
    writer.save(chain("a", LENGTH))
    wait_until(lambda: writer.count("written_blocks"))
    reader.wait_for_tiers()

    route.server.lender.kill()  # The master goes on listing its blocks for some seconds.
    assert reader.fetch(chain("a", LENGTH)) == []
    route.server.start()
    with contextlib.closing(Traffic(writer, reader)) as traffic:
        traffic.wait_for_hit()


@pytest.mark.parametrize("kind", ["s3", "mooncake"])
def test_a_server_that_is_frozen_at_start_up_costs_one_warning_and_spares_other_tiers(
    make_route, start_host, kind, caplog
):
    route, folder = make_route(kind, timeout=1), make_route("file")
    writer = start_host(**folder.writer)
    writer.save(chain("a", LENGTH))
    writer.wait_for_count("written_blocks", LENGTH)
    route.server.freeze()

    reader = start_host(route.url, folder.url, inside=route.far)
    assert reader.fetch(chain("a", LENGTH)) == WHOLE
    wait_until(lambda: reader.count("errors") >= 2, "a second attempt")
    assert len(warnings_of(caplog)) == 1 and parse_tier(route.url).label in warnings_of(caplog)[0]
    with route.far():
        assert not admin.probe(parse_tier(route.url), Settings(), timeout=1).is_ok

    reader.save(chain("b", LENGTH))
    route.server.thaw()
    wait_until(lambda: reader.count("written_blocks", parse_tier(route.url).label) >= LENGTH, "the queued blocks")


def test_a_mooncake_store_without_room_warns_and_is_still_read(mooncake_store, network, start_host, caplog):
    with contextlib.closing(MooncakeStore(network, memory="16MB", port=31061)) as small:
        url, near = small.start().url(timeout=60), network.near.entered
        first = start_host(url, inside=near)
        first.save(chain("a", LENGTH))
        first.wait_for_count("written_blocks", LENGTH)

        second = start_host(url, inside=near, block_bytes=20 << 20)
        second.save(chain("large", 1))
        assert "no room" in wait_until(lambda: warnings_of(caplog, "cannot be written"))[0]
        second.block_bytes = first.block_bytes
        # A put that finds no room makes the master evict, so the blocks may need writing again.
        hashes = chain("a", LENGTH)
        wait_until(lambda: first.mover.offer(NAMESPACE, hashes) or second.fetch(hashes) == WHOLE)
        assert second.count("dropped_blocks") >= 1 and second.count("outages") == 0


@pytest.mark.parametrize(
    ("bucket", "variables", "advice"),
    [
        ("absent", {}, "Create the bucket"),
        ("kv-cache", {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "Check the AWS credentials"),
        ("kv-cache", {"AWS_ACCESS_KEY_ID": "AWRONGKEY"}, "Check the AWS credentials"),
    ],
)
def test_s3_names_the_fix_and_no_credentials(seaweedfs, network, monkeypatch, bucket, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with network.far.entered():
        result = admin.probe(parse_tier(seaweedfs.url(bucket, timeout=60)), Settings(), timeout=90)
    assert not result.is_ok and advice in result.message
    assert not any(value in result.message for value in (VARIABLES | variables).values() if len(value) > 8)


def test_s3_takes_its_keys_from_a_profile(seaweedfs, network, monkeypatch, tmp_path):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    (tmp_path / "credentials").write_text("[kv]\n" + "".join(f"{name.lower()}={VARIABLES[name]}\n" for name in names))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "kv")
    with network.far.entered():
        assert admin.probe(parse_tier(seaweedfs.url(timeout=60)), Settings(), timeout=90) == admin.Result(True)
