"""Reads and writes blocks, in one call of the kernel or lease by lease. A fault of the host ends up as a miss."""

import contextlib
from collections.abc import Generator, Iterator

from ..errors import MissReason
from .eviction.policy import Priorities
from .segments import copies, kernel
from .segments.buffers import Blocks
from .segments.directory import UntrustedFileError
from .segments.signals import deferred_signals
from .slots.bulk import write_in_bulk
from .slots.lease import (
    BlockBatch,
    Outcome,
    ReadLease,
    WriteLease,
    WrongSizeError,
    explain_miss,
)
from .slots.room import Room, Writer
from .store import Store


def read(store: Store, batch: BlockBatch, blocks: Blocks) -> Outcome:
    """Copy the batch's leading intact blocks to `blocks`."""
    outcome = Outcome()
    with deferred_signals(), store.attempt() as slots:
        if slots:
            count, is_corrupt = copies.read_blocks(
                slots.directory, batch.namespace, batch.hashes, batch.sizes, blocks, verify=store.settings.verify
            )
            outcome = Outcome(count, sum(batch.sizes[:count]))
            if count < len(batch):
                try:
                    outcome.reason = explain_miss(slots, batch[count:], is_corrupt=is_corrupt)
                except WrongSizeError as error:
                    raise error.after(count) from None
    _end_read(store, batch, outcome)
    return outcome


def write(store: Store, batch: BlockBatch, blocks: Blocks, priorities: Priorities) -> Outcome:
    """Store the blocks that are missing, in order, up to the first that finds no room."""
    outcome = Outcome()
    with _room_for(store, batch, priorities, outcome) as room:
        if room and not (kernel.is_native and write_in_bulk(room, batch, blocks, priorities, outcome)):
            with contextlib.closing(_write_leases(room, batch, priorities, outcome)) as leases:
                for span, lease in leases:
                    lease.copy_from(blocks[span])
                    lease.commit()
    return outcome


@contextlib.contextmanager
def reading(store: Store, batch: BlockBatch, outcome: Outcome) -> Iterator[Iterator[tuple[slice, ReadLease]]]:
    """Yield the leases for a batch, each with its span of it, up to the first miss. They add up in `outcome`."""

    def leases() -> Generator[tuple[slice, ReadLease], None, None]:
        for span in batch.lease_spans():
            if not slots or outcome.reason:
                return
            with ReadLease(slots, batch[span], verify=store.settings.verify) as lease:
                yield span, lease
            outcome.add(lease.outcome)

    with deferred_signals(), store.attempt() as slots, contextlib.closing(leases()) as opened:
        try:
            yield opened
        except WrongSizeError as error:
            raise error.after(outcome.num_blocks) from None
    _end_read(store, batch, outcome)


@contextlib.contextmanager
def writing(
    store: Store, batch: BlockBatch, priorities: Priorities, outcome: Outcome
) -> Iterator[Iterator[tuple[slice, WriteLease]]]:
    """Yield the leases for a batch, each with its span of it, until the pool is full. They add up in `outcome`."""
    with (
        _room_for(store, batch, priorities, outcome) as room,
        contextlib.closing(_write_leases(room, batch, priorities, outcome)) as leases,
    ):
        yield leases


def scrub(store: Store, batch: BlockBatch) -> None:
    """Unpublish every damaged block of a batch. Damage seldom comes alone, and one recomputation can heal it all."""
    with deferred_signals(), store.attempt() as slots:
        if not slots:
            return
        for index in range(len(batch)):
            with contextlib.suppress(WrongSizeError), ReadLease(slots, batch[index : index + 1], verify=True) as lease:
                lease.payloads()


@contextlib.contextmanager
def _room_for(store: Store, batch: BlockBatch, priorities: Priorities, outcome: Outcome) -> Iterator[Room | None]:
    with deferred_signals(), store.attempt() as slots:
        try:
            yield Room(slots, priorities.tick, Writer.BLOCKS, priorities.tenant) if slots else None
        except UntrustedFileError:
            outcome.reason = MissReason.UNTRUSTED
            raise
        if slots and outcome.reason == MissReason.FULL:
            store.warn_if_oversized(slots, batch.sizes[outcome.num_blocks])
    _conclude(outcome, batch)


def _write_leases(
    room: Room | None, batch: BlockBatch, priorities: Priorities, outcome: Outcome
) -> Generator[tuple[slice, WriteLease], None, None]:
    for span in batch.lease_spans():
        if not room or outcome.reason:
            return
        lease = WriteLease(room, batch[span], priorities.within(span))
        try:
            with lease:
                yield span, lease
        finally:
            outcome.add(lease.outcome)


def _end_read(store: Store, batch: BlockBatch, outcome: Outcome) -> None:
    if outcome.reason == MissReason.DAMAGED:
        scrub(store, batch[outcome.num_blocks + 1 :])
    store.report(outcome.reason)
    _conclude(outcome, batch)


def _conclude(outcome: Outcome, batch: BlockBatch) -> None:
    if outcome.num_blocks < len(batch) and outcome.reason is None:
        outcome.reason = MissReason.ERROR
