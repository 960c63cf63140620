"""The live engines that were surely meant to share with this one, and do not."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..identity import have_same_engine_kind
from ..pool.admin.records import Record, has_record, read_record, read_records, record_slots
from ..pool.index.table import Field, Table
from ..pool.segments.directory import TABLE_NAME, Directory, list_pools
from ..pool.slots.allocator import Slots
from ..pool.store import Store

RECHECK_SECONDS = 1.0


def has_drifted(ours: Record, theirs: Record) -> bool:
    """Return whether another engine has our weights or our name, and yet another identity."""
    if theirs.model == ours.model or not isinstance(ours.facts, Mapping) or not isinstance(theirs.facts, Mapping):
        return False
    if not have_same_engine_kind(ours.facts, theirs.facts):
        return False
    has_our_weights = theirs.facts.get("weights") == ours.facts.get("weights")
    return has_our_weights or theirs.engine.get("model") == ours.engine.get("model")


class DriftMonitor:
    """Counts the engines that have drifted from one. Only a change of the records makes it read the table."""

    def __init__(self, ours: Record) -> None:
        self._ours = ours
        self._version: tuple[int, int] | None = None
        self._drifted_slots: list[int] = []
        self._recheck_after = 0.0

    def count(self, slots: Slots) -> int:
        version = (slots.table.generation, slots.table.header[Field.RECORD_CHANGES])
        if version != self._version:
            suspects = record_slots(slots)
        elif time.monotonic() >= self._recheck_after:
            suspects = self._drifted_slots  # An engine that ends changes no record.
        else:
            return len(self._drifted_slots)
        self._drifted_slots = [slot for slot in suspects if self._is_drifted(read_record(slots, slot))]
        self._version = version
        self._recheck_after = time.monotonic() + RECHECK_SECONDS
        return len(self._drifted_slots)

    def _is_drifted(self, record: Record | None) -> bool:
        return record is not None and is_sharing(record) and has_drifted(self._ours, record)


def is_sharing(record: Record) -> bool:
    return record.is_live and not record.engine.get("problem")


def pools_with_twins(store: Store, ours: Record) -> Iterator[str]:
    """Yield the folder's other pools that have a live engine of our identity. This waits for no lock."""
    for name in list_pools(store.settings.directory):
        if name == store.settings.pool:
            continue
        directory = Directory(replace(store.settings, pool=name))
        # A pool that is another user's, damaged or of a later format is none of our business.
        with contextlib.suppress(OSError), directory.open(TABLE_NAME) as file:
            slots = Slots(directory, Table(directory, file, checks_rows=False), store.faults)
            records = read_records(slots) if has_record(slots, ours.namespace) else []
            if any(is_sharing(record) and record.model == ours.model for record in records):
                yield name
