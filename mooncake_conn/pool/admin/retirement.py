"""Makes the blocks of a model that no engine serves any more the first to go."""

import contextlib
from collections.abc import Collection

import numpy as np

from ..eviction.policy import pack, positions_of
from ..index.table import BusyError
from ..slots.allocator import Slots
from .records import Record, read_record


def retire(slots: Slots, models: Collection[bytes]) -> None:
    """Demote the blocks of those models that no live engine shares, and drop their records. This scans the table once.

    The blocks stay until their room is needed, and a request for one raises its priority again.
    """
    rows = slots.table.rows
    model_of_row = rows.model.copy()
    for model in models:
        own = np.flatnonzero(model_of_row == np.uint64(int.from_bytes(model, "little")))
        own = own[rows.key[own] != 0]
        is_record = rows.is_record[own] != 0
        record_slots = own[is_record].tolist()
        if any(_is_sharing(read_record(slots, slot)) for slot in record_slots):
            continue
        blocks = own[~is_record]
        rows.priority[blocks] = pack(0, np.ones_like(blocks), positions_of(rows.priority[blocks]))
        for slot in record_slots:
            _drop_record(slots, slot, model)


def _is_sharing(record: Record | None) -> bool:
    return record is not None and record.is_live and not record.engine.get("problem")


def _drop_record(slots: Slots, slot: int, model: bytes) -> None:
    locked = slots.lock(slot)
    if locked is None:
        return
    with locked.file, contextlib.suppress(BusyError):
        rows = slots.table.rows
        namespace, _ = rows.label_of(slot)
        if rows.is_record.item(slot) and namespace.startswith(model):
            slots.unpublish(locked)
            slots.release(locked, timeout=0)  # If that fails, the slot is the next victim.
