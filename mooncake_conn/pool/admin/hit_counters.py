"""Counts the tokens that a model's engines asked for and got, in all and over their last requests.

The counters live in a record's slot, after the trailer. So they count against the capacity, and go with the model's
last block and engine. They are written without a lock, and a race can lose an update.
"""

import os
from collections import defaultdict
from dataclasses import dataclass

import cbor2
import numpy as np

from ...identity import MODEL_DIGEST_BYTES
from ..index.table import namespace_key
from ..segments import segment
from ..segments.file import File
from ..segments.mapping import map_file
from ..slots.allocator import Slots
from .records import record_slots, store_record

NUM_BATCHES = 20
BATCH_REQUESTS = 50

_NAMESPACE_ENDING = b"tally\0\0\0"
_OFFSET = 256
_COUNTS = np.dtype([("requests", "<i8"), ("asked", "<i8"), ("hit", "<i8")])
_NUM_BYTES = (1 + NUM_BATCHES) * _COUNTS.itemsize  # The totals, and then a ring of batches.


@dataclass
class Counts:
    num_requests: int = 0
    asked_tokens: int = 0
    hit_tokens: int = 0

    @property
    def hit_rate(self) -> float | None:
        # A hit is counted when its load ends, which can be after its request has left the ring.
        return min(self.hit_tokens / self.asked_tokens, 1.0) if self.asked_tokens else None


@dataclass
class HitCounts:
    total: Counts
    recent: Counts


class HitCounters:
    """An engine's hold on its model's counters. The shared lock keeps the slot from being reused."""

    def __init__(self, file: File) -> None:
        self._file = file
        counts = map_file(file, file.status.st_size)[_OFFSET : _OFFSET + _NUM_BYTES].view(_COUNTS)
        self._counts = counts
        self._requests = counts["requests"]

    @classmethod
    def open(cls, slots: Slots, model: bytes) -> "HitCounters | None":
        """Return the model's counters, which are created if there is room."""
        namespace = model + _NAMESPACE_ENDING
        file = _hold(slots, namespace)
        if file is None:
            created = store_record(slots, namespace, cbor2.dumps("tally"))
            if created:
                created.close()
                file = _hold(slots, namespace)
        if file is None:
            return None
        try:
            return cls(file)
        except BaseException:
            file.close()
            raise

    def add(self, counts: Counts) -> None:
        self._file.status = os.fstat(self._file.fd)
        if not self._file.is_allocated(_OFFSET + _NUM_BYTES):
            return
        self._requests[0] += counts.num_requests
        number = self._requests.item(0) - 1  # Of the latest request.
        batch = 1 + number // BATCH_REQUESTS % NUM_BATCHES
        if counts.num_requests and number % BATCH_REQUESTS == 0:
            self._counts[batch] = 0
        self._requests[batch] += counts.num_requests
        for row in (0, batch):
            self._counts["asked"][row] += counts.asked_tokens
            self._counts["hit"][row] += counts.hit_tokens

    def close(self) -> None:
        self._file.close()


def read_hit_counts(slots: Slots) -> dict[bytes, HitCounts]:
    """Return each model's counts. Engines that start together may have made counters each, so those are summed."""
    found = defaultdict(list)
    for slot in record_slots(slots):
        namespace, _ = slots.table.rows.label_of(slot)
        file = _hold_slot(slots, slot, namespace) if namespace.endswith(_NAMESPACE_ENDING) else None
        if file:
            with file:
                stored = os.pread(file.fd, _NUM_BYTES, _OFFSET).ljust(_NUM_BYTES, b"\0")
            found[namespace[:MODEL_DIGEST_BYTES]].append(np.frombuffer(stored, "<i8").reshape(1 + NUM_BATCHES, -1))
    totals = {}
    for model, copies in found.items():
        counts = np.sum(copies, axis=0)
        total = counts[0].clip(0).tolist()
        recent = counts[1:].sum(axis=0).clip(0).tolist()
        totals[model] = HitCounts(Counts(*total), Counts(*recent))
    return totals


def _hold(slots: Slots, namespace: bytes) -> File | None:
    slot = slots.table.rows.find(np.array([namespace_key(namespace)])).item()
    return _hold_slot(slots, slot, namespace) if slot >= 0 else None


def _hold_slot(slots: Slots, slot: int, namespace: bytes) -> File | None:
    """Open a slot with a shared lock, if it still holds these counters. Adding to any other would damage a block."""
    try:
        file = slots.directory.open(slots.name_of(slot))
    except FileNotFoundError:
        return None
    try:
        key = segment.key_of(namespace, b"")
        is_locked = file.try_lock(exclusive=False) and file.is_allocated(_OFFSET + _NUM_BYTES)
        if is_locked and os.pread(file.fd, len(key), 0) == key:
            return file
    except BaseException:
        file.close()
        raise
    file.close()
    return None
