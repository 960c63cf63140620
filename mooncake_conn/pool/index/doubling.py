"""Doubles a large table while other processes go on writing.

Doing it at once would hold the pool-wide lock for longer than they wait for it. So it starts while they still have free
rows, and takes the lock for one slice at a time. Nobody reads the new half until the header counts it.
"""

import os
import time
from collections.abc import Sequence

import numpy as np

from ..segments.mapping import map_file
from .table import MAX_SLOTS, ROW, Field, Keys, Rows, Table, table_bytes

SLICE_ROWS = 8192  # A table no larger than this doubles at once.
PAUSE_SECONDS = 0.001  # Longer than the interval at which a waiter tries the lock.


def is_due(table: Table, charged: Sequence[int], slot_bytes: int, allowed_bytes: int) -> bool:
    """Return whether the process that has just charged these rows should double a large table.

    One row falls to one process, so only that one starts early. If it fails, whoever finds no free row starts again.
    """
    count = table.rows.count
    if not SLICE_ROWS < count < MAX_SLOTS:
        return False
    num_free = count - table.header[Field.FIRST_FREE]
    if num_free > 0 and count - count // 8 not in charged:
        return False
    return table.used_bytes + (num_free + 1) * slot_bytes + count * ROW.itemsize <= allowed_bytes


def double_in_slices(table: Table, timeout: float) -> bool:
    """Return whether the table has grown, by our work or by another process's."""
    rows = table.rows
    count = rows.count
    keys_before = rows.key.copy()
    doubled = None
    start = 0
    while start < count:
        time.sleep(PAUSE_SECONDS)
        with table.locked(timeout) as file:
            if table.header[Field.NUM_ROWS] != count:
                break
            if table.used_bytes + count * ROW.itemsize > table.capacity:
                os.ftruncate(file.fd, table_bytes(count))
                return False
            if os.fstat(file.fd).st_size < table_bytes(count + start):
                start = 0  # A holder of the lock has died, and the next one has cut our slices off.
            os.posix_fallocate(file.fd, table_bytes(count + start), SLICE_ROWS * ROW.itemsize)
            doubled = doubled or Rows(map_file(file, table_bytes(2 * count), populate=False))
            doubled.copy_buckets(start, start + SLICE_ROWS)
            start += SLICE_ROWS
            if start == count:
                table.header[Field.NUM_ROWS] = 2 * count
    _index_latecomers(table.rows, keys_before)
    return True


def _index_latecomers(rows: Rows, keys_before: Keys) -> None:
    """Add the blocks that were published after their bucket was copied."""
    slots = np.flatnonzero(rows.key[: len(keys_before)] != keys_before)
    keys = rows.key[slots]
    is_lost = (keys != 0) & (rows.find(keys) < 0)
    for slot, key in zip(slots[is_lost].tolist(), keys[is_lost].tolist(), strict=True):
        rows.add_to_index(slot, key)
