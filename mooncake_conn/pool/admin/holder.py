"""Allocates a pool's slots, so that this process's cgroup pays for them and the engines only recycle them.

Each size of slot that is in use should have an equal part of the slots that go first. A size that is written more uses
its part up sooner, and gets slots of the others. So the sizes follow the traffic, as they do without a holder.
"""

import contextlib
import time
from collections import Counter

from ..eviction.victims import Victims
from ..index.table import HELD_SECONDS, Field
from ..segments.mapping import map_file
from ..segments.segment import MAX_BLOCK_BYTES, slot_bytes
from ..slots.allocator import MAX_OPEN_SLOTS, Slots
from ..slots.room import Room, Writer
from .records import read_records

SPARE_SHARE = 1 / 4
STEP_BYTES = 256 << 20
STEP_SLOTS = 4096
BALANCE_SECONDS = 0.05  # While several sizes compete. Otherwise ten times that.
RECORDS_SECONDS = 5  # An engine that ends changes no record.
ASKED_SECONDS = 600  # A size that only a writer has asked for is forgotten after so long.
ANSWER_SECONDS = 2


class Holder:
    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self._header = slots.table.header
        self._header[Field.WANTED_SIZE] = 0
        self._recorded: set[int] = set()
        self._records_read_at: object = None
        self._asked_at: dict[int, float] = {}
        self._balanced_at: object = None
        self._balance_after = 0.0
        self._has_rivals = False

    def tend(self) -> bool:
        """Take one short step, and return whether it added slots. Call this often."""
        header = self._header
        header[Field.HELD_UNTIL] = int(time.time()) + HELD_SECONDS
        asked = header[Field.WANTED_SIZE]
        sizes = self._sizes_in_use(asked)
        moment = (sizes, header[Field.CLOCK], header[Field.EVICTIONS], header[Field.CHARGED], header[Field.CAPACITY])
        has_added = False
        if sizes and (asked or (moment != self._balanced_at and time.monotonic() >= self._balance_after)):
            has_added = self._balance(sizes, asked)
            self._balanced_at = moment
            pause = BALANCE_SECONDS if self._has_rivals else 10 * BALANCE_SECONDS
            self._balance_after = 0 if has_added else time.monotonic() + pause
        if header[Field.WANTED_SIZE] == asked:
            header[Field.WANTED_SIZE] = 0
        return has_added

    def _sizes_in_use(self, asked: int) -> set[int]:
        now = time.monotonic()
        moment = (self._header[Field.RECORD_CHANGES], now // RECORDS_SECONDS)
        if moment != self._records_read_at:
            self._records_read_at = moment
            listed = [record.engine.get("slot_bytes") for record in read_records(self.slots) if record.is_live]
            self._recorded = {size for each in listed if isinstance(each, list) for size in each if type(size) is int}
        self._asked_at = {size: at for size, at in self._asked_at.items() if now - at < ASKED_SECONDS} | {asked: now}
        sizes = {*self._recorded, *self._asked_at}
        return {size for size in sizes if 0 < size <= slot_bytes(MAX_BLOCK_BYTES) and self.slots.can_hold(size)}

    def _balance(self, sizes: set[int], asked: int) -> bool:
        spare = self.slots.victims(0).spare_bytes(SPARE_SHARE)
        self._has_rivals = len({*sizes, *spare}) > 1
        unallocated = max(self.slots.block_budget() - self.slots.table.used_bytes, 0)
        for size in sorted(sizes, key=lambda size: (size != asked, spare[size])):
            lacking = (spare.total() + unallocated) // len(sizes) - spare[size]
            if self._add(size, max(min(lacking, unallocated), size)):
                return True
            if self._take_from_others(size, sizes, spare, is_asked=size == asked):
                return True
        return False

    def _take_from_others(self, size: int, sizes: set[int], spare: Counter[int], *, is_asked: bool) -> bool:
        fair = spare.total() // len(sizes)
        excess = {other: held - fair * (other in sizes) for other, held in spare.items() if other != size}
        if not excess or not (is_asked or spare[size] < 0.75 * fair):
            return False
        donor = max(excess, key=excess.__getitem__)
        num_bytes = max(min(fair - spare[size], excess[donor]), size * is_asked)
        return self._add(size, num_bytes, self.slots.victims(donor))

    def _add(self, size: int, num_bytes: int, victims: Victims | None = None) -> bool:
        """Add empty slots, in the place of some victims if those are given."""
        room = Room(self.slots, self._header[Field.CLOCK] + 1, Writer.HOLDER)
        wanted = min(num_bytes // size, max(STEP_BYTES // size, 1), STEP_SLOTS)
        num_added = 0
        while num_added < wanted:
            count = min(wanted - num_added, MAX_OPEN_SLOTS)
            chosen = room.choose(size, count, victims) if victims else room.grow(size, count)
            with contextlib.ExitStack() as files:
                added = room.lock(chosen, size, files) if chosen else []
                for locked in added:
                    # Linux clears a page at its first use, and no save should pay for that.
                    map_file(locked.file, size)
                    self.slots.table.rows.unindex(locked.slot)
            if not added:
                break
            num_added += len(added)
        return num_added > 0


def wait_for_holder(slots: Slots) -> bool:
    """If a write has asked a running holder for slots, wait until it has answered. Return whether it has."""
    header = slots.table.header
    if slots.table.holder_state != "running":
        return False
    deadline = time.monotonic() + ANSWER_SECONDS
    while header[Field.WANTED_SIZE] and time.monotonic() < deadline:
        time.sleep(0.002)
    return not header[Field.WANTED_SIZE]
