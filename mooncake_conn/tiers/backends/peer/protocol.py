"""What peers say to each other, and the keys that they say it under. docs/tiers.md describes the protocol."""

import codecs
import functools
import hashlib
import ipaddress
import os
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import cbor2

from ....errors import printable
from ....identity import MAX_FACTS_BYTES, Fixes, differences
from ....settings import Address
from ...base import TierError, require_extra
from ...blocks import KEY

if TYPE_CHECKING:
    import zmq

PROTOCOL_VERSION = 1
SECRET_VARIABLE = "MOONCAKE_CONN_SECRET"
MIN_SECRET_BYTES = 16
MAX_SECRET_BYTES = 4096
MAX_MESSAGE_BYTES = MAX_FACTS_BYTES + 1024
MAX_KEYS = 1024
IO_THREADS = 4  # They do the encryption.
MAX_BLOCK_BYTES = 1 << 30
MAX_REPLY_BYTES = 256 << 20  # Once a reply is this large, its other blocks count as missing.
MAX_DEPTH = 32
MAX_SHOWN_DIFFERENCES = 5


class MessageError(ValueError):
    pass


class VersionError(MessageError):
    pass


class Message(NamedTuple):
    kind: str  # Asked: hello, contains, load. Answered: ok, refused.
    identity: bytes = b""  # The SHA-256 of the asker's facts.
    data: bytes = b""  # Encoded facts in a hello or a refusal. Otherwise one byte for each key: whether it is there.
    keys: tuple[str, ...] = ()

    def encode(self) -> bytes:
        return cbor2.dumps([PROTOCOL_VERSION, *self], canonical=True)


def decode(frame: bytes) -> Message:
    """Return the message in a frame. Whatever is wrong with the frame, the only error is MessageError."""
    match _load(frame):
        case [int(version), *_] if version != PROTOCOL_VERSION:
            raise VersionError(
                f"the peer protocol version is {PROTOCOL_VERSION} here and {version} there "
                "(run the same release of mooncake-conn)"
            )
        case [int(), str(kind), bytes(identity), bytes(data), list(keys)]:
            if len(keys) <= MAX_KEYS and all(isinstance(key, str) and KEY.fullmatch(key) for key in keys):
                return Message(kind, identity, data, tuple(keys))
    raise MessageError("the message is not of this protocol")


def decode_facts(data: bytes) -> Mapping[str, object]:
    facts = _load(data)
    if not isinstance(facts, dict) or not all(isinstance(name, str) for name in facts):
        raise MessageError("the identity is not a map of facts")
    return facts


def _load(data: bytes) -> object:
    if len(data) > MAX_MESSAGE_BYTES:
        raise MessageError(f"the message is over the limit of {MAX_MESSAGE_BYTES} bytes")
    try:
        whole = cbor2.loads(data)
    except Exception:  # The decoders of CBOR's tags raise errors of many kinds.
        raise MessageError("the message is not CBOR") from None
    _check_plain(whole, len(data))
    return whole


def _check_plain(whole: object, num_bytes: int) -> None:
    """Refuse what CBOR's tags can build: cycles, huge trees from shared parts, and numbers too long to print."""
    budget = num_bytes  # Without tags, every item and character takes at least one byte.
    level = [whole]
    for _ in range(MAX_DEPTH):
        below: list[object] = []
        for value in level:
            if isinstance(value, dict | list | str | bytes):
                budget -= len(value)
                if budget < 0:
                    raise MessageError("the message repeats its parts")
                if isinstance(value, dict):
                    below += [*value, *value.values()]
                elif isinstance(value, list):
                    below += value
            elif not isinstance(value, float | None) and not (isinstance(value, int) and abs(value) < 1 << 128):
                raise MessageError("the message holds more than plain data")
        if not below:
            return
        level = below
    raise MessageError("the message is nested too deeply")


def explain_mismatch(ours: Mapping[str, object], theirs: Mapping[str, object], fixes: Fixes) -> str:
    found = differences(ours, theirs, fixes)
    listed = "; ".join(map(str, found[:MAX_SHOWN_DIFFERENCES])) or "the identities differ"
    more = f"; and {len(found) - MAX_SHOWN_DIFFERENCES} more" if len(found) > MAX_SHOWN_DIFFERENCES else ""
    return f"peers must agree on the hash seed and algorithm, and on the model, but {listed}{more}"


def read_secret(address: Address) -> bytes:
    """Return the shared secret. Raise ValueError if pyzmq is missing, or a secret that this address needs."""
    require_extra("peer", "zmq")
    secret = os.environb.get(SECRET_VARIABLE.encode(), b"").strip()
    path = os.environ.get(f"{SECRET_VARIABLE}_FILE")
    if not secret and path:
        try:
            with open(path, "rb") as file:
                secret = file.read(MAX_SECRET_BYTES).removeprefix(codecs.BOM_UTF8).strip()
        except OSError as error:
            raise ValueError(
                f"the file in {SECRET_VARIABLE}_FILE cannot be read: {printable(error.strerror)}"
            ) from None
    elif not secret and _is_loopback(address.host):
        return b""
    if len(secret) < MIN_SECRET_BYTES:
        raise ValueError(
            f"peers need a shared secret of {MIN_SECRET_BYTES} characters or more; make one with `openssl rand -hex 32`"
            f", and give it to every host in {SECRET_VARIABLE}, or in a file named by {SECRET_VARIABLE}_FILE"
        )
    return secret


class KeyPair(NamedTuple):
    public: bytes
    private: bytes


@functools.cache
def key_pair(secret: bytes, role: str) -> KeyPair:
    """Derive the CURVE keys of the `listener` or of the `reader`. This is slow on purpose, to hinder guessing."""
    import zmq
    from zmq.utils import z85

    private = z85.encode(hashlib.pbkdf2_hmac("sha256", secret, f"mooncake-conn {role}".encode(), 100_000))
    return KeyPair(zmq.curve_public(private), private)


def new_socket(kind: int, host: str, max_frame_bytes: int) -> "zmq.Socket[bytes]":
    import zmq

    made: zmq.Socket[bytes] = zmq.Context.instance(io_threads=IO_THREADS).socket(kind)
    made.linger = 0
    made.maxmsgsize = max_frame_bytes
    made.ipv6 = ":" in host
    # A peer asks one question at a time, so the queues can be short.
    made.sndhwm = 2
    made.rcvhwm = 2
    # Without keepalives a firewall forgets an idle connection.
    made.tcp_keepalive = 1
    made.tcp_keepalive_idle = 60
    return made


def watch(watched: "zmq.Socket[bytes]", events: int) -> "zmq.Socket[bytes]":
    """Return a socket that receives these events of another."""
    # pyzmq would name it after a descriptor, whose number may come back before the old name is free.
    monitor: zmq.Socket[bytes] = watched.get_monitor_socket(events, f"inproc://{os.urandom(8).hex()}")
    return monitor


def resolve(address: Address) -> Address:
    """Return the address in numbers, since libzmq must be told its family.

    IPv4 is preferred, because a server on 0.0.0.0 has no other.
    """
    if ":" in address.host:
        return address
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise TierError(f"the name {address.host} has no address ({error}). Check its spelling, and DNS") from None
    hosts = [str(socket_address[0]) for *_, socket_address in found]
    return Address(min(hosts, key=lambda host: ":" in host), address.port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
