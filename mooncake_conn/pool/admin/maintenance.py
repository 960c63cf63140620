"""What an operator does to a pool while engines use it: resize, clear and remove. Expiry frees blocks likewise."""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import PoolError
from ...settings import format_size
from ..eviction.victims import Victims
from ..index.table import (
    ATTACH_TIMEOUT_SECONDS,
    CLEARED,
    MAX_TICK,
    DamagedTableError,
    Field,
    Integers,
    Table,
    table_bytes,
)
from ..segments.directory import LINKS_NAME, TABLE_NAME, Directory
from ..slots.allocator import MAX_OPEN_SLOTS, Slots
from .records import drop_unneeded_records

SWEEP_SECONDS = 5
RETRY_SECONDS = 0.005

Choice = Callable[[Integers | slice], NDArray[np.bool_]]
"""Says which of some slots are to be freed. It is asked again once they are locked."""


@dataclass
class Freed:
    num_blocks: int = 0
    num_bytes: int = 0  # What the host got back.
    num_held: int = 0  # The slots that a reader or a writer has kept.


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
    rows = table.rows
    for slot, _ in Victims(slots.policy).candidates(MAX_TICK):
        if table.used_bytes <= table.capacity:
            break
        _free(slots, [slot], lambda among: (rows.is_record[among] == 0) | (rows.key[among] == 0), Freed(), shrinks=True)
    return table.used_bytes <= table.capacity


def clear(slots: Slots, model: bytes | None = None, owner: int | None = None) -> Freed:
    """Free every block, or one model's, or one owner's. Those that are being read miss at once, and go later."""
    rows = slots.table.rows

    def is_chosen(among: Integers | slice) -> NDArray[np.bool_]:
        is_published = rows.key[among] != 0
        is_block = rows.hash_bytes[among] != 0
        if model is None and owner is None:
            is_blank = ~is_block & (rows.is_record[among] == 0)
            return np.asarray(is_block | (~is_published & ~(is_blank & slots.table.is_held)))
        is_own = rows.owner[among] == owner if model is None else rows.model[among] == int.from_bytes(model, "little")
        # An unpublished slot may still have the bytes of the block that it held before its label's.
        return np.asarray(is_block & (is_own | ~is_published))

    freed = Freed()
    busy = _free(slots, _find(slots, is_chosen), is_chosen, freed)
    deadline = time.monotonic() + ATTACH_TIMEOUT_SECONDS
    while busy and time.monotonic() < deadline:
        for slot in busy:
            if rows.key.item(slot) and is_chosen(slice(slot, slot + 1)).item():
                slots.unpublish_in_use(slot)
                freed.num_blocks += 1
        time.sleep(RETRY_SECONDS)
        busy = _free(slots, busy, is_chosen, freed)
    freed.num_held = len(busy)
    drop_unneeded_records(slots)
    if model is None and owner is None:
        rows.history[:] = 0
        slots.policy.density.forget()
        slots.policy.tenants.forget()
    return freed


def finish_clearing(slots: Slots) -> None:
    """Free the slots that readers have kept from `clear`."""
    table = slots.table

    def is_cleared(among: Integers | slice) -> NDArray[np.bool_]:
        return np.asarray(table.rows.priority[among] == CLEARED)

    if table.header[Field.ERASING]:
        table.header[Field.ERASING] = 0
        cleared = _find(slots, is_cleared)
        if cleared:
            table.header[Field.ERASING] = 1  # Only a call that finds nothing leaves it off.
            _free(slots, cleared, is_cleared, Freed())


def expire_if_due(slots: Slots) -> int:
    """Free the blocks that have not been used for the pool's ttl, and count them. One process does so for all."""
    table = slots.table
    now = time.time()
    if not table.ttl or 0 <= now - table.header[Field.SWEPT_AT] < min(table.ttl, SWEEP_SECONDS):
        return 0
    table.header[Field.SWEPT_AT] = int(now)
    rows = table.rows
    last_expired = now - table.ttl

    def is_expired(among: Integers | slice) -> NDArray[np.bool_]:
        return np.asarray((rows.hash_bytes[among] != 0) & (rows.used[among] <= last_expired))

    freed = Freed()
    _free(slots, _find(slots, is_expired), is_expired, freed)
    table.header[Field.EXPIRATIONS] += freed.num_blocks
    return freed.num_blocks


def _find(slots: Slots, is_chosen: Choice) -> list[int]:
    """Return the chosen slots, with those of one size together."""
    (found,) = is_chosen(slice(None)).nonzero()
    sizes = slots.table.rows.size[found]
    return list(found[sizes > 0][np.argsort(sizes[sizes > 0], kind="stable")].tolist())


def _free(slots: Slots, candidates: list[int], is_chosen: Choice, freed: Freed, *, shrinks: bool = False) -> list[int]:
    """Release slots, or zero them if a holder pays for them. Return those that are in use.

    It works in batches. A system call for each slot would wait for the GIL each time, in an engine that is busy.
    """
    rows = slots.table.rows
    busy = []
    for start in range(0, len(candidates), MAX_OPEN_SLOTS):
        batch = np.array(candidates[start : start + MAX_OPEN_SLOTS])
        batch = batch[is_chosen(batch) & (rows.size[batch] > 0)]
        if not len(batch):
            continue
        with contextlib.ExitStack() as files:
            found = slots.lock_all(batch.tolist(), files)
            is_wanted = (is_chosen(batch) & (rows.size[batch] > 0)).tolist()
            wanted = dict(itertools.compress(found.items(), is_wanted))
            busy += [slot for slot, locked in wanted.items() if not locked]
            chosen = list(filter(None, wanted.values()))
            if chosen:
                freed.num_blocks += sum(rows.key.item(locked.slot) != 0 for locked in chosen)
                slots.unpublish(*chosen)
                if slots.table.is_held and not shrinks:
                    for locked in chosen:
                        slots.zero(locked)
                else:
                    freed.num_bytes += slots.release(*chosen, timeout=ATTACH_TIMEOUT_SECONDS)
    return busy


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
