"""One process's attachment to a pool.

It survives the pool's deletion, and turns the host's faults into misses.
"""

import contextlib
import errno
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..errors import FaultLog, MissReason, PoolError
from ..settings import Settings, format_duration, format_size
from .admin.hit_counters import Counts, HitCounters
from .admin.maintenance import expire_if_due, finish_clearing
from .admin.migration import migrate
from .admin.records import Record, write_record
from .index.prefix_index import PrefixIndex, are_listed
from .index.table import ATTACH_TIMEOUT_SECONDS, LOCK_TIMEOUT_SECONDS, VERSION, DamagedTableError, Field, Keys, Table
from .segments.directory import Directory
from .segments.file import File
from .segments.limits import disk_filesystem_of, memory_limits, resolve_capacity
from .segments.mapping import drop_kept_mappings, drop_released_mappings
from .segments.segment import slot_bytes
from .slots.allocator import Slots

WATCH_SECONDS = 1.0
RETRY_SECONDS = 1.0

_HINTS = {
    errno.ENOSPC: "Enlarge the tmpfs (Docker: --shm-size; Kubernetes: the volume's sizeLimit).",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENOMEM: "Free some memory, or raise vm.max_map_count.",
}
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Store:
    """Attaches on first use, and is safe to share between threads.

    Only `attach` raises for a fault of the host.
    """

    _membership: Record | None
    _held_record: File | None
    _hit_counters: HitCounters | None
    _rejoin_after: float
    _watch_ends: threading.Event | None

    def __init__(
        self, settings: Settings, *, create: bool = True, is_worker: bool = False, is_read_only: bool = False
    ) -> None:
        """A worker attaches during a request, so it leaves what reads the whole pool to its engine's leader.

        A store that is read-only opens a pool of an older format as it is.
        """
        self.settings = settings
        self.directory = Directory(settings)
        self.faults = FaultLog()
        self._create = create and not is_read_only
        self._is_read_only = is_read_only
        self._is_worker = is_worker
        self._slots: Slots | None = None
        self._capacity: int | None = None  # The last one seen, for rebuilding a deleted pool.
        self._ttl: int | None = None  # Likewise.
        self._generation: int | None = None
        self._retry_after = 0.0
        self._counts_hits = False
        self._tidies_since_upgrade: int | None = None  # None unless this process has found an older format.
        self._start_in_this_process()
        _stores.add(self)
        with contextlib.suppress(OSError):
            memory_limits(0)  # This notes the peak of an engine's start, before more reading of files can hide it.

    def attach(self) -> Slots:
        """Return the current pool, which is created or rebuilt if need be."""
        with self._lock:
            if self._is_stale():
                self._detach()
            if self._slots is None:
                self._slots = self._open()
            has_joined = self._held_record and (self._hit_counters or not self._counts_hits)
            if self._membership and not has_joined and time.monotonic() >= self._rejoin_after:
                self._rejoin_after = time.monotonic() + RETRY_SECONDS
                self._rejoin(self._slots, self._membership)
            if self._watch_ends is None:
                self._watch_ends = threading.Event()
                arguments = (weakref.ref(self), self._watch_ends)
                # If no thread can be started, a wipe is still noticed at the next use.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=_watch, args=arguments, name="mooncake-conn-watch", daemon=True).start()
            return self._slots

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Slots | None]:
        """Yield the pool, or None while it cannot be used.

        A fault of the host ends the block with a warning.
        """
        slots = None
        if time.monotonic() >= self._retry_after:
            try:
                slots = self.attach()
            except OSError as error:
                self._retry_after = time.monotonic() + RETRY_SECONDS
                self._warn_of(error)
        try:
            yield slots
        except DamagedTableError:
            with self._lock:
                if self._slots is slots:
                    self._detach()
        except OSError as error:
            self._warn_of(error)

    def join(self, record: Record | None, *, counts_hits: bool = False) -> None:
        """Register as a live engine in this pool, and in any that replaces it. None unregisters."""
        with self._lock:
            self._leave()
            self._membership = record
            self._counts_hits = counts_hits
        if record:
            with self.attempt():
                pass

    def count(self, counts: Counts, tenant: bytes) -> None:
        """Add to the statistics of the pool, and of the model that this process has joined with."""
        with self.attempt() as slots, self._lock:
            if slots:
                slots.table.header[Field.ASKED_TOKENS] += counts.asked_tokens
                slots.table.header[Field.HIT_TOKENS] += counts.hit_tokens
                slots.policy.density.note_hits(counts.asked_tokens, counts.hit_tokens)
            if slots and self._hit_counters:
                self._hit_counters.add(counts, slots.table.owner_of(tenant))

    def present(self, namespaces: Sequence[bytes], keys: Keys) -> NDArray[np.bool_]:
        """Return which blocks the table lists in all of the namespaces. Changes nothing."""
        with self.attempt() as slots:
            if slots:
                return are_listed(slots.table, namespaces, keys)
        return np.zeros(len(keys), np.bool_)

    def longest_hit(self, index: PrefixIndex, keys: Keys, start: int, limit: int) -> int:
        """Return the longest cached prefix up to `limit`, and at least `start`. Changes nothing."""
        with self.attempt() as slots:
            if slots and limit > start:
                return max(start, index.longest_hit(slots.table, keys, start, limit))
        return start

    def report(self, reason: MissReason | None) -> None:
        """Warn of a miss that eviction does not explain."""
        if reason in (MissReason.DAMAGED, MissReason.UNTRUSTED):
            self.faults.warn(
                reason,
                f"A block of pool {self.settings.pool!r} was {reason}, and counts as a miss. If this repeats, "
                f"find what else writes to {self.directory.path}, and run {self.settings.command('check')}.",
            )

    def explain(self, error: OSError) -> str:
        if isinstance(error, PoolError):
            return str(error)
        return f"{error}. " + _HINTS.get(error.errno or 0, f"Check that this user can write to {self.directory.path}.")

    def close(self) -> None:
        """Detach from the pool and stop watching it. Its blocks stay."""
        with self._lock:
            if self._slots and self._tidies_since_upgrade is not None:
                with contextlib.suppress(OSError):
                    migrate(self._slots)
            self._membership = None
            self._detach()
            self._capacity = None  # The next pool may be another host's.
            self._ttl = None
            self._generation = None
            if self._watch_ends:
                self._watch_ends.set()
                self._watch_ends = None

    def _open(self) -> Slots:
        asked = None
        if self._create:
            self.directory.prepare()
            asked = resolve_capacity(self.settings.capacity, self.directory.path)
        capacity = (self._capacity or asked) if self._create else None
        # Only the first try may wait long, since later ones can happen during a request.
        has_tried_before = self._capacity or self._retry_after
        timeout = LOCK_TIMEOUT_SECONDS if has_tried_before else ATTACH_TIMEOUT_SECONDS
        is_quick = self._is_worker and self._generation is None
        table = Table.open(self.directory, capacity, timeout, self._warn_of_wipe, checks_rows=not is_quick)
        if self._generation not in (None, table.generation):
            self._warn_of_wipe()
        self._generation = table.generation
        slots = Slots(self.directory, table, self.faults)
        # Whoever made this table may have died before sweeping. Only a process that has swept writes a record.
        is_swept = table.header[Field.RECORD_CHANGES] > 0 and table.version == VERSION
        if not self._is_read_only and not (is_quick and is_swept):
            self._tidies_since_upgrade = 0 if table.version < VERSION else None
            migrate(slots)
            if self._create:
                slots.sweep()
        if self._capacity is None and asked:
            self._warn_of_surprises(table, asked)
        self._capacity = table.capacity
        if self._create:
            self._impose_ttl(table)
        return slots

    def _impose_ttl(self, table: Table) -> None:
        """The shortest ttl that any process asks for holds, so that none has its blocks kept longer than it wants."""
        asked = self.settings.ttl if self._ttl is None else self._ttl
        if asked and not 0 < table.ttl <= asked:
            table.header[Field.TTL] = asked
        if self._ttl is None and not self._is_worker and table.ttl != (asked or 0):
            wanted = format_duration(asked) if asked else "never"
            self.faults.warn(
                "ttl",
                f"Pool {self.settings.pool!r} has a ttl of {format_duration(table.ttl)}, which holds for all of its "
                f"users. To change it, run {self.settings.command(f'ttl {wanted}')}.",
            )
        self._ttl = table.ttl

    def _rejoin(self, slots: Slots, record: Record) -> None:
        try:
            self._held_record = self._held_record or write_record(slots, record)
            if self._held_record and self._counts_hits:
                self._hit_counters = HitCounters.open(slots, record.model)
        except DamagedTableError:
            self._detach()  # Opening it again rebuilds it.
            raise

    def _is_stale(self) -> bool:
        if self._slots is None:
            return False
        if not self._slots.table.is_current():
            return True
        self._capacity = self._slots.table.capacity
        self._ttl = self._slots.table.ttl
        return False

    def _detach(self) -> None:
        self._leave()
        if self._slots:
            self._slots = None
            drop_kept_mappings()

    def _leave(self) -> None:
        held = (self._held_record, self._hit_counters)
        self._held_record = None
        self._hit_counters = None
        self._rejoin_after = 0.0
        for each in held:
            if each:
                each.close()

    def _tidy_up(self) -> None:
        """Free what an idle process would keep in memory: a deleted pool's files, cleared and expired blocks."""
        with contextlib.suppress(OSError):
            with self._lock:
                if self._is_stale():
                    self._leave()
                    drop_kept_mappings()
                    return
                slots = self._slots
            if slots and not self._is_read_only:
                finish_clearing(slots)
                expire_if_due(slots)
            if slots and self._tidies_since_upgrade is not None:
                # A write of an older release may end at any time. We look ever more rarely, since it lists the pool.
                self._tidies_since_upgrade += 1
                if self._tidies_since_upgrade.bit_count() == 1:
                    migrate(slots)

    def _start_in_this_process(self) -> None:
        self._lock = threading.RLock()
        self._watch_ends = None
        self._held_record = None
        self._hit_counters = None
        self._rejoin_after = 0.0
        self._membership = None

    def _warn_of(self, error: OSError) -> None:
        message = f"Pool {self.settings.pool!r} cannot be used, so blocks miss until it can: {self.explain(error)}"
        self.faults.warn(f"{type(error).__name__} {error.errno}", message)

    def _warn_of_wipe(self) -> None:
        self.faults.warn(
            "wipe",
            f"Pool {self.settings.pool!r} was deleted or damaged, and starts again empty. If nobody removed it, set "
            "RemoveIPC=no in logind.conf, or use a 'directory' outside /dev/shm.",
        )

    def _warn_of_surprises(self, table: Table, asked: int) -> None:
        pool = self.settings.pool
        folder = self.settings.directory
        if self.settings.capacity is not None and asked != table.capacity:
            resize = self.settings.command(f"resize {format_size(asked).replace(' ', '')}")
            self.faults.warn(
                "capacity",
                f"Pool {pool!r} exists with a capacity of {format_size(table.capacity)}, which holds instead of the "
                f"{format_size(asked)} asked for. To change it, run {resize}.",
            )
        kind = folder and disk_filesystem_of(folder)
        if kind:
            self.faults.warn(
                "filesystem",
                f"{folder} is on {kind}, so blocks are written to disk too. Use a 'directory' on a tmpfs.",
            )

    def warn_if_oversized(self, slots: Slots, size: int) -> None:
        if not slots.can_hold(slot_bytes(size)):
            self.faults.warn(
                "oversized",
                f"A block of {format_size(size)} cannot be stored in pool {self.settings.pool!r}, whose capacity is "
                f"{format_size(slots.table.capacity)}. Raise it with {self.settings.command('resize SIZE')}.",
            )


def _watch(reference: "weakref.ref[Store]", ends: threading.Event) -> None:
    while not ends.wait(WATCH_SECONDS):
        store = reference()
        if store is None:
            return
        store._tidy_up()
        drop_released_mappings()
        del store  # A reference held while waiting would keep the store alive.


def _restart_after_fork() -> None:
    for store in _stores:
        store._start_in_this_process()


os.register_at_fork(after_in_child=_restart_after_fork)
