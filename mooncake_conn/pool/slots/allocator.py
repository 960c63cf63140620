"""The life of a slot: charged, locked, published under a block's name, and recycled or released.

A slot's row and its bytes change only under the exclusive lock of its file. Every step leaves a
state that the next process can pick up, since the process may die after any of them.
"""

import contextlib
import errno
import itertools
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import FaultLog
from ...settings import format_size
from ..eviction.policy import Policy
from ..eviction.victims import Candidate, Victims
from ..index import doubling
from ..index.table import CLEARED, LOCK_TIMEOUT_SECONDS, NO_OWNER, ROW, BusyError, Field, Keys, Table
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
from ..segments.limits import tightest_limit
from ..segments.mapping import drop_kept_mappings

LOCK_RETRY_SECONDS = 1.0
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
        self._victims = Victims(self.policy)
        self._wait_for_lock_after = 0.0
        self._name_prefix = slot_name(table.generation, 0).removesuffix("0")

    def name_of(self, slot: int) -> str:
        return f"{self._name_prefix}{slot:x}"

    def block_budget(self) -> int:
        """Return the bytes that blocks may fill.

        The rest lets an engine join a full pool without evicting.
        """
        return self.table.capacity - min(self.table.capacity // 64, MAX_RECORD_RESERVE_BYTES)

    def can_hold(self, num_bytes: int) -> bool:
        """Return whether slots of this total size would fit beside the table in an empty pool."""
        return self.table.bookkeeping_bytes + num_bytes <= self.block_budget()

    def acquire(
        self,
        sizes: Sequence[int],
        tick: int,
        files: contextlib.ExitStack,
        budget: int,
        num_later: int = 0,
        owner: int = NO_OWNER,
    ) -> list[LockedSlot]:
        """Get slots for as many of the leading sizes as possible, by growth or else by eviction."""
        locked_slots: list[LockedSlot] = []
        victims = self._victims.candidates(tick, len(sizes) + num_later, owner)
        others: deque[Candidate] = deque()  # The victims that `_recycle` has left, to be evicted one by one.
        while len(locked_slots) < len(sizes):
            locked_slots += self._grow(sizes[len(locked_slots) :], files, budget)
            while len(locked_slots) < len(sizes):
                size = sizes[len(locked_slots)]
                if self.table.bookkeeping_bytes + size > budget:
                    return locked_slots
                if not others and self.table.used_bytes <= self.table.capacity:
                    recycled = self._recycle(sizes[len(locked_slots) :], victims, others, tick, files)
                    locked_slots += recycled
                    if recycled or others:
                        continue
                candidate = others.popleft() if others else next(victims, None)
                if candidate is None:
                    return locked_slots
                victim = self._evict(*candidate, tick)
                if victim is None:
                    continue
                files.enter_context(victim.file)
                has_other_size = self.table.rows.size.item(victim.slot) != size
                if has_other_size or self.table.used_bytes > self.table.capacity:
                    if not self._release_if_possible(victim):
                        return locked_slots
                    break  # Perhaps that made room to grow.
                # On a full host this fails for a slot that never got its pages, but the next victim may have them.
                if self._allocate(victim, size):
                    locked_slots.append(victim)
                else:
                    victim.file.close()
        return locked_slots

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
            self._victims.put_first(locked.slot)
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
        own_prefix = self._name_prefix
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

    def _recycle(
        self,
        sizes: Sequence[int],
        victims: Iterator[Candidate],
        others: deque[Candidate],
        tick: int,
        files: contextlib.ExitStack,
    ) -> list[LockedSlot]:
        """Evict a victim for each of the leading equal sizes, all at once.

        This is `_evict` for the plain case: an idle block's slot of that size. Other victims go to `others`.
        """
        size = sizes[0]
        num_wanted = sum(1 for _ in itertools.takewhile(size.__eq__, sizes))
        chosen: list[Candidate] = []
        rows = self.table.rows
        for slot, version in victims:
            if slot >= rows.count:
                rows = self.table.rows
            if rows.version(slot) != version or rows.tick.item(slot) >= tick:
                continue  # It was used after it was chosen.
            if rows.size.item(slot) != size:
                others.append((slot, version))
                break
            chosen.append((slot, version))
            if len(chosen) == num_wanted:
                break
        if not chosen:
            return []
        opened = syscalls.lock_slots(self.directory, [self.name_of(slot) for slot, _ in chosen], size, files)

        # Only now that they are locked do the rows hold still.
        slots, versions = np.array(chosen, np.int64).T
        is_plain = (
            (rows.priority[slots] ^ rows.tick[slots] == versions)
            & (rows.tick[slots] < tick)
            & (rows.size[slots] == size)
        )
        is_plain &= (rows.is_record[slots] == 0) & (rows.hash_bytes[slots] != 0)
        locked_slots = []
        refused = []
        for candidate, file, is_usable in zip(chosen, opened, is_plain.tolist(), strict=True):
            if file is not None and is_usable:
                locked_slots.append(LockedSlot(candidate[0], file))
                continue
            refused.append(candidate)
            if file is not None:
                file.close()
        others.extendleft(reversed(refused))

        slots = np.array([locked.slot for locked in locked_slots], np.int64)
        self.table.header[Field.EVICTIONS] += int(np.count_nonzero(rows.key[slots]))
        rows.unindex(slots)
        names = [block_name(*rows.label_of(locked.slot)) for locked in locked_slots]
        syscalls.unlink_names(self.directory, names, [locked.file for locked in locked_slots])
        rows.tick[slots] = tick  # This keeps the batch from evicting them again.
        return locked_slots

    def _evict(self, slot: int, version: int, tick: int) -> LockedSlot | None:
        """Lock a slot and unpublish its block, unless it was used after it was chosen."""

        def is_unchanged() -> bool:
            rows = self.table.rows
            is_idle = rows.version(slot) == version and rows.tick.item(slot) < tick
            return bool(is_idle and rows.size.item(slot))

        if not is_unchanged():
            return None
        locked = self.lock(slot)
        if locked is None:
            return None
        try:
            rows = self.table.rows
            is_published = rows.key.item(slot) != 0
            if is_unchanged() and not (is_published and rows.is_record.item(slot)):
                self.table.header[Field.EVICTIONS] += is_published
                if is_published and not locked.file.status.st_size:
                    # Its file was deleted by hand, and a kept mapping would hold on to the memory.
                    drop_kept_mappings()
                self.unpublish(locked)
                rows.tick[slot] = tick  # This keeps the batch from evicting the slot again.
                return locked
        except BaseException:
            locked.file.close()
            raise
        locked.file.close()
        return None

    def _grow(self, sizes: Sequence[int], files: contextlib.ExitStack, budget: int) -> list[LockedSlot]:
        """Lock new slots for as many of the leading sizes as the budget and the host allow."""
        if self.table.used_bytes + sizes[0] > budget and not self.table.header[Field.DIRTY]:
            return []
        slots = self._charge(sizes, budget)
        created = syscalls.lock_slots(self.directory, [self.name_of(slot) for slot in slots], 0, files)
        found = [self._lock_new(*each, files) for each in zip(slots, sizes, created, strict=False)]
        locked_slots = [locked for locked in itertools.takewhile(bool, found) if locked]
        # Getting pages takes longer than filling them, so it is worth several threads.
        count = syscalls.allocate([locked.file for locked in locked_slots], list(sizes[: len(locked_slots)]))
        while count < len(locked_slots) and self._allocate(locked_slots[count], sizes[count]):
            count += 1
        syscalls.close_files(locked.file for locked in found[count:] if locked)
        return locked_slots[:count]

    def _lock_new(self, slot: int, size: int, created: File | None, files: contextlib.ExitStack) -> LockedSlot | None:
        """Lock a slot that was just charged. Another process can evict it until we have locked it."""
        rows = self.table.rows
        if created is not None:
            if rows.size.item(slot) == size and not rows.key.item(slot):
                return LockedSlot(slot, created, is_new=True)
            created.close()  # If the slot is no longer charged, `lock` deletes the file.
        locked = self.lock(slot)
        if locked is None:
            return None
        files.enter_context(locked.file)
        if rows.size.item(slot) != size or rows.key.item(slot):
            locked.file.close()
            return None
        if locked.file.status.st_nlink > 1:
            self.unpublish(locked)
        return locked._replace(is_new=True)

    def _charge(self, sizes: Sequence[int], budget: int) -> list[int]:
        """Charge a free row for each of the leading sizes that fit, and return those slots."""
        table = self.table
        limit = tightest_limit(self.directory.path)
        slots: list[int] = []
        must_double = False
        with self._surviving_a_stuck_lock() as timeout, table.locked(timeout) as file:
            allowed_bytes = min(budget, table.used_bytes + limit.room_bytes)
            for size in sizes:
                doubling_bytes = table.rows.count * ROW.itemsize
                if table.used_bytes + size > allowed_bytes:
                    if table.used_bytes + size <= budget:
                        self._warn_of_no_room(f"{limit}. {limit.fix}")
                    break
                slot = table.charge(size)
                can_double = table.used_bytes + size + doubling_bytes <= allowed_bytes
                if slot is None and can_double and table.rows.count <= doubling.SLICE_ROWS:
                    table.double(file)
                    slot = table.charge(size)
                if slot is None:
                    break
                slots.append(slot)
            must_double = doubling.is_due(table, slots, sizes[-1], allowed_bytes)
        if must_double:
            with self._surviving_a_stuck_lock() as timeout:
                if doubling.double_in_slices(table, timeout) and len(slots) < len(sizes):
                    slots += self._charge(sizes[len(slots) :], budget)
        return slots

    def _allocate(self, locked: LockedSlot, size: int) -> bool:
        """Give a slot's file exactly its size, with every page present."""
        if locked.file.status.st_size == size and locked.file.is_allocated(size):
            return True
        try:
            if locked.file.status.st_size:
                os.ftruncate(locked.file.fd, 0)
            locked.file.allocate(size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                raise
            self._warn_of_no_room(f"{error.strerror}. {tightest_limit(self.directory.path).fix}")
            self._release_if_possible(locked)
            return False
        return True

    def _release_if_possible(self, locked: LockedSlot) -> bool:
        with self._surviving_a_stuck_lock() as timeout:
            self.release(locked, timeout=timeout)
            return True
        return False

    @contextlib.contextmanager
    def _surviving_a_stuck_lock(self) -> Iterator[float]:
        """Yield the timeout for the pool-wide lock, and turn its expiry into a warning.

        The timeout is zero for a while after it has expired, so that a stopped process cannot slow
        every write.
        """
        timeout = LOCK_TIMEOUT_SECONDS if time.monotonic() >= self._wait_for_lock_after else 0
        try:
            yield timeout
        except BusyError as error:
            if timeout:
                self._wait_for_lock_after = time.monotonic() + LOCK_RETRY_SECONDS
                self.faults.warn("lock", f"The pool cannot grow for now, and reuses its slots. {error}")

    def _warn_of_no_room(self, reason: str) -> None:
        used = format_size(self.table.used_bytes)
        capacity = format_size(self.table.capacity)
        self.faults.warn(
            "no room",
            f"The pool stays at {used} of its {capacity}, so fewer blocks will hit: {reason}",
        )
