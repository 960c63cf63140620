"""Keeps each tenant's returning and retained blocks, up to an equal share of the pool.

The tenants with recent hits are a group each, and all others are one group. Nothing is reserved: blocks that are not
kept compete for the rest of the pool by their ranks alone. A sample of the rows tells which rank a group's block needs
to be within its share, so the cost follows neither the pool's size nor the number of salts.
"""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..index.steps import STEP
from ..index.table import NO_OWNER, Field, Integers, Rows
from .hit_density import Floats
from .policy import HIGHEST_DEAD_RANK, RANKS_PER_TIER, Policy, have_returned
from .tenants import RECENT_MINUTES

MAX_RETAIN_SECONDS = 3600  # As for vLLM's own hints.
NEW_PER_RETURNED = 2  # A tenant keeps so many new blocks for each that has returned, for its sessions' last turns.
MIN_NEW_SHARE = 1 / 8  # And at least so much of its share.
SHARED_OUT = 31 / 32  # The rest is never kept, so that there is always a batch of plain victims.

Mask = NDArray[np.bool_]


class _Blocks(NamedTuple):
    groups: Integers
    ranks: Integers
    is_recent: Mask
    has_returned: Mask
    is_retained: Mask


class Shares:
    """What is kept at one moment."""

    def __init__(self, policy: Policy, span: range, writer: int) -> None:
        """`span` is a sample of the rows, and `writer` is the owner that needs room."""
        table = policy.table
        rows = table.rows
        self._table = table
        self._now = int(time.time())
        owners = set(policy.tenants.with_shares().tolist())
        has_retained = table.header[Field.RETAINED_UNTIL] > self._now
        self._is_needed = has_retained or not _is_alone(rows, span, owners, writer)
        if not self._is_needed:
            return
        sample = _thinned(rows, span)
        sizes = np.where(rows.key[sample] != 0, rows.size[sample], 0) * (rows.count / len(sample))
        if has_retained:
            owners.update(self._heavy_retainers(sample, sizes))
        self._is_alone = _is_alone(rows, span, owners, writer)
        self._owners = np.array(sorted(owners), np.uint32)
        self._others = len(owners)  # The number of their group.
        self._writer = None if writer == NO_OWNER else self._groups_of(np.array([writer], np.uint32)).item()
        blocks = self._read(sample, policy.ranks(rows.priority[sample], rows.tick[sample]))
        self._groups = blocks.groups
        self._sizes = sizes
        returned_bytes = self._sum(blocks.has_returned)
        is_sharing = self._sum(blocks.has_returned | blocks.is_retained) > 0
        is_sharing[self._others] = self._sum(blocks.is_recent)[self._others] > 0
        if self._writer is not None:
            is_sharing[self._writer] = True
        shared_bytes = table.header[Field.CHARGED] * SHARED_OUT
        shares = np.full(len(is_sharing), shared_bytes / max(int(is_sharing.sum()), 2))
        # All together retain half of the pool at most, however many salts a client uses.
        num_retaining = max(int(np.count_nonzero(self._sum(blocks.is_retained))), 1)
        self._min_retained = self._cutoffs(
            blocks.ranks, blocks.is_retained, shares.clip(0, shared_bytes / 2 / num_retaining)
        )
        new_bytes = np.maximum(NEW_PER_RETURNED * returned_bytes, MIN_NEW_SHARE * shares)
        self._min_new = self._cutoffs(blocks.ranks, blocks.is_recent & ~blocks.has_returned, new_bytes)
        self._min_kept = self._cutoffs(*self._claims(blocks), shares)

    def adjust(self, slots: Integers, ranks: Integers) -> tuple[Integers, Mask | bool]:
        """Return some rows' ranks, with the kept ones raised, and which of them the writer may evict."""
        if not self._is_needed:
            return ranks, True
        blocks = self._read(slots, ranks)
        ranks, has_claim = self._claims(blocks)
        is_kept = has_claim & (ranks > self._min_kept[blocks.groups])
        may_evict = self._writer is None or ~is_kept | (blocks.groups == self._writer)
        return np.where(is_kept, ranks + RANKS_PER_TIER, blocks.ranks), may_evict

    def _claims(self, blocks: _Blocks) -> tuple[Integers, Mask]:
        """Return the ranks with the retained blocks raised, and which blocks a share may hold."""
        is_retained = blocks.is_retained & (blocks.ranks > self._min_retained[blocks.groups])
        may_return = blocks.has_returned | (blocks.is_recent & (blocks.ranks > self._min_new[blocks.groups]))
        has_share = (blocks.groups != self._others) & (not self._is_alone)
        return blocks.ranks + is_retained * RANKS_PER_TIER, is_retained | (may_return & has_share)

    def _read(self, slots: Integers, ranks: Integers) -> _Blocks:
        rows = self._table.rows
        idle_seconds = self._now - rows.used[slots].astype(np.int64)
        is_recent = (idle_seconds < 60 * RECENT_MINUTES) & (ranks > HIGHEST_DEAD_RANK)
        has_returned = is_recent & have_returned(rows.priority[slots])
        is_retained = is_recent & (np.maximum(idle_seconds, 0) < rows.retained[slots])
        return _Blocks(self._groups_of(rows.owner[slots]), ranks, is_recent, has_returned, is_retained)

    def _groups_of(self, owners: NDArray[np.uint32]) -> Integers:
        places = self._owners.searchsorted(owners)
        return np.where(np.append(self._owners, np.uint32(0))[places] == owners, places, self._others)

    def _heavy_retainers(self, sample: Integers, sizes: Floats) -> list[int]:
        """One that retains a quarter of the pool is a group, hits or not, so that it cannot crowd out the others."""
        rows = self._table.rows
        seconds = rows.retained[sample]
        is_retained = (seconds > 0) & (rows.used[sample].astype(np.int64) + seconds > self._now)
        owners, which = np.unique(rows.owner[sample], return_inverse=True)
        is_heavy = 4 * np.bincount(which, sizes * is_retained) > self._table.header[Field.CHARGED]
        return list(owners[is_heavy].tolist())

    def _sum(self, chosen: Mask) -> Floats:
        return np.bincount(self._groups, self._sizes * chosen, self._others + 1).astype(np.float64)

    def _cutoffs(self, ranks: Integers, chosen: Mask, budgets: Floats) -> Integers:
        """Return for each group the highest rank of those chosen blocks of the sample that are over its budget."""
        cutoffs = np.zeros(len(budgets), np.int64)
        for group in np.flatnonzero(self._sum(chosen) > budgets).tolist():
            (members,) = (chosen & (self._groups == group)).nonzero()
            members = members[np.argsort(-ranks[members])]
            num_within = self._sizes[members].cumsum().searchsorted(budgets[group], "right")
            cutoffs[group] = ranks[members[min(num_within, len(members) - 1)]]
        return cutoffs


def _is_alone(rows: Rows, span: range, owners: set[int], writer: int) -> bool:
    """Return whether no share needs guarding, since there is none, or its tenant has the pool to itself."""
    if len(owners) != 1:
        return not owners
    return {writer, *rows.owner[span.start :: span.step].tolist()} - {NO_OWNER} <= owners


def _thinned(rows: Rows, span: range) -> Integers:
    """Return so few of the rows that numpy keeps the GIL. They are spread evenly over owners and their requests."""
    priorities = rows.priority[span.start :: span.step].tolist()
    owners = rows.owner[span.start :: span.step].tolist()
    order = sorted(sorted(range(len(span)), key=priorities.__getitem__), key=owners.__getitem__)
    stride = -(-len(span) // STEP)
    return np.array([span[index] for index in order[stride // 2 :: stride]])
