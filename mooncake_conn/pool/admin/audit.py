"""Checks a pool while engines use it: names, table, index, budget and checksums.

A file is judged only under its shared lock, which stops writers and lets readers in. What a killed
process left behind is no problem if the pool reuses it by itself.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ..index.table import ATTACH_TIMEOUT_SECONDS, CLEARED, VERSION, BusyError, Field, Table, hash_keys, namespace_key
from ..segments import segment
from ..segments.directory import (
    BLOCK_NAME,
    DRAFT_NAME,
    LOCK_NAMES,
    SLOT_NAME,
    TABLE_NAME,
    UntrustedFileError,
    block_name,
)
from ..segments.file import File
from ..segments.mapping import map_file
from ..slots.allocator import Slots
from . import maintenance
from .migration import SHADOWS_NAME


@dataclass(frozen=True)
class Problem:
    # damaged block, damaged record, damaged table, damaged index, missing file, missing name, wrong name,
    # stray file, untrusted file, uncleared block, uncharged memory, wrong total or over capacity.
    kind: str
    # The file's name in the pool's folder. Escape it before printing, since any program may have chosen it.
    name: str
    is_fixed: bool = False


@dataclass
class Report:
    num_blocks: int = 0  # Intact.
    num_bytes: int = 0  # The slots of those blocks.
    num_busy: int = 0  # Skipped, since they were being written.
    num_leftovers: int = 0  # Harmless: the pool reuses them.
    problems: list[Problem] = field(default_factory=list)


def audit(slots: Slots, *, fix: bool = False, progress: Callable[[int, int], None] | None = None) -> Report:
    """Check everything that a pool owns.

    `fix` drops what is wrong. `progress` gets the files done and their total.
    """
    auditor = _Auditor(slots, fix)
    if auditor.check_table():
        auditor.check_files(progress or (lambda _done, _total: None))
    return auditor.report


class _Auditor:
    def __init__(self, slots: Slots, fix: bool) -> None:
        self.report = Report()
        self._slots = slots
        self._table = slots.table
        self._directory = slots.directory
        self._fix = fix
        self._judged_names: set[str] = set()
        self._num_unindexed = 0

    def check_table(self) -> bool:
        """Check the table, and return whether the files can be checked against it."""
        table = self._table
        if not table.is_current():
            return self._found("damaged table", TABLE_NAME)
        if not table.rows.are_plausible():
            self._found("damaged table", TABLE_NAME, self._rebuild)
            return False
        try:
            with table.locked(ATTACH_TIMEOUT_SECONDS):
                if table.rows.size.sum() != table.header[Field.CHARGED]:
                    self._found("wrong total", TABLE_NAME, table.recount)
        except BusyError:
            self.report.num_busy += 1
        return True

    def check_files(self, progress: Callable[[int, int], None]) -> None:
        table = self._table
        rows = table.rows
        budget_before = (table.used_bytes, table.capacity)
        names = set(self._directory.names()) - {TABLE_NAME, SHADOWS_NAME, *LOCK_NAMES}
        used_slots = ((rows.size != 0) | (rows.key != 0)).nonzero()[0].tolist()
        names.update(map(self._slots.name_of, used_slots))
        # Slots go first: they vouch for their blocks' names, and deleting one may leave a name behind.
        ordered = sorted(names, key=lambda name: (not name.startswith("slot."), name))
        for done, name in enumerate(ordered, 1):
            if not table.is_current():
                return  # The pool was deleted meanwhile, and these files belong to a new one.
            if name not in self._judged_names:
                self._check_file(name)
            progress(done, len(names))
        # Racing writers lose an entry of the index now and then, and the next write of that block replaces it.
        if self._num_unindexed > 4 + self.report.num_blocks // 100:
            self._found("damaged index", TABLE_NAME, lambda: None)
        else:
            self.report.num_leftovers += self._num_unindexed
        if table.used_bytes > table.capacity and budget_before == (
            table.used_bytes,
            table.capacity,
        ):
            self._found("over capacity", TABLE_NAME, lambda: maintenance.evict_to_capacity(self._slots))

    def _check_file(self, name: str) -> None:
        match = SLOT_NAME.fullmatch(name)
        slot = int(match[2], 16) if match else -1
        is_slot = 0 <= slot < self._table.rows.count and name == self._slots.name_of(slot)
        row_before = self._publication(slot) if is_slot else None
        kind = None
        try:
            with self._directory.open(name) as file:
                is_locked = file.try_lock(exclusive=False)
                if not self._directory.is_named(name, file):
                    return  # A writer has just recycled it.
                if not is_locked and (is_slot or not match):
                    # An engine holds its record for as long as it lives.
                    is_record = is_slot and row_before and self._table.rows.is_record.item(slot)
                    if not is_record:
                        self.report.num_busy += 1
                elif is_slot:
                    kind = self._judge_slot(slot, file)
                else:
                    stray = self._judge_name(name, file)
                    if stray:
                        self._found(stray, name, lambda: self._unlink(name))
        except UntrustedFileError:
            if DRAFT_NAME.fullmatch(name):
                self.report.num_leftovers += 1
            else:
                self._found("untrusted file", name)
        except FileNotFoundError:
            if row_before and row_before == self._publication(slot):
                kind = "missing file"
            elif is_slot:
                self.report.num_leftovers += bool(self._table.rows.size.item(slot))
        if kind:
            self._found(kind, name, lambda: self._free(slot))

    def _judge_slot(self, slot: int, file: File) -> str | None:
        """Return the kind of problem that a locked slot has, or None."""
        rows = self._table.rows
        size = file.status.st_size
        if size > rows.size.item(slot):
            return "uncharged memory"
        key = rows.key.item(slot)
        if not key and rows.priority.item(slot) == CLEARED:
            return "uncleared block"
        if not key:
            self.report.num_leftovers += 1
            return None
        namespace, block_hash = rows.label_of(slot)
        is_intact = size == rows.size.item(slot) and _holds(file, namespace, block_hash)
        if rows.is_record.item(slot):
            return None if is_intact else "damaged record"
        name = self._link_name(namespace, block_hash)
        keys = hash_keys([block_hash]) ^ namespace_key(namespace)
        is_named = self._directory.is_named(name, file)
        if is_named:
            self._judged_names.add(name)
        if not is_intact or keys.item() != key:
            return "damaged block"
        listed_slot = rows.find(keys).item()
        if not is_named:
            if listed_slot == slot and not self._directory.exists(name) and rows.key.item(slot):
                return "missing name"
            self.report.num_leftovers += 1  # A later copy took its name.
            return None
        if listed_slot < 0 and rows.key.item(slot):
            self._num_unindexed += 1
            if self._fix:
                rows.publish(slot, key)
        self.report.num_blocks += 1
        self.report.num_bytes += size
        return None

    def _judge_name(self, name: str, file: File) -> str | None:
        """Return the kind of problem of a file that no slot of this table accounts for, or None."""
        if DRAFT_NAME.fullmatch(name):
            self.report.num_leftovers += 1
            if self._fix:
                self._directory.unlink(name)
            return None
        match = BLOCK_NAME.fullmatch(name)
        if not match or file.status.st_nlink == 1:
            return "stray file" if self._table.is_current() else None
        namespace, block_hash = map(bytes.fromhex, match.groups())
        if name != self._link_name(namespace, block_hash):
            return "stray file"
        return None if _holds(file, namespace, block_hash) else "wrong name"

    def _link_name(self, namespace: bytes, block_hash: bytes) -> str:
        name = block_name(namespace, block_hash)
        return name if self._table.version == VERSION else os.path.basename(name)

    def _publication(self, slot: int) -> tuple[int, int] | None:
        """Return a published slot's key and tick, which change if the slot is recycled."""
        rows = self._table.rows
        key = rows.key.item(slot)
        return (key, rows.tick.item(slot)) if key else None

    def _unlink(self, name: str) -> None:
        self._directory.unlink(name)
        match = BLOCK_NAME.fullmatch(name)
        if match:
            namespace, block_hash = map(bytes.fromhex, match.groups())
            key = hash_keys([block_hash]) ^ namespace_key(namespace)
            self._slots.unindex_if_unnamed(block_name(namespace, block_hash), key)

    def _free(self, slot: int) -> bool:
        locked = self._slots.lock(slot, ATTACH_TIMEOUT_SECONDS)
        if locked is None:
            # A slot without a charge is deleted by the attempt to lock it.
            return not self._directory.exists(self._slots.name_of(slot))
        with locked.file:
            self._slots.unpublish(locked)
            self._slots.release(locked, timeout=ATTACH_TIMEOUT_SECONDS)
        return True

    def _rebuild(self) -> None:
        table = Table.open(self._directory, self._table.capacity)
        Slots(self._directory, table, self._slots.faults).sweep()

    def _found(self, kind: str, name: str, repair: Callable[[], bool | None] | None = None) -> bool:
        """Note a problem, and return whether it is fixed."""
        is_fixed = False
        if self._fix and repair:
            with contextlib.suppress(BusyError):
                is_fixed = repair() is not False
        file_name = os.path.relpath(self._directory.path_of(name), self._directory.path)
        self.report.problems.append(Problem(kind, file_name, is_fixed))
        return is_fixed


def _holds(file: File, namespace: bytes, block_hash: bytes) -> bool:
    if not segment.is_safe_to_map(file):
        return False
    memory = map_file(file, file.status.st_size, writable=False)
    return segment.payload_of(memory, segment.key_of(namespace, block_hash), verify=True) is not None
