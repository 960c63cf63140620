"""Groups the idle rows that differ only in their positions, such as 128 neighbouring blocks of one request.

A cohort's last block has its lowest rank. So ranking one row of each shows where the victims are.
"""

from typing import NamedTuple

import numpy as np

from ..index.table import Integers, Rows
from ..segments import kernel


class Cohorts(NamedTuple):
    leaders: Integers  # The slot of each cohort's last block.
    stops: Integers  # Where each cohort ends in `slots`.
    slots: Integers
    # These two are of all the rows that were read, idle or not.
    latest_tick: int
    charged_bytes: int

    def members(self, number: int) -> list[int]:
        start = self.stops.item(number - 1) if number else 0
        return list(self.slots[start : self.stops.item(number)].tolist())


def find_cohorts(rows: Rows, span: range, tick: int, size: int) -> Cohorts:
    """A row is idle if it holds no record, and was not used since `tick`. A `size` leaves the other sizes out.

    In Python each row is a cohort of its own.
    """
    if kernel.is_native:
        *arrays, latest_tick, charged_bytes = kernel.native.find_cohorts(
            rows.memory, span.start, len(span), span.step, tick, size
        )
        leaders, stops, slots = (np.frombuffer(array, np.int64) for array in arrays)
        return Cohorts(leaders, stops, slots, latest_tick, charged_bytes)
    read = slice(span.start, span.stop, span.step)
    holds_record = (rows.is_record[read] != 0) & (rows.key[read] != 0)
    has_size = rows.size[read] == size if size else rows.size[read] > 0
    is_idle = has_size & (rows.tick[read] < tick) & ~holds_record
    slots = span.start + span.step * np.flatnonzero(is_idle)
    latest_tick = int(rows.tick[read].view(np.uint64).max())
    return Cohorts(slots, np.arange(1, len(slots) + 1), slots, latest_tick, int(rows.size[read].sum()))
