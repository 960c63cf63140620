"""What an operator does to a pool while engines use it: resize, clear and remove."""

import contextlib
import time

import numpy as np

from ...errors import PoolError
from ...settings import format_size
from ..eviction.victims import Victims
from ..index.table import ATTACH_TIMEOUT_SECONDS, CLEARED, MAX_TICK, DamagedTableError, Field, Table, table_bytes
from ..segments.directory import LINKS_NAME, TABLE_NAME, Directory
from ..slots.allocator import Slots
from .records import drop_unneeded_records


def resize(slots: Slots, capacity: int) -> None:
    """Set the capacity and evict down to it. Blocks that are being read go at a later write."""
    table = slots.table
    with table.locked(ATTACH_TIMEOUT_SECONDS):
        least = 2 * table_bytes(table.rows.count)
        if capacity < least:
            raise PoolError(
                f"This pool's table cannot shrink, so its least capacity is {format_size(least)}. To go lower, remove "
                f"the pool with {slots.directory.command('clear --remove')} and create it again."
            )
        table.header[Field.CAPACITY] = capacity
        slots.policy.density.forget_hits()
    evict_to_capacity(slots)


def evict_to_capacity(slots: Slots) -> bool:
    table = slots.table
    for slot, _ in Victims(slots.policy).candidates(MAX_TICK):
        if table.used_bytes <= table.capacity:
            break
        free_slot(slots, slot)
    return table.used_bytes <= table.capacity


def clear(slots: Slots, model: bytes | None = None) -> tuple[int, int]:
    """Free every block, or one model's. Return the bytes that the host got back, and the blocks that readers hold."""
    rows = slots.table.rows
    chosen = (rows.size > 0) & ((rows.is_record == 0) | (rows.key == 0))
    if model is not None:
        chosen &= rows.model == int.from_bytes(model, "little")
    num_bytes = 0
    for slot in np.flatnonzero(chosen).tolist():
        freed = free_slot(slots, slot, model)
        if freed is None and rows.key.item(slot) and not rows.is_record.item(slot):
            slots.unpublish_in_use(slot)
        num_bytes += freed or 0
    drop_unneeded_records(slots)
    if model is None:
        rows.history[:] = 0
        slots.policy.density.forget()
    later_bytes, num_left = finish_clearing(slots, ATTACH_TIMEOUT_SECONDS)
    return num_bytes + later_bytes, num_left


def finish_clearing(slots: Slots, timeout: float) -> tuple[int, int]:
    """Free the slots that readers kept from `clear`. Return their bytes, and how many are still being read."""
    table = slots.table
    num_bytes = 0
    num_left = 0
    if not table.header[Field.ERASING]:
        return num_bytes, num_left
    table.header[Field.ERASING] = 0
    deadline = time.monotonic() + timeout
    for slot in np.flatnonzero(table.rows.priority == CLEARED).tolist():
        table.header[Field.ERASING] = 1  # Only a call that finds nothing leaves it off.
        locked = slots.lock(slot, max(deadline - time.monotonic(), 0))
        if locked is None:
            num_left += table.rows.priority.item(slot) == CLEARED
            continue
        with locked.file:
            if table.rows.priority.item(slot) == CLEARED:
                slots.release(locked)
                num_bytes += locked.file.status.st_blocks * 512
    return num_bytes, num_left


def free_slot(slots: Slots, slot: int, model: bytes | None = None) -> int | None:
    """Release a slot that holds no record and no other model's block.

    Return its bytes, or None if it is in use.
    """
    locked = slots.lock(slot)
    if locked is None:
        return None
    with locked.file:
        rows = slots.table.rows
        if rows.key.item(slot):
            namespace, _ = rows.label_of(slot)
            if rows.is_record.item(slot) or not namespace.startswith(model or b""):
                return 0
        slots.unpublish(locked)
        slots.release(locked, ATTACH_TIMEOUT_SECONDS)
        return locked.file.status.st_blocks * 512


def remove(directory: Directory) -> int:
    """Delete all of a pool's files, and return the bytes that they held.

    A live engine starts it again.
    """
    # A foreign pool, or one of a newer format, raises here and is left alone.
    with contextlib.suppress(FileNotFoundError, DamagedTableError):
        Table.open(directory, capacity=None)
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(directory.names(), key=lambda name: name != TABLE_NAME):
            status = directory.status(name)
            if status and directory.may_delete(name, status):
                sizes[status.st_ino] = status.st_blocks * 512
                directory.remove(name)
    if directory.has_private_links():
        directory.remove(LINKS_NAME)
    return sum(sizes.values())
