"""peer://: another host's pool, read directly from its listener."""

import contextlib
import hashlib
import queue
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....errors import logger
from ....identity import differences, encode_facts
from ....settings import DEFAULT_PEER_PORT, Address, TierUrl, parse_address
from ...base import TOO_SLOW, Buffer, Context, RefusedError, Tier, TierError
from . import protocol
from .protocol import Message


class _Handshake(NamedTuple):
    facts: Mapping[str, object] | None
    identity: bytes  # The digest of the facts, which every later message carries.


class _OtherWeightsError(RefusedError):
    """The peer differs in nothing but its weights."""


class PeerTier(Tier):
    is_writable = False

    def __init__(self, url: TierUrl, context: Context) -> None:
        super().__init__(url, context)
        if url.path.strip("/"):
            raise ValueError(f"a peer has no path; use peer://HOST:{DEFAULT_PEER_PORT}")
        self._address = parse_address(url.host, DEFAULT_PEER_PORT)
        self._secret = protocol.read_secret(self._address)
        self._idle: queue.LifoQueue[Connection] = queue.LifoQueue()
        self._handshake = _Handshake(facts=None, identity=b"")
        self._has_told_of_weights = False

    def connect(self) -> None:
        """Shake hands. Without an engine's facts this only shows that the peer answers and has our secret."""
        facts = self.context.facts
        encoded = encode_facts(facts or {})
        identity = hashlib.sha256(encoded).digest()
        reply, _ = self._exchange(Message("hello", identity, encoded))
        if reply.kind != "ok" and facts is not None:
            theirs = protocol.decode_facts(reply.data)
            differing = [each.fact for each in differences(facts, theirs, self.context.fixes)]
            kind = _OtherWeightsError if differing == ["weights"] else RefusedError
            raise kind(protocol.explain_mismatch(facts, theirs, self.context.fixes))
        self._handshake = _Handshake(facts, identity)

    def contains(self, keys: Sequence[str]) -> list[bool]:
        found: list[bool] = []
        for chunk in _chunks(keys):
            flags, _ = self._ask("contains", chunk)
            found += map(bool, flags)
        return found

    def load(self, keys: Sequence[str]) -> list[Buffer | None]:
        loaded: list[Buffer | None] = []
        for chunk in _chunks(keys):
            flags, blocks = self._ask("load", chunk)
            if len(blocks) != sum(map(bool, flags)):
                raise TierError("it sent the wrong number of blocks")
            loaded += [blocks.pop(0) if flag else None for flag in flags]
        return loaded

    def _ask(self, kind: str, keys: Sequence[str]) -> tuple[bytes, list[memoryview]]:
        try:
            return self._ask_as_ourselves(kind, keys)
        except _OtherWeightsError:
            # In a training loop one host takes each update first. An outage would go on after the other had followed.
            if not self._has_told_of_weights:
                self._has_told_of_weights = True
                logger.info("Tier %s has other weights now. Its blocks miss whenever that is so.", self.url.label)
            return bytes(len(keys)), []

    def _ask_as_ourselves(self, kind: str, keys: Sequence[str]) -> tuple[bytes, list[memoryview]]:
        if self._handshake.facts is not self.context.facts:
            self.connect()
        reply, blocks = self._exchange(Message(kind, self._handshake.identity, keys=tuple(keys)))
        if reply.kind != "ok":
            self.connect()  # This raises with the reason.
            raise TierError("its identity is changing")
        return reply.data, blocks

    def _exchange(self, message: Message) -> tuple[Message, list[memoryview]]:
        connection = self._take_connection()
        try:
            head, *blocks = connection.exchange(message.encode(), self.url.timeout)
            reply = protocol.decode(bytes(head[: protocol.MAX_MESSAGE_BYTES + 1]))
        except BaseException as error:
            connection.close()  # A late reply must not pass for the next one.
            if isinstance(error, protocol.MessageError):
                raise RefusedError(str(error)) from None
            raise
        self._idle.put(connection)
        return reply, blocks

    def _take_connection(self) -> "Connection":
        with contextlib.suppress(queue.Empty):
            while True:
                connection = self._idle.get_nowait()
                if not connection.is_broken():
                    return connection
                connection.close()
        return Connection(protocol.resolve(self._address), self._secret)


class Connection:
    """One encrypted connection, which carries one question at a time."""

    def __init__(self, address: Address, secret: bytes) -> None:
        import zmq

        socket = protocol.new_socket(zmq.DEALER, address.host, protocol.MAX_BLOCK_BYTES)
        socket.curve_serverkey = protocol.key_pair(secret, "listener").public
        socket.curve_publickey, socket.curve_secretkey = protocol.key_pair(secret, "reader")
        self._socket = socket
        self._events = protocol.watch(socket, zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self._has_answered = False
        socket.connect(f"tcp://{address}")

    def is_broken(self) -> bool:
        return bool(self._events.poll(0))

    def exchange(self, question: bytes, timeout: float) -> list[memoryview]:
        import zmq
        from zmq.utils.monitor import recv_monitor_message

        self._socket.send(question, zmq.NOBLOCK)
        ready, _, _ = zmq.select([self._socket, self._events], [], [], timeout)
        if self._socket in ready:
            self._has_answered = True
            return [frame.buffer for frame in self._socket.recv_multipart(copy=False)]
        if not ready:
            raise TierError(TOO_SLOW)
        if recv_monitor_message(self._events)["event"] == zmq.EVENT_CONNECT_RETRIED:
            raise TierError("nothing listens there. Check the address, and the `listen` setting on that host")
        if self._has_answered:
            raise TierError("it closed the connection")
        raise RefusedError(
            f"it hung up in the handshake. Check that both hosts have the same {protocol.SECRET_VARIABLE}"
        )

    def close(self) -> None:
        self._socket.disable_monitor()
        self._events.close()
        self._socket.close()


def _chunks(keys: Sequence[str]) -> list[Sequence[str]]:
    return [keys[start : start + protocol.MAX_KEYS] for start in range(0, len(keys), protocol.MAX_KEYS)]
