"""Ranks the blocks: first go those that nobody will ask for, then the others by hit density or by LRU, and last those
that a request is about to read. Of one request's blocks, the last goes first. `shares.py` raises some of the others.

A row's priority packs the request that last used it, its class and its position. So what later happens to that request
changes one number, and none of its rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..index.table import Field, Integers, Table
from ..segments.stamp import NO_SALT
from .history import CLOCK_MASK
from .hit_density import CLASS_MASK, NUM_AGES, NUM_CLASSES, STATE, HitDensity
from .tenants import TENANTS, RecentTenants

POSITION_BITS = 20
MAX_CHAIN_BLOCKS = 1 << POSITION_BITS
SHARED = 32  # Beside the class: a pinned request had this block, so it stays while any earlier request is pinned.
RETURNED = 64  # Beside the class: the block was asked for more than once.
MARK_BITS = 7
REQUEST_SHIFT = POSITION_BITS + MARK_BITS

NUM_PINS = 197  # All that the header has room for. With more, the one that would expire first is lost.
MIN_PIN_TICKS = 256  # A pin expires, since its process may die.
GRACE_SHARE = 32  # After a write, blocks stay pinned until about one in so many of the pool's blocks is newer.

_STEPS_PER_OCTAVE = 8
_ABANDONED_MODULUS = 65521  # A prime, so that a request's remainder adds to what its row says of it.
_MAX_AGE = 1 << 25
_RANKS_PER_LEVEL = 2 * _MAX_AGE << POSITION_BITS
_LEVELS_PER_TIER = 1 << 14
_DEAD, _ABANDONED, _LOWEST, _PINNED = 1, 2, 3, 3 * _LEVELS_PER_TIER + 1
RANKS_PER_TIER = _LEVELS_PER_TIER * _RANKS_PER_LEVEL  # No block goes while one of a lower tier could.
HIGHEST_DEAD_RANK = _DEAD * _RANKS_PER_LEVEL


class Priorities(NamedTuple):
    """What to write in some blocks' rows. Writing them evicts nothing that was used since `tick`."""

    tick: int
    values: Sequence[int]
    tenant: bytes = NO_SALT
    retain_seconds: int = 0

    def within(self, span: slice) -> "Priorities":
        return self._replace(values=self.values[span])


def pack(request: int, marks: Integers, positions: Integers) -> Integers:
    return (((request << MARK_BITS) + marks) << POSITION_BITS) - positions


def positions_of(priorities: Integers) -> Integers:
    return -priorities & (MAX_CHAIN_BLOCKS - 1)


def with_request(priority: int, request: int) -> int:
    old_request = (priority + MAX_CHAIN_BLOCKS - 1) >> REQUEST_SHIFT
    return priority + ((request - old_request) << REQUEST_SHIFT)


def have_returned(priorities: Integers) -> NDArray[np.bool_]:
    return np.asarray((priorities + MAX_CHAIN_BLOCKS - 1) & RETURNED << POSITION_BITS != 0)


class Policy:
    """A request is known by the tick at which it began."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.density = HitDensity(table, table.spare_bytes[: STATE.itemsize])
        self.tenants = RecentTenants(table.spare_bytes[STATE.itemsize :][: TENANTS.itemsize])
        self._pins = table.spare_bytes[-8 * NUM_PINS :].view(np.uint32).reshape(-1, 2)  # A request, and until when.
        self._levels = np.zeros((0, 0), np.int64)
        self._levels_until = 0

    def pin(self, request: int, place: int | None, *, is_grace: bool = False) -> int:
        """Keep a request's blocks until the pin expires or is replaced. Return its place, to give with the next one."""
        clock = self.table.header[Field.CLOCK]
        lru_age = min(self.density.lru_age(), clock)
        num_ticks = lru_age // GRACE_SHARE if is_grace else max(lru_age // 2, MIN_PIN_TICKS)
        if place is None:
            place = int(self._ticks_left().argmin())
        self._pins[place] = request & CLOCK_MASK, (clock + num_ticks) & CLOCK_MASK
        return place

    def holds_pin(self, request: int, place: int) -> bool:
        return bool(self._pins.item(place, 0) == request & CLOCK_MASK)

    def unpin(self, request: int) -> None:
        """End all pins on a request, whoever has set them."""
        self._pins[self._pins[:, 0] == request & CLOCK_MASK] = 0

    def pinned_requests(self) -> Integers:
        clock = self.table.header[Field.CLOCK]
        ages = (np.uint32(clock & CLOCK_MASK) - self._pins[:, 0]).view(np.int32)
        return clock - ages[self._ticks_left() >= 0].astype(np.int64)

    def set_abandoned(self, request: int, is_abandoned: bool) -> None:
        """The blocks of an abandoned request go first, but for those that a later one has used."""
        abandoned = self.table.rows.abandoned
        tag = request % _ABANDONED_MODULUS + 1
        if is_abandoned or abandoned.item(request % len(abandoned)) == tag:
            abandoned[request % len(abandoned)] = tag if is_abandoned else 0

    def ranks(self, priorities: Integers, ticks: Integers) -> Integers:
        """Return a number for each of some rows. The lowest is evicted first."""
        table = self.table
        clock = table.header[Field.CLOCK]
        positions = positions_of(priorities)
        marks = (priorities + positions) >> POSITION_BITS
        requests = marks >> MARK_BITS
        self.density.check()
        if self.density["is_leading"]:
            steps = (np.log2(np.maximum(clock - requests, 0) + 1) * _STEPS_PER_OCTAVE).astype(np.intp)
            levels = self._levels_by_age()[marks & CLASS_MASK, np.minimum(steps, NUM_AGES * _STEPS_PER_OCTAVE - 1)]
        else:
            levels = np.full(len(ticks), _LOWEST)
        abandoned = table.rows.abandoned
        levels[abandoned[requests & (len(abandoned) - 1)] == requests % _ABANDONED_MODULUS + 1] = _ABANDONED
        pinned = np.sort(self.pinned_requests())
        if len(pinned):
            (recent,) = (requests >= pinned[0]).nonzero()
            is_pinned = pinned[pinned.searchsorted(requests[recent], "right") - 1] == requests[recent]
            levels[recent[is_pinned | (marks[recent] & SHARED != 0)]] = _PINNED
        levels[requests <= 0] = _DEAD
        ages = np.minimum(np.maximum(clock - ticks, 0), _MAX_AGE)
        return np.asarray(((levels * 2 * _MAX_AGE - ages) << POSITION_BITS) - positions)

    def _ticks_left(self) -> NDArray[np.int32]:
        """Return a negative number for a place that has no pin."""
        clock = np.uint32(self.table.header[Field.CLOCK] & CLOCK_MASK)
        left = (self._pins[:, 1] - clock).view(np.int32)
        left[self._pins[:, 0] == 0] = -1
        return left

    def _levels_by_age(self) -> Integers:
        """Return the densities as whole numbers, for each class and in fine steps of age."""
        clock = self.table.header[Field.CLOCK]
        if clock >= self._levels_until:
            densities = self.density.densities()
            # Interpolating the logarithms would evict a block just before the last age at which its class returns.
            octaves = (np.arange(NUM_AGES * _STEPS_PER_OCTAVE) + 0.5) / _STEPS_PER_OCTAVE - 0.5
            lower = octaves.clip(0, NUM_AGES - 2).astype(np.intp)
            weights = (octaves - lower).clip(0, 1)
            smooth = densities[:, lower] * (1 - weights) + densities[:, lower + 1] * weights
            levels = ((np.log(smooth + 1e-17) + 40) * 256).clip(_LOWEST, _LEVELS_PER_TIER - 1).astype(np.int64)
            self._levels = levels[np.minimum(np.arange(CLASS_MASK + 1), NUM_CLASSES - 1)]
            self._levels_until = clock + 32  # Last, since other threads read the levels without a lock.
        return self._levels
