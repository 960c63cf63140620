"""The tiers' servers and networks as fixtures, available to every test. Using one marks a test `tier`."""

import contextlib
import itertools
from typing import NamedTuple

import pytest

from tests.conftest import require, require_module
from tests.tiers.hosts import Host
from tests.tiers.network import Network, why_no_network
from tests.tiers.servers import VARIABLES, MooncakeStore, SeaweedFs

KINDS = ("file", "s3", "mooncake", "peer")
PATIENT = 60  # A timeout for tests that are not about timeouts, so that a busy machine cannot fail them.
_ports = itertools.count(7600)


def pytest_itemcollected(item):
    if {"network", "make_route"} & set(getattr(item, "fixturenames", ())):
        item.add_marker("tier")


@pytest.fixture(scope="session")
def network():
    require(not (reason := why_no_network()), reason)
    with contextlib.closing(Network()) as made:
        yield made


def _serve(kind, network):
    require(not (reason := kind.why_missing()), reason)
    with contextlib.closing(kind(network)) as server:
        yield server.start()


@pytest.fixture(scope="session")
def _seaweedfs(network):
    yield from _serve(SeaweedFs, network)


@pytest.fixture(scope="session")
def _mooncake_store(network):
    yield from _serve(MooncakeStore, network)


@pytest.fixture
def tier_variables(monkeypatch):
    """Puts the keys and the peers' secret in the environment."""
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def seaweedfs(_seaweedfs, tier_variables):
    """Running, whatever the last test did to it."""
    yield _seaweedfs.start()
    _seaweedfs.thaw()


@pytest.fixture
def mooncake_store(_mooncake_store):
    """Running, whatever the last test did to it."""
    yield _mooncake_store.start()
    _mooncake_store.thaw()


class Route(NamedTuple):
    """How KV gets from one pool to another. Start each side with its settings, inside `with near():` or `far():`."""

    url: str
    writer: dict
    reader: dict
    near: object = contextlib.nullcontext
    far: object = contextlib.nullcontext
    server: object = None


@pytest.fixture
def make_route(request, tmp_path, tier_variables):
    """`make_route(kind)`, for one of KINDS or "sqlite", the example. Each route has an empty tier."""

    def make(kind, timeout=PATIENT):
        if kind in ("file", "sqlite"):
            if kind == "sqlite":
                require_module("sqlite_tier")
            url = f"{kind}://{tmp_path}/tier-{next(_ports)}?timeout={timeout}"
            return Route(url, {"tiers": [url]}, {"tiers": [url]})
        network = request.getfixturevalue("network")
        sides = network.near.entered, network.far.entered
        if kind == "peer":
            require_module("zmq")
            address = f"{network.near.address}:{next(_ports)}"
            url = f"peer://{address}?timeout={timeout}"
            return Route(url, {"listen": address}, {"tiers": [url]}, *sides)
        server = request.getfixturevalue({"s3": "seaweedfs", "mooncake": "mooncake_store"}[kind])
        url = server.url(timeout=timeout)
        return Route(url, {"tiers": [url]}, {"tiers": [url]}, *sides, server)

    return make


@pytest.fixture
def start_host(monkeypatch):
    """`Host`, closed after the test. `inside` is a route's `near` or `far`."""
    for limit in ("START_SECONDS", "QUIET_SECONDS", "STUCK_SECONDS"):
        monkeypatch.setattr(f"mooncake_conn.tiers.mover.supervisor.{limit}", PATIENT)
    with contextlib.ExitStack() as hosts:

        def start(*args, inside=contextlib.nullcontext, **kwargs):
            with inside():
                return hosts.enter_context(contextlib.closing(Host(*args, **kwargs)))

        yield start
