"""Deletes a tier's blocks by their stamps: one tenant's, or the expired ones."""

from collections.abc import Callable
from typing import NamedTuple

from ..pool.segments import stamp
from ..pool.segments.stamp import Stamp, read_stamp
from .base import Tier
from .blocks import KEY

BATCH_KEYS = 1000


class Swept(NamedTuple):
    num_removed: int = 0
    num_unowned: int = 0  # Those that are left, and may be anyone's.


def sweep(tier: Tier, is_chosen: Callable[[Stamp], bool]) -> Swept:
    num_removed = 0
    num_unowned = 0
    chosen: list[str] = []
    for key, header in tier.list_headers(stamp.END):
        found = read_stamp(header)
        if found == Stamp() and not KEY.fullmatch(key):
            continue  # A write that has only just begun.
        if is_chosen(found):
            chosen.append(key)
            num_removed += 1
        else:
            num_unowned += found.tenant == stamp.UNKNOWN_TENANT
        if len(chosen) == BATCH_KEYS:
            tier.remove(chosen)
            chosen = []
    tier.remove(chosen)
    return Swept(num_removed, num_unowned)
