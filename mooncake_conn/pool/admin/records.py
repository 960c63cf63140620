"""Records say whose blocks are in the pool, and which engines are attached.

A record lives in a slot, so it is charged like a block. An engine holds its record's lock: liveness
comes from that lock, never from a process id, which means nothing in another container.
"""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import cbor2
import numpy as np

from ...identity import MAX_FACTS_BYTES, MODEL_DIGEST_BYTES, Fixes
from ..index.table import BusyError, Field, namespace_key
from ..segments import segment
from ..segments.file import File
from ..segments.mapping import map_slot
from ..slots.allocator import Slots
from ..slots.room import Room, Writer

MAX_RECORD_BYTES = 2 * MAX_FACTS_BYTES


@dataclass(frozen=True)
class Record:
    """Another process wrote these values: check their types before use, and escape them before printing."""

    namespace: bytes
    facts: object
    engine: dict[str, Any]  # Empty unless an engine wrote the record.
    is_live: bool = False

    @property
    def model(self) -> bytes:
        return self.namespace[:MODEL_DIGEST_BYTES]

    @property
    def fixes(self) -> Fixes:
        """How to change each fact, in the engine's own options."""
        fixes = self.engine.get("fixes")
        return fixes if isinstance(fixes, dict) else {}

    @property
    def engine_name(self) -> str:
        """What an operator knows the engine by: its port, if it has one."""
        port = self.engine.get("port")
        rank = self.engine.get("dp_rank")
        name = f"pid {self.engine.get('pid')}" if port is None else f"port {port}"
        if rank is not None:
            name += f" rank {rank}"
        return f"{name} on {self.engine.get('host')}"


def write_record(slots: Slots, record: Record) -> File | None:
    """Store a record if there is room. It counts as live until the returned file is closed."""
    slots.table.check_rows()
    drop_unneeded_records(slots)
    return store_record(slots, record.namespace, cbor2.dumps({"facts": record.facts, "engine": record.engine}))


def store_record(slots: Slots, namespace: bytes, content: bytes) -> File | None:
    """Publish a payload in a slot that is never evicted, and return its file, locked exclusively."""
    table = slots.table
    with contextlib.ExitStack() as files:
        size = segment.slot_bytes(len(content))
        for slot, file, _ in Room(slots, table.header[Field.CLOCK] + 1, Writer.RECORD).acquire([size], files):
            table.rows.label(slot, namespace, b"")
            table.rows.tick[slot] = 0  # A tick from the future would advance the clock.
            memory = map_slot(file)
            key = segment.key_of(namespace, b"")
            segment.begin(memory, key, len(content)).data[:] = content
            segment.seal(memory, key)
            table.rows.publish(slot, int(namespace_key(namespace)))
            table.header[Field.RECORD_CHANGES] += 1
            files.pop_all()
            return file
    return None


def has_record(slots: Slots, namespace: bytes) -> bool:
    return bool(slots.table.rows.find(np.array([namespace_key(namespace)])).item() >= 0)


def read_records(slots: Slots) -> list[Record]:
    records = [read_record(slots, slot) for slot in record_slots(slots)]
    return [record for record in records if record]


def read_record(slots: Slots, slot: int) -> Record | None:
    """Return a slot's record, or None if it is not intact.

    A live engine holds the lock, so this reads without it. The checksum catches a record that is
    being replaced.
    """
    namespace, _ = slots.table.rows.label_of(slot)
    try:
        with slots.directory.open(slots.name_of(slot)) as file:
            is_live = not file.try_lock(exclusive=False)
            content = os.pread(file.fd, min(file.status.st_size, segment.slot_bytes(MAX_RECORD_BYTES)), 0)
    except FileNotFoundError:
        return None
    key = segment.key_of(namespace, b"")
    payload = segment.payload_of(np.frombuffer(content, np.uint8), key, verify=True)
    try:
        fields = None if payload is None else cbor2.loads(payload.tobytes())
    except Exception:  # The decoders of CBOR's tags raise errors of many kinds.
        return None
    match fields:
        case {"facts": facts, "engine": dict(engine)}:
            return Record(namespace, facts, engine, is_live and bool(engine))
    return None


def drop_unneeded_records(slots: Slots) -> None:
    """Of the records that no process holds, keep one for each namespace whose model still has blocks."""
    rows = slots.table.rows
    listed = record_slots(slots)
    has_blocks = np.isin(rows.model[listed], rows.model[rows.blocks()])
    kept = set()
    for slot, is_needed in zip(listed, has_blocks.tolist(), strict=True):
        namespace, _ = rows.label_of(slot)
        if is_needed and namespace not in kept:
            kept.add(namespace)
            continue
        locked = slots.lock(slot)
        if locked is None:
            continue
        with locked.file, contextlib.suppress(BusyError):
            current_namespace, _ = rows.label_of(slot)
            if rows.is_record.item(slot) and current_namespace == namespace:
                slots.unpublish(locked)
                slots.release(locked, timeout=0)  # If that fails, the slot is the next victim.


def record_slots(slots: Slots) -> list[int]:
    rows = slots.table.rows
    marked = np.flatnonzero(rows.is_record != 0)
    return list(marked[rows.key[marked] != 0].tolist())
