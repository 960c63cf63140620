"""The life of a charged slot: locked, published under a block's name, and recycled or released.

A slot's row and its bytes change only under the exclusive lock of its file. Every step leaves a
state that the next process can pick up, since the process may die after any of them.
"""

import contextlib
import functools
import os
from typing import NamedTuple

import numpy as np

from ...errors import FaultLog
from ..eviction.policy import Policy
from ..eviction.victims import Victims
from ..index.table import CLEARED, LOCK_TIMEOUT_SECONDS, Field, Keys, Table
from ..segments import syscalls
from ..segments.directory import (
    BLOCK_NAME,
    DRAFT_NAME,
    SLOT_NAME,
    TABLE_NAME,
    Directory,
    UntrustedFileError,
    block_name,
    slot_name,
)
from ..segments.file import File
from ..segments.mapping import drop_kept_mappings, map_file
from .growth import Growth

MAX_OPEN_SLOTS = 64  # By one thread.
MAX_RECORD_RESERVE_BYTES = 256 << 10


class LockedSlot(NamedTuple):
    """An unpublished slot and its file, locked exclusively."""

    slot: int
    file: File
    is_new: bool = False  # Nothing has touched its pages.


class Slots:
    """Changes the slots of one table.

    To unindex a block is to clear its row. To unpublish it is to clear its row and delete its name.
    """

    def __init__(self, directory: Directory, table: Table, faults: FaultLog) -> None:
        self.directory = directory
        self.table = table
        self.faults = faults
        self.policy = Policy(table)
        self.victims = functools.cache(functools.partial(Victims, self.policy))  # By their size, or 0 for any.
        self.growth = Growth(directory, table, faults)
        self.name_prefix = slot_name(table.generation, 0).removesuffix("0")

    def name_of(self, slot: int) -> str:
        return f"{self.name_prefix}{slot:x}"

    def block_budget(self) -> int:
        """Return the bytes that blocks may fill.

        The rest lets an engine join a full pool without evicting.
        """
        return self.table.capacity - min(self.table.capacity // 64, MAX_RECORD_RESERVE_BYTES)

    def can_hold(self, num_bytes: int) -> bool:
        """Return whether slots of this total size would fit beside the table in an empty pool."""
        return self.table.bookkeeping_bytes + num_bytes <= self.block_budget()

    def lock(self, slot: int, timeout: float = 0) -> LockedSlot | None:
        """Lock a charged slot, unless it is in use. Its file is created if it is missing."""
        try:
            file = self.directory.open(self.name_of(slot), create=True)
        except UntrustedFileError as error:
            self.faults.warn("untrusted", str(error))
            return None
        except FileNotFoundError:
            return None  # Another process has just released it.
        try:
            if file.try_lock(exclusive=True, timeout=timeout) and file.status.st_nlink:
                if self.table.rows.size.item(slot):
                    return LockedSlot(slot, file)
                # The slot is not charged, so its file must not exist.
                self.unpublish(LockedSlot(slot, file))
                os.ftruncate(file.fd, 0)
                self.directory.unlink(self.name_of(slot))
        except BaseException:
            file.close()
            raise
        file.close()
        return None

    def lock_all(self, slots: list[int], files: contextlib.ExitStack) -> dict[int, LockedSlot | None]:
        """Lock charged slots, with None for each that is in use. Those of the first one's size cost one call in all."""
        slots = list(dict.fromkeys(slots))
        size = max(self.table.rows.size.item(slots[0]), 1)
        opened = syscalls.lock_slots(self.directory, list(map(self.name_of, slots)), size, files)
        found = {}
        for slot, file in zip(slots, opened, strict=True):
            found[slot] = locked = LockedSlot(slot, file) if file else self.lock(slot)
            if locked and not file:
                files.enter_context(locked.file)
        return found

    def unpublish(self, *locked_slots: LockedSlot) -> None:
        """Clear the rows of locked slots, and then delete the names of their blocks."""
        rows = self.table.rows
        rows.unindex(np.array([locked.slot for locked in locked_slots], np.int64))
        if any(rows.is_record.item(locked.slot) for locked in locked_slots):
            self.table.header[Field.RECORD_CHANGES] += 1
        named = [locked for locked in locked_slots if rows.hash_bytes.item(locked.slot)]
        names = [block_name(*rows.label_of(locked.slot)) for locked in named]
        syscalls.unlink_names(self.directory, names, [locked.file for locked in named])

    def release(self, *locked_slots: LockedSlot, timeout: float = LOCK_TIMEOUT_SECONDS) -> int:
        """Give the memory of unpublished slots back to the host, and return how much that was."""
        files = [locked.file for locked in locked_slots]
        num_bytes = syscalls.truncate(files)
        with self.table.locked(timeout):
            for locked in locked_slots:
                self.table.uncharge(locked.slot)
        syscalls.unlink_names(self.directory, [self.name_of(locked.slot) for locked in locked_slots], files)
        syscalls.close_files(files)
        return num_bytes

    def zero(self, locked: LockedSlot) -> None:
        """Erase an unpublished slot, and keep its memory in the cgroup that pays for it."""
        size = locked.file.status.st_size
        if size and locked.file.is_allocated(size):
            map_file(locked.file, size).fill(0)
        else:
            os.ftruncate(locked.file.fd, 0)
        self.table.rows.label(locked.slot, b"", b"")

    def publish_leading(
        self, locked_slots: list[LockedSlot], names: list[str], keys: Keys, priorities: list[int], tick: int
    ) -> int:
        """Publish written slots up to the first whose name cannot simply be linked, and return their number."""
        count = syscalls.link_names(self.directory, [self.name_of(locked.slot) for locked in locked_slots], names)
        slots = [locked.slot for locked in locked_slots[:count]]
        rows = self.table.rows
        chosen = np.array(slots, np.intp)
        rows.priority[chosen] = priorities[:count]
        rows.tick[chosen] = tick
        rows.publish_all(slots, keys[:count])
        return count

    def publish(self, locked: LockedSlot, name: str, key: Keys, priority: int, tick: int) -> bool:
        """Link a written slot under its block's name.

        If another process was first, return False, and the slot stays free.
        """
        is_first = self._link(locked, name, key)
        rows = self.table.rows
        if is_first:
            rows.priority[locked.slot] = priority
            rows.tick[locked.slot] = tick
            rows.publish(locked.slot, key.item())
        else:
            # Reuse this slot first; otherwise each lost race evicts one more block.
            rows.unindex(locked.slot)
            self.victims(rows.size.item(locked.slot) if self.table.is_held else 0).put_first(locked.slot)
        return is_first

    def unindex(self, key: Keys) -> bool:
        """Clear every row that lists a key, and return whether there was one."""
        if not key.item():
            return False  # Zero would match every free row.
        rows = self.table.rows
        found = False
        while True:
            slot = rows.find(key).item()
            if slot < 0:
                return found
            rows.unindex(slot)
            found = True

    def unindex_if_unnamed(self, name: str, key: Keys) -> bool:
        """Clear the rows of a block whose name is gone, and return whether there was one."""
        if self.table.rows.find(key).item() < 0:
            return False
        if self.directory.is_trusted(name):
            return False  # It was published after the caller missed it.
        if not self.unindex(key):
            return False
        drop_kept_mappings()  # Its file may be deleted too.
        return True

    def unpublish_in_use(self, slot: int) -> None:
        """Unpublish a block that someone is reading. `finish_clearing` frees its slot later."""
        rows = self.table.rows
        name = block_name(*rows.label_of(slot))
        rows.unindex(slot)
        rows.priority[slot] = CLEARED
        self.table.header[Field.ERASING] = 1
        self.directory.unlink(name)

    def sweep(self) -> None:
        """Delete what the budget does not count: the slots of other tables, and names that lead to no slot."""
        inodes = self.directory.inodes()
        own_prefix = self.name_prefix
        counted = {inode for name, inode in inodes.items() if name == TABLE_NAME or name.startswith(own_prefix)}
        suspects = [name for name, inode in inodes.items() if inode not in counted]
        # Slots go first: deleting one leaves its block's name with a single link.
        for name in sorted(suspects, key=lambda name: not name.startswith("slot.")):
            status = self.directory.status(name)
            if status and self.directory.may_delete(name, status):
                if not self.table.is_current():
                    return
                is_orphan = BLOCK_NAME.fullmatch(name) and status.st_nlink == 1
                if is_orphan or SLOT_NAME.fullmatch(name) or DRAFT_NAME.fullmatch(name):
                    self.directory.remove(name)

    def _link(self, locked: LockedSlot, name: str, key: Keys) -> bool:
        """Give a slot its block's name, and return False if another process was first."""
        try:
            self.directory.link(self.name_of(locked.slot), name)
        except FileExistsError:
            if self._is_taken(name, key):
                return False
            self.directory.unlink(name)
            try:
                self.directory.link(self.name_of(locked.slot), name)
            except FileExistsError:
                return False
        return True

    def _is_taken(self, name: str, key: Keys) -> bool:
        """Return whether an existing name is a block that is or will be published, not a leftover."""
        try:
            with self.directory.open(name) as file:
                return not file.try_lock(exclusive=False) or self.table.rows.find(key).item() >= 0
        except FileNotFoundError:
            return False
