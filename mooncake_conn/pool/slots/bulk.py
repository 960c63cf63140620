"""Writes a batch in one call of the native kernel, which evicts, copies and publishes on all free cores.

Python only chooses the slots beforehand, so a batch of any size gives the GIL up once. A write lease is the twin.
"""

import itertools
import time
from array import array

from ...errors import MissReason
from ..eviction.policy import Priorities
from ..eviction.victims import Candidate
from ..index.table import Field, Keys
from ..segments import copies, kernel, mapping, segment
from ..segments.buffers import Blocks, select
from .lease import BlockBatch, Outcome, missing_blocks
from .room import Room

_MISSING, _STORED, _PRESENT = range(3)  # A block is present if another writer was first.


def write_in_bulk(room: Room, batch: BlockBatch, blocks: Blocks, priorities: Priorities, outcome: Outcome) -> bool:
    """Store the missing blocks, up to the first that finds no room. Return False if leases must do the rest.

    They repair what the kernel stops at, such as a file that a killed writer has left.
    """
    slots = room.slots
    slots.directory.prepare_links()
    keys = batch.keys()
    missing = missing_blocks(slots, batch, keys)
    for size, run in itertools.groupby(missing, batch.sizes.__getitem__):
        indices = list(run)
        while indices:
            chosen = room.choose(segment.slot_bytes(size), len(indices))
            if not chosen:
                outcome.num_blocks = indices[0]
                outcome.reason = MissReason.FULL
                return True
            results, needs_repair = _store(room, batch, blocks, priorities, keys, indices[: len(chosen)], chosen)
            outcome.num_stored += results.count(_STORED)
            outcome.num_bytes += results.count(_STORED) * size
            if needs_repair:
                room.take_back(chosen)
                return False
            if _PRESENT in results:
                room.victims(segment.slot_bytes(size)).start_over()
            unstored = [index for index, result in zip(indices, results, strict=False) if result == _MISSING]
            indices = unstored + indices[len(results) :]
    outcome.num_blocks = len(batch)
    return True


def _store(
    room: Room,
    batch: BlockBatch,
    blocks: Blocks,
    priorities: Priorities,
    all_keys: Keys,
    indices: list[int],
    chosen: list[Candidate],
) -> tuple[bytearray, bool]:
    slots = room.slots
    table = slots.table
    rows = table.rows
    tick, values, tenant, retain_seconds = priorities
    keys = array("Q", map(all_keys.item, indices))
    hashes = [batch.hashes[index] for index in indices]
    sizes = [batch.sizes[indices[0]]] * len(indices)
    packed = array("q", [values[index] for index in indices]).tobytes()
    use = (tick, int(time.time()), room.owner, retain_seconds)
    # The other ranks of an engine choose the same victims at the same time, so the next ones go along as spares.
    candidates = array("q", itertools.chain(*chosen, *room.victims(segment.slot_bytes(sizes[0])).queued()))
    results, num_evicted, needs_repair = kernel.native.store_blocks(
        (slots.directory.for_kernel, rows.memory, slots.name_prefix, table.inode if room.may_grow else 0),
        (batch.namespace, hashes, sizes, *copies.for_kernel(select(blocks, indices))),
        (keys.tobytes(), packed, *use, segment.new_stamp(tenant)),
        candidates.tobytes(),
        mapping.max_kept_mappings(),
    )
    table.header[Field.EVICTIONS] += num_evicted
    if table.rows is not rows:  # It has doubled meanwhile, and the kernel knew only the old buckets.
        for slot in candidates[::2]:
            table.rows.index_if_lost(slot)
    return results, needs_repair
