"""Reads and writes runs of blocks: lock a batch, copy it on several threads, let it go."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from . import segment
from .directory import File, UntrustedFileError, block_name
from .eviction import Stamps
from .mapping import Bytes, kept_mapping
from .slots import Claim, Slots
from .table import hash_keys, namespace_key
from .threads import for_each, quick_handovers

# What one call keeps locked and open at a time.
BATCH_BLOCKS, BATCH_BYTES = 64, 128 << 20

Copy = Callable[[int, Bytes], None]
"""Moves the block with this index to or from a payload. Runs on any thread, and must not keep the payload."""


@dataclass
class Outcome:
    num_blocks: int = 0  # The leading blocks that were read, or that are present after a write.
    num_bytes: int = 0  # Really copied.
    fault: str | None = None  # Why the next block failed: missing, busy, damaged, untrusted, full or error.


class WrongSizeError(ValueError):
    pass


class Miss(Exception):  # noqa: N818 - not an error
    """The argument is the fault."""


@dataclass(frozen=True)
class Run:
    """Some blocks of one namespace, with the size of each payload."""

    namespace: bytes
    hashes: Sequence[bytes]
    sizes: Sequence[int]
    checksums: Sequence[int] | None = None  # For a writer that has verified the payloads, and so knows them.

    def batches(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        step = max(1, min(BATCH_BLOCKS, BATCH_BYTES // max(max(self.sizes, default=1), 1)))
        return (indices[start : start + step] for start in range(0, len(indices), step))


def hold(slots: Slots, namespace: bytes, block_hash: bytes) -> File:
    """Open a block with a shared lock, which keeps it from eviction. Its content is not checked yet."""
    name = block_name(namespace, block_hash)
    try:
        file = slots.directory.open(name)
    except (FileNotFoundError, UntrustedFileError) as error:
        is_missing = isinstance(error, FileNotFoundError)
        was_listed = slots.forget_if_unnamed(name, hash_keys([block_hash]) ^ namespace_key(namespace))
        raise Miss("untrusted" if not is_missing else "damaged" if was_listed else "missing") from None
    try:
        if not file.try_lock(exclusive=False):
            raise Miss("busy")
        if not segment.is_safe_to_map(file):
            raise Miss(discard(slots, namespace, block_hash, file))
    except BaseException:
        file.close()
        raise
    return file


def discard(slots: Slots, namespace: bytes, block_hash: bytes, file: File) -> str:
    """Unpublish a held file that is not the block it should be, and return the fault."""
    name = block_name(namespace, block_hash)
    if not slots.directory.is_named(name, file):
        return "missing"  # It was recycled between our opening and our locking it.
    slots.forget(hash_keys([block_hash]) ^ namespace_key(namespace))
    slots.directory.unlink(name)
    return "damaged"


def read(slots: Slots, run: Run, copy: Copy, outcome: Outcome, *, verify: bool) -> None:
    for batch in run.batches(range(len(run.hashes))):
        _read_batch(slots, run, batch, copy, outcome, verify=verify)
        if outcome.fault:
            break
    if outcome.fault == "damaged":
        # Damage seldom comes alone. Finding all of it now lets one recomputation heal the chain.
        for index in range(outcome.num_blocks + 1, len(run.hashes)):
            with contextlib.suppress(WrongSizeError):
                _read_batch(slots, run, [index], lambda _index, _payload: None, Outcome(), verify=True)


def _read_batch(slots: Slots, run: Run, batch: Sequence[int], copy: Copy, outcome: Outcome, *, verify: bool) -> None:
    held: list[File] = []
    stored_sizes: dict[int, int] = {}

    def read_one(offset: int) -> None:
        index = batch[offset]
        key = segment.key_of(run.namespace, run.hashes[index])
        memory = kept_mapping(held[offset])
        payload = segment.payload_of(memory, key, verify=verify)
        if payload is not None and len(payload) == run.sizes[index]:
            copy(index, payload)
        elif payload is None or segment.payload_of(memory, key, verify=True) is None:
            return
        stored_sizes[offset] = len(payload)

    with quick_handovers(), contextlib.ExitStack() as files:
        try:
            for index in batch:
                held.append(files.enter_context(hold(slots, run.namespace, run.hashes[index])))
        except Miss as miss:
            outcome.fault = miss.args[0]
        for_each(read_one, len(held), sum(run.sizes[index] for index in batch[: len(held)]))
        for offset, (index, file) in enumerate(zip(batch, held, strict=False)):
            if offset not in stored_sizes:
                outcome.fault = discard(slots, run.namespace, run.hashes[index], file)
                return
            if stored_sizes[offset] != run.sizes[index]:
                raise WrongSizeError(
                    f"Block {index} has {stored_sizes[offset]} bytes, but its destination has {run.sizes[index]}. "
                    "Give a destination of the same size, or put the size among the namespace's facts."
                )
            outcome.num_blocks += 1
            outcome.num_bytes += run.sizes[index]


def write(slots: Slots, run: Run, copy: Copy, stamps: Stamps, outcome: Outcome) -> None:
    """Write the blocks that are missing, in order, up to the first that finds no room."""
    keys = hash_keys(run.hashes) ^ namespace_key(run.namespace)
    names = [block_name(run.namespace, block_hash) for block_hash in run.hashes]
    is_missing = slots.table.rows.find(keys) < 0
    for index in np.flatnonzero(~is_missing).tolist():
        if not slots.directory.exists(names[index]):
            is_missing[index] = True
            slots.forget_if_unnamed(names[index], keys[index : index + 1])

    def write_one(index: int, claim: Claim) -> None:
        key, memory = segment.key_of(run.namespace, run.hashes[index]), kept_mapping(claim.file)
        copy(index, segment.begin(memory, key, run.sizes[index]))
        segment.seal(memory, key, run.checksums[index] if run.checksums else None)

    def write_batch(batch: Sequence[int], files: contextlib.ExitStack) -> int:
        sizes = [segment.slot_bytes(run.sizes[index]) for index in batch]
        claims = slots.claim(sizes, stamps.tick, files, slots.block_budget())
        for index, claim in zip(batch, claims, strict=False):
            slots.table.rows.label(claim.slot, run.namespace, run.hashes[index], is_record=False)
        for_each(lambda offset: write_one(batch[offset], claims[offset]), len(claims), sum(sizes[: len(claims)]))
        for index, claim in zip(batch, claims, strict=False):
            outcome.num_blocks = index
            slots.publish(claim, names[index], keys[index : index + 1], stamps.values[index], stamps.tick)
            claim.file.close()
            outcome.num_blocks, outcome.num_bytes = index + 1, outcome.num_bytes + run.sizes[index]
        return len(claims)

    for batch in run.batches(np.flatnonzero(is_missing).tolist()):
        outcome.num_blocks = batch[0]
        if outcome.num_bytes and not slots.table.is_current():
            return  # Deleted meanwhile: no budget would count more blocks.
        with quick_handovers(), contextlib.ExitStack() as files:
            num_written = write_batch(batch, files)
        if num_written < len(batch):
            outcome.num_blocks, outcome.fault = batch[num_written], "full"
            return
    outcome.num_blocks = len(run.hashes)
