"""Finds the slots for one write: new ones while the pool may grow, and then victims."""

import contextlib
import enum
import errno
import itertools
import os
from collections.abc import Sequence

from ...settings import format_size
from ..eviction.victims import Candidate, Victims
from ..index.table import Field
from ..segments.mapping import drop_kept_mappings
from ..segments.stamp import UNKNOWN_TENANT
from .allocator import MAX_OPEN_SLOTS, LockedSlot, Slots


class Writer(enum.Enum):
    BLOCKS = enum.auto()
    RECORD = enum.auto()  # It may use the reserve, and grows the pool beside a holder too.
    HOLDER = enum.auto()


class Room:
    """It evicts nothing that was used since `tick`, or that is within the share of another tenant."""

    def __init__(self, slots: Slots, tick: int, writer: Writer, tenant: bytes = UNKNOWN_TENANT) -> None:
        self.slots = slots
        self.owner = slots.table.owner_of(tenant)
        # One that may not grow only takes slots of its own size. It could not replace any that it released.
        self.may_grow = writer != Writer.BLOCKS or not slots.table.is_held
        self._table = slots.table
        self._tick = tick
        self._is_record = writer == Writer.RECORD
        self._budget = slots.table.capacity if self._is_record else slots.block_budget()
        self._taken: list[Candidate] = []
        self._returned: list[Candidate] = []
        self._is_host_full = False

    def victims(self, size: int) -> Victims:
        return self.slots.victims(0 if self.may_grow else size)

    def choose(self, size: int, count: int, victims: Victims | None = None) -> list[Candidate]:
        """Return up to so many slots of one size. They are not locked, and still hold their blocks.

        Victims of another size are released on the way, which makes room for new slots.
        """
        chosen = self._returned[:count]
        del self._returned[:count]
        unfilled_bytes = 0  # The host cannot see yet what we have charged.
        while len(chosen) < count and self._table.bookkeeping_bytes + size <= self._budget:
            charged = self.grow(size, count - len(chosen), unfilled_bytes)
            unfilled_bytes += len(charged) * size
            chosen += charged
            if len(chosen) == count:
                break
            alike, others = self._next_victims(size, count - len(chosen), victims or self.victims(size))
            chosen += alike
            if not others or not self._make_way(others, size, unfilled_bytes) or (victims and not self.may_grow):
                break
        if len(chosen) < count and not self.may_grow and self._table.is_held:
            self._ask_holder(size)
        return chosen

    def grow(self, size: int, count: int, unfilled_bytes: int = 0) -> list[Candidate]:
        if self._is_host_full or not self.may_grow:
            return []
        slots = self.slots.growth.charge(size, count, self._budget, unfilled_bytes, is_record=self._is_record)
        charged = [(slot, 0) for slot in slots]
        self._taken += charged
        return charged

    def lock(self, candidates: list[Candidate], size: int, files: contextlib.ExitStack) -> list[LockedSlot]:
        """Return those of the chosen slots that could be locked, emptied and given all of their pages."""
        allocated = (self._allocate(locked, size) for locked in self._evict(candidates, files))
        return list(filter(None, allocated))

    def take_back(self, chosen: list[Candidate]) -> None:
        """Those that are free, or have not been used since they were chosen, come first next time."""
        rows = self._table.rows
        self._returned = [(slot, rows.version(slot)) for slot, version in chosen if rows.version(slot) in (0, version)]

    def acquire(self, sizes: Sequence[int], files: contextlib.ExitStack) -> list[LockedSlot]:
        """Lock an empty slot for as many of the leading sizes as possible."""
        locked_slots: list[LockedSlot] = []
        for size, run in itertools.groupby(sizes):
            stop = len(locked_slots) + len(list(run))
            while len(locked_slots) < stop:
                candidates = self.choose(size, stop - len(locked_slots))
                if not candidates:
                    return locked_slots
                locked_slots += self.lock(candidates, size, files)
        return locked_slots

    def _ask_holder(self, size: int) -> None:
        self._table.header[Field.WANTED_SIZE] = size
        if self._table.holder_state == "gone":
            self.slots.faults.warn(
                "holder",
                f"Some blocks are not stored: the pool has too few slots of {format_size(size)}, and its holder is "
                f"gone. Start {self.slots.directory.command('hold')} again.",
            )

    def _next_victims(self, size: int, count: int, victims: Victims) -> tuple[list[Candidate], list[Candidate]]:
        """Return the victims that make room for so many slots: those to write to, and those to release."""
        table = self._table
        alike: list[Candidate] = []
        others: list[Candidate] = []
        # A reader may have kept a resize from evicting down to the capacity.
        excess_bytes = table.used_bytes - table.capacity if self.may_grow else 0
        free_bytes = min(self._budget - table.used_bytes, size - 1)
        lacking_bytes = count * size
        rows = table.rows
        for slot, version in victims.candidates(self._tick, count, self.owner, self._taken):
            if slot >= rows.count:
                rows = table.rows
            own_size = rows.size.item(slot)
            if not own_size or not rows.is_unused(slot, version, self._tick):
                continue
            if own_size == size and excess_bytes <= 0:
                alike.append((slot, version))
                lacking_bytes -= size
            else:
                others.append((slot, version))
                excess_bytes -= own_size
                free_bytes += own_size
            if lacking_bytes <= max(free_bytes, 0) or len(others) == MAX_OPEN_SLOTS:
                break
        return alike, others

    def _make_way(self, others: list[Candidate], size: int, unfilled_bytes: int) -> bool:
        """Release victims, unless no new slot could take their place. Return False if the pool-wide lock is stuck."""
        table = self._table
        limit = self.slots.growth.limit(size, unfilled_bytes, is_record=self._is_record)
        if limit.room_bytes < -table.used_bytes // 8 and table.used_bytes <= table.capacity:
            self.may_grow = False
            self.slots.faults.warn(
                "no room",
                f"This process reuses only the pool's slots of {format_size(size)}, and can add none: {limit}. "
                f"{limit.fix}",
            )
            return True
        self._is_host_full = False
        with contextlib.ExitStack() as files:
            return self._release(*self._evict(others, files))

    def _evict(self, candidates: list[Candidate], files: contextlib.ExitStack) -> list[LockedSlot]:
        """Lock slots and unpublish their blocks, but for those that were used after they were chosen."""
        if not self._table.is_current():
            raise self._table.damage()  # No budget would count the files of a pool that was deleted meanwhile.
        found = self.slots.lock_all([slot for slot, _ in candidates], files)
        rows = self._table.rows
        evicted = []
        for slot, version in dict(candidates).items():
            locked = found[slot]
            if not locked:
                continue
            is_published = rows.key.item(slot) != 0
            if not rows.is_unused(slot, version, self._tick) or (is_published and rows.is_record.item(slot)):
                locked.file.close()
                continue
            self._table.header[Field.EVICTIONS] += is_published
            if is_published and not locked.file.status.st_size:
                drop_kept_mappings()  # Its file was deleted by hand, and a kept mapping would hold on to the memory.
            evicted.append(locked)
        self.slots.unpublish(*evicted)
        rows.tick[[locked.slot for locked in evicted]] = self._tick  # This keeps the write from evicting them again.
        return evicted

    def _allocate(self, locked: LockedSlot, size: int) -> LockedSlot | None:
        """Give a slot's file exactly its size, with every page present. Close it if that cannot be done."""
        if self._table.rows.size.item(locked.slot) != size:  # It was released and charged again before we locked it.
            locked.file.close()
            return None
        if locked.file.status.st_size == size and locked.file.is_allocated(size):
            return locked
        try:
            if self.may_grow:
                os.ftruncate(locked.file.fd, 0)
                locked.file.allocate(size)
                return locked._replace(is_new=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                raise
            self._is_host_full = True
            self.slots.growth.note_stall(f"{error.strerror}. {self.slots.growth.limit(size).fix}")
        self._release(locked)
        locked.file.close()
        return None

    def _release(self, *locked_slots: LockedSlot) -> bool:
        with self.slots.growth.surviving_a_stuck_lock() as timeout:
            self.slots.release(*locked_slots, timeout=timeout)
            return True
        return False
