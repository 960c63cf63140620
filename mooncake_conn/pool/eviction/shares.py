"""Keeps each tenant's returning and retained blocks, up to an equal share of the pool.

The tenants with recent hits are a group each, and all others are one group. Nothing is reserved: blocks that are not
kept compete for the rest of the pool by their ranks alone. A sample of the rows tells which rank a group's block needs
to be within its share, so the cost follows neither the pool's size nor the number of salts.
"""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..index.table import NO_OWNER, Field, Integers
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

    def __init__(self, policy: Policy, sample: slice, writer: int) -> None:
        """`writer` is the owner that needs room."""
        table = policy.table
        rows = table.rows
        self._table = table
        self._now = int(time.time())
        owners = policy.tenants.with_shares()
        has_retained = table.header[Field.RETAINED_UNTIL] > self._now
        self._owners = np.union1d(owners, self._heavy_retainers(sample)) if has_retained else np.sort(owners)
        self._others = len(self._owners)  # The number of their group.
        self._writer = None if writer == NO_OWNER else self._groups_of(np.array([writer], np.uint32)).item()
        self._is_alone = not self._others or (self._others == 1 and not self._writer and self._has_only_first(sample))
        self._is_needed = not self._is_alone or has_retained
        if not self._is_needed:
            return
        blocks = self._read(sample, slice(None), policy.ranks(rows.priority[sample].copy(), rows.tick[sample]))
        self._groups = blocks.groups
        self._sizes = np.where(rows.key[sample] != 0, rows.size[sample], 0) * float(sample.step)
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

    def adjust(self, span: slice, chosen: Mask, ranks: Integers) -> tuple[Integers, Mask | slice]:
        """Return some rows' ranks, with the kept ones raised, and which of them the writer may evict."""
        if not self._is_needed:
            return ranks, slice(None)
        blocks = self._read(span, chosen, ranks)
        ranks, has_claim = self._claims(blocks)
        is_kept = has_claim & (ranks > self._min_kept[blocks.groups])
        may_evict = slice(None) if self._writer is None else ~is_kept | (blocks.groups == self._writer)
        return np.where(is_kept, ranks + RANKS_PER_TIER, blocks.ranks), may_evict

    def _claims(self, blocks: _Blocks) -> tuple[Integers, Mask]:
        """Return the ranks with the retained blocks raised, and which blocks a share may hold."""
        is_retained = blocks.is_retained & (blocks.ranks > self._min_retained[blocks.groups])
        may_return = blocks.has_returned | (blocks.is_recent & (blocks.ranks > self._min_new[blocks.groups]))
        has_share = (blocks.groups != self._others) & (not self._is_alone)
        return blocks.ranks + is_retained * RANKS_PER_TIER, is_retained | (may_return & has_share)

    def _read(self, span: slice, chosen: Mask | slice, ranks: Integers) -> _Blocks:
        rows = self._table.rows
        idle_seconds = self._now - rows.used[span][chosen].astype(np.int64)
        is_recent = (idle_seconds < 60 * RECENT_MINUTES) & (ranks > HIGHEST_DEAD_RANK)
        has_returned = is_recent & have_returned(rows.priority[span][chosen])
        is_retained = is_recent & (np.maximum(idle_seconds, 0) < rows.retained[span][chosen])
        return _Blocks(self._groups_of(rows.owner[span][chosen]), ranks, is_recent, has_returned, is_retained)

    def _groups_of(self, owners: NDArray[np.uint32]) -> Integers:
        places = self._owners.searchsorted(owners)
        return np.where(np.append(self._owners, np.uint32(0))[places] == owners, places, self._others)

    def _heavy_retainers(self, sample: slice) -> NDArray[np.uint32]:
        """One that retains a quarter of the pool is a group, hits or not, so that it cannot crowd out the others."""
        rows = self._table.rows
        sizes = rows.size[sample] * (rows.used[sample].astype(np.int64) + rows.retained[sample] > self._now)
        sizes *= rows.retained[sample] > 0
        owners, which = np.unique(rows.owner[sample], return_inverse=True)
        is_heavy = 4 * sample.step * np.bincount(which, sizes) > self._table.header[Field.CHARGED]
        return owners.compress(is_heavy)

    def _has_only_first(self, sample: slice) -> bool:
        owners = self._table.rows.owner[sample]
        return not ((owners != self._owners[0]) & (owners != NO_OWNER)).any()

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
