"""Charges new slots, as far as the capacity and the limits on this process's memory allow."""

import contextlib
import time
from collections.abc import Iterator

from ...errors import FaultLog
from ...settings import format_size
from ..index import doubling
from ..index.table import LOCK_TIMEOUT_SECONDS, ROW, BusyError, Field, Table
from ..segments.directory import Directory
from ..segments.limits import Limit, tightest_limit

LOCK_RETRY_SECONDS = 1.0
LIMITS_SECONDS = 0.1  # While the limits leave room, they are read no more often.


class Growth:
    def __init__(self, directory: Directory, table: Table, faults: FaultLog) -> None:
        self._directory = directory
        self._table = table
        self._faults = faults
        self._wait_for_lock_after = 0.0
        self._allowance = (0, 0, 0.0)  # For slots of one size: how large the pool may get, and until when.

    def limit(self, size: int, unfilled_bytes: int = 0, *, is_record: bool = False) -> Limit:
        """An engine needs its record also in a pool that would never fit under its own limit."""
        pool_bytes = None if is_record else self._table.used_bytes - unfilled_bytes
        return tightest_limit(self._directory.path, size, pool_bytes)

    def charge(self, size: int, count: int, budget: int, unfilled_bytes: int, *, is_record: bool) -> list[int]:
        """Charge up to so many free rows, and return those slots. The caller has yet to fill `unfilled_bytes`."""
        table = self._table
        if table.used_bytes + size > budget and not table.header[Field.DIRTY]:
            return []
        allowed_size, allowed_bytes, until = self._allowance
        limit = None
        if allowed_size != size or table.used_bytes + 2 * count * size > allowed_bytes or time.monotonic() > until:
            limit = self.limit(size, unfilled_bytes, is_record=is_record)
            allowed_bytes = table.used_bytes - unfilled_bytes + limit.room_bytes
            self._allowance = (0 if is_record else size, allowed_bytes, time.monotonic() + LIMITS_SECONDS)
        allowed_bytes = min(allowed_bytes, budget)
        slots: list[int] = []
        must_double = False
        with self.surviving_a_stuck_lock() as timeout, table.locked(timeout) as file:
            while len(slots) < count and table.used_bytes + size <= allowed_bytes:
                slot = table.charge(size)
                can_double = table.used_bytes + size + table.rows.count * ROW.itemsize <= allowed_bytes
                if slot is None and can_double and table.rows.count <= doubling.SLICE_ROWS:
                    table.double(file)
                    slot = table.charge(size)
                if slot is None:
                    break
                slots.append(slot)
            must_double = doubling.is_due(table, slots, size, allowed_bytes)
        if must_double:
            with self.surviving_a_stuck_lock() as timeout:
                if doubling.double_in_slices(table, timeout) and len(slots) < count:
                    unfilled_bytes += len(slots) * size
                    return slots + self.charge(size, count - len(slots), budget, unfilled_bytes, is_record=is_record)
        if limit and len(slots) < count and allowed_bytes < table.used_bytes + size + table.bookkeeping_bytes <= budget:
            self.note_stall(f"{limit}. {limit.fix}")
        return slots

    def note_stall(self, reason: str) -> None:
        """Tell the log, and through the table `status`, `doctor` and the metrics."""
        table = self._table
        table.header[Field.STALLED_AT] = table.used_bytes
        self._faults.warn(
            "no room",
            f"The pool stays at {format_size(table.used_bytes)} of its {format_size(table.capacity)}, so fewer blocks "
            f"will hit: {reason}",
        )

    @contextlib.contextmanager
    def surviving_a_stuck_lock(self) -> Iterator[float]:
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
                self._faults.warn("lock", f"The pool cannot grow for now, and reuses its slots. {error}")
