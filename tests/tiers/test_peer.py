"""The handshake, the secret, and who listens. The reader and the listener are in different network namespaces."""

import contextlib
import logging

import pytest

from mooncake_conn.counters import Counters
from mooncake_conn.errors import SettingError
from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT, namespace_digest
from mooncake_conn.pool.admin import maintenance
from mooncake_conn.pool.admin.records import Record
from mooncake_conn.pool.index.prefix_index import Group
from mooncake_conn.settings import Settings, parse_tier
from mooncake_conn.tiers import admin
from mooncake_conn.tiers.backends.peer import protocol
from mooncake_conn.tiers.blocks import Name
from mooncake_conn.tiers.mover import Mover
from tests.conftest import require_module
from tests.tiers.hosts import FACTS, NAMESPACE, chain, wait_until

HASHES = chain("a", 4)
WHOLE = [0, 1, 2, 3]
SECRET = protocol.SECRET_VARIABLE


@pytest.fixture
def route(make_route, caplog):
    caplog.set_level(logging.INFO, "mooncake_conn")
    return make_route("peer")


@pytest.fixture
def listener(route, start_host, caplog):
    host = start_host(inside=route.near, **route.writer)
    host.put(HASHES)
    wait_until(lambda: "Serving pool" in caplog.text)
    return host


def line_with(caplog, text):
    return wait_until(lambda: next((line for line in caplog.messages if text in line), None), text)


@pytest.mark.parametrize(
    ("fact", "value"), [(SEED_FACT, "digest 1234"), (ALGORITHM_FACT, "xxhash"), ("weights", "other\nweights")]
)
def test_a_mismatch_is_refused_and_both_sides_say_what_differs(route, listener, start_host, caplog, fact, value):
    reader = start_host(inside=route.far, facts=FACTS | {fact: value}, **route.reader)
    ours, theirs, shown = line_with(caplog, "is skipped"), line_with(caplog, "Peer 10.77.0.2"), repr(value)[1:-1]
    assert f"{fact} is {shown} here and {FACTS[fact]} there" in ours
    assert f"{fact} is {FACTS[fact]} here and {shown} there" in theirs
    assert all("must agree on the hash seed and algorithm" in line for line in (ours, theirs))
    assert reader.fetch(HASHES) == [] and listener.count("served_blocks") == 0


def test_each_side_names_the_option_of_its_own_engine(route, start_host, caplog):
    listener = start_host(inside=route.near, fixes={"dtype": "set --served-dtype"}, **route.writer)
    second_model = FACTS | {"weights": "other"}
    listener.store.join(Record(namespace_digest(second_model), second_model, {"fixes": {"dtype": "set --recorded"}}))
    line_with(caplog, "Serving pool")

    reader_facts = FACTS | {"dtype": "float16"}
    start_host(inside=route.far, facts=reader_facts, fixes={"dtype": "set --read-dtype"}, **route.reader)
    assert "dtype is float16 here and bfloat16 there (set --read-dtype)" in line_with(caplog, "is skipped")
    assert "dtype is bfloat16 here and float16 there (set --served-dtype)" in line_with(caplog, "Peer 10.77.0.2")

    with route.far():
        facts = second_model | {"dtype": "float32"}
        result = admin.probe(parse_tier(route.url), Settings(), facts, 90, fixes={"dtype": "set --probed-dtype"})
    assert "dtype is float32 here and bfloat16 there (set --probed-dtype)" in result.message
    assert "(set --recorded)" in line_with(caplog, "and float32 there")


def test_the_seed_that_counts_is_the_effective_one(route, listener, start_host, caplog):
    other = FACTS | {SEED_FACT: "digest 1234"}
    reader = start_host(inside=route.far, **route.reader).wait_for_tiers()
    reader.mover.set_identity(other, {})
    assert reader.fetch(HASHES) == [] and SEED_FACT in line_with(caplog, "is skipped")
    listener.mover.set_identity(other, {})
    wait_until(lambda: reader.fetch(HASHES) == WHOLE)
    listener.wait_for_count("served_blocks", 4)


def test_hosts_that_take_each_update_in_turn_have_no_outage_and_a_quiet_log(route, listener, start_host, caplog):
    reader = start_host(inside=route.far, **route.reader).wait_for_tiers()
    for step in range(4):
        facts = FACTS | {"weights": f"tensors {step:032x}"}
        hashes = chain(f"step {step}", 4)
        listener.put(hashes)
        reader.mover.set_identity(facts, {})
        assert reader.fetch(hashes) == []
        listener.mover.set_identity(facts, {})
        wait_until(lambda hashes=hashes: reader.fetch(hashes) == WHOLE)
    listener.wait_for_count("served_blocks", 16)
    texts = ("is skipped", "is connected", "has other weights", "was refused")
    assert [caplog.text.count(text) for text in texts] == [0, 1, 1, 1]


def test_one_listener_serves_every_model_in_its_pool(route, listener, start_host):
    facts = FACTS | {"weights": "other"}
    listener.store.join(Record(namespace := namespace_digest(facts), facts, {"name": "second engine"}))
    listener.put(HASHES, namespace)
    reader = start_host(inside=route.far, facts=facts, **route.reader).wait_for_tiers()
    reader.fetch(HASHES, groups=[(Group(), [[namespace]])])
    assert reader.held(HASHES, namespace) == WHOLE


def test_one_of_two_replicas_listens_and_the_other_takes_over(route, listener, start_host, caplog):
    second = start_host(inside=route.near, directory=listener.directory, **route.writer, **route.reader)
    second.wait_for_tiers()
    reader = start_host(inside=route.far, **route.reader).wait_for_tiers()
    assert reader.fetch(HASHES[:2]) == [0, 1] and "Serving pool" not in caplog.text

    listener.mover.close()
    wait_until(lambda: reader.fetch(HASHES) == WHOLE)
    second.wait_for_count("served_blocks", 2)
    assert "Cannot listen" not in caplog.text


def test_a_pool_that_was_deleted_is_served_again(route, listener, start_host):
    reader = start_host(inside=route.far, **route.reader).wait_for_tiers()
    maintenance.remove(listener.store.directory)
    listener.put(chain("b", 4))
    wait_until(lambda: reader.fetch(chain("b", 4)) == WHOLE)


def test_a_port_in_use_is_named_and_taken_when_it_is_free(route, listener, start_host, caplog):
    other_pool = start_host(inside=route.near, **route.writer)
    other_pool.put(chain("b", 4))
    assert "already in use" in line_with(caplog, "Cannot listen")
    listener.mover.close()
    assert start_host(inside=route.far, **route.reader).wait_for_tiers().fetch(chain("b", 4)) == WHOLE


def test_another_secret_gets_nothing_and_both_sides_say_so(route, listener, start_host, monkeypatch, caplog):
    monkeypatch.setenv(SECRET, "another-secret-altogether")
    reader = start_host(inside=route.far, **route.reader)
    assert SECRET in line_with(caplog, "is skipped") and SECRET in line_with(caplog, "was refused")
    assert reader.fetch(HASHES) == [] and "altogether" not in caplog.text


def test_the_secret_can_come_from_a_file(route, listener, monkeypatch, tmp_path):
    (tmp_path / "secret").write_text(f"{protocol.read_secret(listener.settings.listen).decode()}\n")
    monkeypatch.delenv(SECRET)
    monkeypatch.setenv(f"{SECRET}_FILE", str(tmp_path / "secret"))
    with route.far():
        assert admin.probe(parse_tier(route.url), Settings(), FACTS, timeout=90) == admin.Result(True)
        result = admin.probe(parse_tier(route.url), Settings(), FACTS | {"dtype": "float16"}, timeout=90)
    assert "dtype is float16 here and bfloat16 there" in result.message


@pytest.mark.parametrize("given", [{"listen": "0.0.0.0"}, {"listen": "10.77.0.1"}, {"tiers": "peer://10.77.0.1"}])
@pytest.mark.parametrize("variables", [{}, {SECRET: "short"}, {f"{SECRET}_FILE": "/absent"}])
def test_off_loopback_an_engine_without_a_good_secret_does_not_start(network, monkeypatch, given, variables):
    require_module("zmq")
    monkeypatch.delenv(SECRET, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with network.near.entered(), pytest.raises(SettingError, match=SECRET):
        Mover(Settings.parse(given), Counters())


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_loopback_needs_no_secret(network, start_host, monkeypatch, host):
    require_module("zmq")
    monkeypatch.delenv(SECRET, raising=False)
    start_host(listen=f"{host}:7500", inside=network.near.entered).put(HASHES)
    assert start_host(f"peer://{host}:7500?timeout=60", inside=network.near.entered).wait_for_tiers().fetch(HASHES)


RESOLVER = """
import socket

def getaddrinfo(host, port, look_up=socket.getaddrinfo, **options):
    numbers = {"six.test": ["::1"], "both.test": ["::1", "127.0.0.1"]}.get(host, [host])
    return [found for number in numbers for found in look_up(number, port, flags=socket.AI_NUMERICHOST, **options)]

socket.getaddrinfo = getaddrinfo
"""


@pytest.fixture
def names(tmp_path, monkeypatch, tier_variables):
    """Gives the movers a name with only an IPv6 address, and one with both kinds. No other name resolves."""
    require_module("zmq")
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(("listen", "peer"), [("six.test", "[::1]"), ("[::1]", "six.test"), ("127.0.0.1", "both.test")])
def test_a_name_leads_to_either_kind_of_address(network, names, start_host, caplog, listen, peer):
    caplog.set_level(logging.INFO, "mooncake_conn")
    start_host(listen=f"{listen}:7501", inside=network.near.entered).put(HASHES)
    line_with(caplog, "Serving pool")
    reader = start_host(f"peer://{peer}:7501?timeout=60", inside=network.near.entered)
    assert reader.wait_for_tiers().fetch(HASHES) == WHOLE


def test_a_name_with_no_address_is_named(network, names):
    with network.near.entered():
        result = admin.probe(parse_tier("peer://typo.test"), Settings(), timeout=90)
    assert "the name typo.test has no address" in result.message


def test_the_listener_outlives_clients_that_break_the_rules(route, listener, start_host):
    import zmq

    from mooncake_conn.tiers.backends.peer.client import Connection

    address = listener.settings.listen
    secret, first = protocol.read_secret(address), listener.mover.process
    load = protocol.Message("load", keys=(Name(NAMESPACE, HASHES[0]).key,)).encode()
    with route.far(), zmq.Context() as context, pytest.MonkeyPatch.context() as patch:
        patch.setattr(zmq.Context, "instance", lambda **_: context)  # Its threads must be in the namespace.
        with contextlib.closing(Connection(address, secret)) as line:
            for question in (b"", b"\xff" * 100, load):  # The last one comes without a handshake.
                assert [protocol.decode(bytes(frame)).kind for frame in line.exchange(question, 60)] == ["refused"]
            with pytest.raises(OSError, match="closed the connection"):
                line.exchange(bytes(protocol.MAX_MESSAGE_BYTES + 1), 60)

        # The listener's public key alone must not admit a client.
        listeners = protocol.key_pair(secret, "listener")
        strangers = protocol.KeyPair(*zmq.curve_keypair())
        patch.setattr(protocol, "key_pair", lambda _, role: listeners if role == "listener" else strangers)
        with contextlib.closing(Connection(address, secret)) as line, pytest.raises(OSError, match="hung up"):
            line.exchange(load, 60)

    assert start_host(inside=route.far, **route.reader).wait_for_tiers().fetch(HASHES) == WHOLE
    listener.wait_for_count("served_blocks", 4)
    assert listener.mover.process is first
