"""Serves the pool to peers. If several movers of one pool have `listen`, the one that holds a lock serves."""

import contextlib
import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from ....counters import Counters
from ....errors import FaultLog, logger, printable
from ....identity import Fixes, differences, encode_facts
from ....pool.admin.records import read_records
from ....pool.segments.directory import LINKS_NAME, TABLE_NAME
from ....pool.segments.file import File
from ....pool.store import Store
from ....settings import Address
from ... import blocks, locks
from ...base import Context, describe
from . import protocol
from .protocol import Message, MessageError

CHECK_SECONDS = 0.5
QUIET_BIND_FAILURES = 4  # The last listener may not have let go of the port yet.


class _Identity(NamedTuple):
    facts: Mapping[str, object]
    fixes: Fixes


class PeerServer:
    def __init__(self, address: Address, store: Store, context: Context, counters: Counters, label: str) -> None:
        self._address = address
        self._store = store
        self._context = context
        self._counters = counters
        self._label = label
        self._secret = protocol.read_secret(address)
        self._faults = FaultLog()
        self._identities: dict[bytes, _Identity] = {}  # By the digest of their facts.

    def run(self) -> None:
        num_failures = 0
        while True:
            try:
                with self._store.directory.open(TABLE_NAME) as table:
                    if locks.try_lock(table, locks.LISTENER_BYTE):
                        self._serve(table)
                        num_failures = 0
            except FileNotFoundError:
                pass
            except (OSError, zmq.ZMQError) as error:
                num_failures += 1
                if num_failures > QUIET_BIND_FAILURES:
                    self._faults.warn(
                        "bind",
                        f"Cannot listen on {self._address}, so peers miss this host's blocks: {describe(error)}. "
                        "Give `listen` an address of this host, with a port that no other pool or program uses.",
                    )
            time.sleep(CHECK_SECONDS)

    def _serve(self, table: File) -> None:
        """Answer peers until the pool is replaced, which makes the lock on its table meaningless."""
        resolved = protocol.resolve(self._address)
        with contextlib.ExitStack() as sockets:
            gate = sockets.enter_context(protocol.new_socket(zmq.REP, "", protocol.MAX_MESSAGE_BYTES))
            gate.bind("inproc://zeromq.zap.01")  # Here libzmq asks whether to admit a key.
            socket = sockets.enter_context(protocol.new_socket(zmq.ROUTER, resolved.host, protocol.MAX_MESSAGE_BYTES))
            socket.curve_server = True
            socket.curve_secretkey = protocol.key_pair(self._secret, "listener").private
            socket.zap_domain = b"mooncake-conn"
            failures = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            events = sockets.enter_context(protocol.watch(socket, failures))
            sockets.callback(socket.disable_monitor)
            socket.bind(f"tcp://{resolved}")
            logger.info("Serving pool %r to peers on %s.", self._store.settings.pool, self._address)
            while self._store.directory.is_named(TABLE_NAME, table):
                self._read_identities()
                check_at = time.monotonic() + CHECK_SECONDS
                while time.monotonic() < check_at:
                    timeout = max(0.0, check_at - time.monotonic())
                    ready, _, _ = zmq.select([gate, socket, events], [], [], timeout)
                    if gate in ready:
                        self._admit(gate)
                    if events in ready:
                        recv_monitor_message(events)
                        self._refuse("secret", "A connection", f"it lacks this host's {protocol.SECRET_VARIABLE}")
                    if socket in ready:
                        route, question, *_ = socket.recv_multipart(copy=False)
                        reply = self.answer(question.bytes, printable(question.get("Peer-Address")))
                        socket.send_multipart([route, *reply], copy=False)

    def _admit(self, gate: "zmq.Socket[bytes]") -> None:
        version, request, *_, key = gate.recv_multipart()
        is_known = key == z85.decode(protocol.key_pair(self._secret, "reader").public)
        gate.send_multipart([version, request, b"200" if is_known else b"400", b"", b"", b""])

    def answer(self, frame: bytes, sender: str) -> list[Any]:
        """Return the frames of the reply to whatever an admitted peer sent."""
        try:
            message = protocol.decode(frame)
            if message.kind == "hello":
                return [self._greet(message, sender).encode()]
            if message.kind not in ("contains", "load"):
                raise MessageError("the message is of an unknown kind")
        except MessageError as error:
            self._refuse(type(error).__name__, f"Peer {sender}", str(error))
            return [Message("refused").encode()]
        if message.identity not in self._identities:
            return [Message("refused").encode()]  # Its next hello brings the reason to both logs.
        if message.kind == "contains":
            flags = bytes(self._store.directory.exists(f"{LINKS_NAME}/{key}") for key in message.keys)
            return [Message("ok", data=flags).encode()]
        return self._load(message.keys)

    def _load(self, keys: Sequence[str]) -> list[bytes]:
        flags = bytearray(len(keys))
        frames = []
        num_bytes = 0
        for index, key in enumerate(keys):
            namespace, block_hash = map(bytes.fromhex, key.split("."))
            with blocks.lend(self._store, blocks.Name(namespace, block_hash)) as stored:
                if stored is not None and len(stored) <= protocol.MAX_BLOCK_BYTES:
                    frames.append(bytes(stored))  # libzmq sends later, when the slot may hold another block.
                    flags[index] = 1
                    num_bytes += len(stored)
            if num_bytes >= protocol.MAX_REPLY_BYTES:
                break
        self._counters.add("tier_served_blocks", len(frames), self._label)
        self._counters.add("tier_served_bytes", num_bytes, self._label)
        return [Message("ok", data=bytes(flags)).encode(), *frames]

    def _greet(self, hello: Message, sender: str) -> Message:
        self._read_identities()
        if hello.identity in self._identities:
            return Message("ok")
        theirs = protocol.decode_facts(hello.data)
        if not theirs:
            return Message("refused")  # A probe, which has no identity.
        nearest = min(
            self._identities.values(),
            key=lambda ours: len(differences(ours.facts, theirs, ours.fixes)),
            default=_Identity({}, self._context.fixes),
        )
        reason = protocol.explain_mismatch(nearest.facts, theirs, nearest.fixes)
        # A training loop has new weights at every step, and those get one warning.
        differing = [each.fact for each in differences(nearest.facts, theirs, nearest.fixes)]
        kind = "weights" if differing == ["weights"] else f"identity {hello.identity[:1].hex()}"
        self._refuse(kind, f"Peer {sender}", reason)
        return Message("refused", data=encode_facts(nearest.facts))

    def _read_identities(self) -> None:
        """List the models that peers may ask for: this engine's, and every other one that has a record in the pool."""
        known = [_Identity(self._context.facts or {}, self._context.fixes)]
        with contextlib.suppress(OSError):
            for record in read_records(self._store.attach()):
                if isinstance(record.facts, dict):
                    known.append(_Identity(record.facts, record.fixes))
        self._identities = {hashlib.sha256(encode_facts(each.facts)).digest(): each for each in known if each.facts}

    def _refuse(self, kind: str, who: str, reason: str) -> None:
        self._counters.add("tier_refusals", 1, self._label)
        self._faults.warn(kind, f"{who} was refused on {self._address}, and gets no blocks: {reason}.")
