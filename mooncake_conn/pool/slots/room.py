"""Finds the slots for one write: new ones while the pool may grow, and then victims."""

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Iterator, Sequence

from ...settings import format_size
from ..eviction.victims import Candidate
from ..index import doubling
from ..index.table import LOCK_TIMEOUT_SECONDS, ROW, BusyError, Field
from ..segments.limits import tightest_limit
from ..segments.mapping import drop_kept_mappings
from ..segments.stamp import UNKNOWN_TENANT
from .allocator import MAX_OPEN_SLOTS, LockedSlot, Slots

LOCK_RETRY_SECONDS = 1.0


class Room:
    """It evicts nothing that was used since `tick`, or that is within the share of another tenant."""

    def __init__(self, slots: Slots, tick: int, budget: int, tenant: bytes = UNKNOWN_TENANT) -> None:
        self.slots = slots
        self.owner = slots.table.owner_of(tenant)
        self._table = slots.table
        self._tick = tick
        self._budget = budget
        self._taken: list[Candidate] = []
        self._returned: list[Candidate] = []
        self._is_host_full = False

    def choose(self, size: int, count: int) -> list[Candidate]:
        """Return up to so many slots of one size. They are not locked, and still hold their blocks.

        Victims of another size are released on the way, which makes room for new slots.
        """
        chosen = self._returned[:count]
        del self._returned[:count]
        unfilled_bytes = 0  # The host cannot see yet what we have charged.
        while len(chosen) < count and self._table.bookkeeping_bytes + size <= self._budget:
            charged = [(slot, 0) for slot in self._grow(size, count - len(chosen), unfilled_bytes)]
            unfilled_bytes += len(charged) * size
            self._taken += charged
            chosen += charged
            if len(chosen) == count:
                break
            alike, others = self._next_victims(size, count - len(chosen))
            chosen += alike
            if not others:
                break
            with contextlib.ExitStack() as files:
                if not self._release(*self._evict(others, files)):
                    break
            self._is_host_full = False
        return chosen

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
                locked_slots += filter(None, (self._allocate(each, size) for each in self._evict(candidates, files)))
        return locked_slots

    def _next_victims(self, size: int, count: int) -> tuple[list[Candidate], list[Candidate]]:
        """Return the victims that make room for so many slots: those to write to, and those to release."""
        table = self._table
        alike: list[Candidate] = []
        others: list[Candidate] = []
        excess_bytes = table.used_bytes - table.capacity  # A reader has kept a resize from evicting these.
        free_bytes = min(self._budget - table.used_bytes, size - 1)
        lacking_bytes = count * size
        rows = table.rows
        for slot, version in self.slots.victims.candidates(self._tick, count, self.owner, self._taken):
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

    def _grow(self, size: int, count: int, unfilled_bytes: int) -> list[int]:
        """Charge up to so many free rows, as far as the budget and the host allow, and return those slots."""
        table = self._table
        if self._is_host_full or (table.used_bytes + size > self._budget and not table.header[Field.DIRTY]):
            return []
        limit = tightest_limit(self.slots.directory.path, size)
        slots: list[int] = []
        must_double = False
        with self._surviving_a_stuck_lock() as timeout, table.locked(timeout) as file:
            allowed_bytes = min(self._budget, table.used_bytes + limit.room_bytes - unfilled_bytes)
            for _ in range(count):
                doubling_bytes = table.rows.count * ROW.itemsize
                if table.used_bytes + size > allowed_bytes:
                    if table.used_bytes + size <= self._budget:
                        self._note_full_host(f"{limit}. {limit.fix}")
                    break
                slot = table.charge(size)
                can_double = table.used_bytes + size + doubling_bytes <= allowed_bytes
                if slot is None and can_double and table.rows.count <= doubling.SLICE_ROWS:
                    table.double(file)
                    slot = table.charge(size)
                if slot is None:
                    break
                slots.append(slot)
            must_double = doubling.is_due(table, slots, size, allowed_bytes)
        if must_double:
            with self._surviving_a_stuck_lock() as timeout:
                if doubling.double_in_slices(table, timeout) and len(slots) < count:
                    slots += self._grow(size, count - len(slots), unfilled_bytes + len(slots) * size)
        return slots

    def _allocate(self, locked: LockedSlot, size: int) -> LockedSlot | None:
        """Give a slot's file exactly its size, with every page present. Close it if that cannot be done."""
        if self._table.rows.size.item(locked.slot) != size:  # It was released and charged again before we locked it.
            locked.file.close()
            return None
        if locked.file.status.st_size == size and locked.file.is_allocated(size):
            return locked
        try:
            if locked.file.status.st_size:
                os.ftruncate(locked.file.fd, 0)
            locked.file.allocate(size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                raise
            self._note_full_host(f"{error.strerror}. {tightest_limit(self.slots.directory.path).fix}")
            self._release(locked)
            locked.file.close()
            return None
        return locked._replace(is_new=True)

    def _release(self, *locked_slots: LockedSlot) -> bool:
        """Return False if the pool-wide lock is stuck."""
        with self._surviving_a_stuck_lock() as timeout:
            self.slots.release(*locked_slots, timeout=timeout)
            return True
        return False

    @contextlib.contextmanager
    def _surviving_a_stuck_lock(self) -> Iterator[float]:
        """Yield the timeout for the pool-wide lock, and turn its expiry into a warning.

        The timeout is zero for a while after it has expired, so that a stopped process cannot slow
        every write.
        """
        timeout = LOCK_TIMEOUT_SECONDS if time.monotonic() >= self.slots.wait_for_lock_after else 0
        try:
            yield timeout
        except BusyError as error:
            if timeout:
                self.slots.wait_for_lock_after = time.monotonic() + LOCK_RETRY_SECONDS
                self.slots.faults.warn("lock", f"The pool cannot grow for now, and reuses its slots. {error}")

    def _note_full_host(self, reason: str) -> None:
        self._is_host_full = True
        used = format_size(self._table.used_bytes)
        capacity = format_size(self._table.capacity)
        self.slots.faults.warn(
            "no room", f"The pool stays at {used} of its {capacity}, so fewer blocks will hit: {reason}"
        )
