"""Counts the tokens that a model's engines asked for and got: in all, over their last requests, and by tenant.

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
_TENANTS_OFFSET = 1024
_NUM_TENANTS = 96  # All that fit in the page.
_TENANT = np.dtype([("owner", "<i8"), ("weight", "<i8"), ("asked", "<i8"), ("hit", "<i8")])
_END = _TENANTS_OFFSET + _NUM_TENANTS * _TENANT.itemsize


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
    by_owner: dict[int, Counts]


class HitCounters:
    """An engine's hold on its model's counters. The shared lock keeps the slot from being reused."""

    def __init__(self, file: File) -> None:
        self._file = file
        memory = map_file(file, file.status.st_size)
        self._tenants = memory[_TENANTS_OFFSET:_END].view(_TENANT)
        counts = memory[_OFFSET : _OFFSET + _NUM_BYTES].view(_COUNTS)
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

    def add(self, counts: Counts, owner: int) -> None:
        self._file.status = os.fstat(self._file.fd)
        if not self._file.is_allocated(_END):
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
        self._add_for_tenant(counts, owner)

    def _add_for_tenant(self, counts: Counts, owner: int) -> None:
        """A newcomer replaces the lightest tenant and inherits its weight, so those that ask the most stay."""
        tenants = self._tenants
        place = int((tenants["owner"] == owner).argmax())
        if tenants["owner"].item(place) != owner:
            place = int(tenants["weight"].argmin())
            tenants[place] = owner, tenants["weight"].item(place), 0, 0
        for name, amount in (
            ("weight", counts.asked_tokens),
            ("asked", counts.asked_tokens),
            ("hit", counts.hit_tokens),
        ):
            tenants[name][place] += amount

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
                found[namespace[:MODEL_DIGEST_BYTES]].append(os.pread(file.fd, _END, 0).ljust(_END, b"\0"))
    return {model: _sum_counts(copies) for model, copies in found.items()}


def _sum_counts(copies: list[bytes]) -> HitCounts:
    counts = np.sum([np.frombuffer(each, "<i8", _NUM_BYTES // 8, _OFFSET) for each in copies], axis=0)
    counts = counts.reshape(1 + NUM_BATCHES, -1)
    by_owner: dict[int, Counts] = defaultdict(Counts)
    for owner, _, asked, hit in np.frombuffer(b"".join(each[_TENANTS_OFFSET:] for each in copies), _TENANT).tolist():
        by_owner[owner].asked_tokens += max(asked, 0)
        by_owner[owner].hit_tokens += max(hit, 0)
    return HitCounts(Counts(*counts[0].clip(0).tolist()), Counts(*counts[1:].sum(axis=0).clip(0).tolist()), by_owner)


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
        is_locked = file.try_lock(exclusive=False) and file.is_allocated(_END)
        if is_locked and os.pread(file.fd, len(key), 0) == key:
            return file
    except BaseException:
        file.close()
        raise
    file.close()
    return None
