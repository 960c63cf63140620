"""Fuzzes the parser of peers' messages, and the listener behind it."""

import contextlib
import hashlib

import cbor2
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mooncake_conn.counters import Counters
from mooncake_conn.identity import encode_facts
from mooncake_conn.settings import Address
from mooncake_conn.tiers import Context
from mooncake_conn.tiers.backends.peer import protocol
from mooncake_conn.tiers.backends.peer.protocol import Message, MessageError
from mooncake_conn.tiers.blocks import Name
from tests.conftest import require_module
from tests.tiers.hosts import FACTS, NAMESPACE, BarePool, chain

IDENTITY = hashlib.sha256(encode_facts(FACTS)).digest()
KEYS = tuple(Name(NAMESPACE, block_hash).key for block_hash in chain("a", 3))
VALID = [Message("hello", bytes(32), encode_facts(FACTS)), Message("load", IDENTITY, keys=KEYS)]

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary(max_size=8)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(list(FACTS)) | scalars, inner, max_size=4)
        | st.builds(cbor2.CBORTag, st.integers(0, 40) | st.sampled_from([256, 258, 260, 261]), inner)
    ),
    max_leaves=10,
)


@st.composite
def mutated(draw):
    data = bytearray(draw(st.sampled_from(VALID)).encode())
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


near_misses = st.tuples(
    st.just(1) | values,
    st.sampled_from(["hello", "contains", "load", "ok"]),
    st.sampled_from([IDENTITY, b""]),
    values.map(cbor2.dumps),
    st.lists(st.sampled_from([*KEYS, "table", "../../etc/passwd", KEYS[0] + "\n"]), max_size=3) | values,
)
frames = st.binary(max_size=64) | mutated() | (values | near_misses).map(cbor2.dumps)


@pytest.mark.tier
def test_the_listener_answers_any_frame_and_sends_only_blocks_asked_for_under_a_known_identity():
    require_module("zmq")
    from mooncake_conn.tiers.backends.peer.server import PeerServer

    with contextlib.closing(BarePool()) as pool:
        pool.put(chain("a", 2))
        listener = PeerServer(Address("127.0.0.1", 7600), pool.store, Context(facts=FACTS), Counters(), "test")
        assert protocol.decode(listener.answer(Message("hello", IDENTITY).encode(), "test")[0]).kind == "ok"
        assert len(listener.answer(VALID[1].encode(), "test")) == 3

        @settings(max_examples=1000, deadline=None, suppress_health_check=list(HealthCheck))
        @given(frames)
        def check(frame):
            reply, *sent = listener.answer(frame, "test")
            assert protocol.decode(reply).kind in ("ok", "refused")
            if sent:
                message = protocol.decode(frame)
                assert message.identity == IDENTITY and len(sent) == sum(key in KEYS[:2] for key in message.keys)

        check()


def _nested(depth):
    return [_nested(depth - 1)] if depth else []


def _doubling(depth):
    return [_doubling(depth - 1)] * 2 if depth else []


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(b"\xd8\x1c\x81\xd8\x1d\x00", id="cycle"),
        pytest.param(cbor2.dumps(_doubling(30), value_sharing=True), id="huge tree of shared parts"),
        pytest.param(cbor2.dumps([[b"x" * 500_000]] * 1000, value_sharing=True), id="one large part many times"),
        pytest.param(cbor2.dumps(_nested(100)), id="deep"),
        pytest.param(b"\x81" * 500_000, id="very deep"),
        pytest.param(b"\x9b" + b"\x7f" * 8, id="length without content"),
        pytest.param(cbor2.dumps(1 << 100_000), id="huge number"),
        pytest.param(cbor2.dumps(bytes(protocol.MAX_MESSAGE_BYTES)), id="too long"),
    ],
)
def test_costly_facts_are_refused(frame):
    with pytest.raises(MessageError):
        protocol.decode_facts(b"\xa1\x61a" + frame)


def test_limits_and_versions_are_enforced():
    assert protocol.decode(Message("load", keys=KEYS[:1] * protocol.MAX_KEYS).encode()).kind == "load"
    with pytest.raises(MessageError):
        protocol.decode(Message("load", keys=KEYS[:1] * (protocol.MAX_KEYS + 1)).encode())
    with pytest.raises(MessageError, match="version is 1 here and 2 there"):
        protocol.decode(cbor2.dumps([2, "something new"]))
