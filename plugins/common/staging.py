"""Copies for KV on a GPU. The model's thread only records an event, and the compute stream never waits.

Loads and saves each have a thread, a side stream, a buffer on the device and two pinned buffers. One pinned buffer is
in flight while the thread copies between the other and the pool. What does not fit waits in its own blocks.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mooncake_conn.client import CacheClient, Outcome, Transfer
from mooncake_conn.errors import MissReason

from .chunks import INDEX_BYTES, ChunkTable
from .copier import Copier, CopierMemory, DirectCopier
from .errors import UnsupportedError
from .jobs import Job, JobResult
from .layout import KVLayout
from .pool_io import PoolIO
from .streams import CopyStream, CudaStream, Event

BUFFER_BYTES = 32 << 20  # A power of two, since torch rounds pinned allocations up to those.
NUM_PINNED_BUFFERS = 2


class PinnedBuffer:
    """Room for some blocks' payloads, and at its end for the rows that they have on the device."""

    def __init__(self, memory: torch.Tensor, layouts: Mapping[int, KVLayout]) -> None:
        self.memory = memory
        self.layouts = {group_id: layout.over(memory) for group_id, layout in layouts.items()}
        self.busy_until: Event | None = None

    def wait(self) -> None:
        event = self.busy_until
        self.busy_until = None
        if event:
            event.synchronize()


class Staging:
    """The buffers and the stream of one direction. Use it from its own thread."""

    def __init__(
        self, stream: CopyStream, layouts: Mapping[int, KVLayout], tables: Mapping[int, ChunkTable], buffer_bytes: int
    ) -> None:
        self.stream = stream
        self._tables = tables
        device = next(iter(layouts.values())).device
        self._on_device = torch.empty(buffer_bytes, dtype=torch.uint8, device=device)
        least_bytes = max(buffer_bytes, *map(_staged_bytes, tables.values()))
        self._pinned_bytes = least_bytes if least_bytes == buffer_bytes else 1 << (least_bytes - 1).bit_length()
        self._ring = deque(PinnedBuffer(stream.pinned(self._pinned_bytes), layouts) for _ in range(NUM_PINNED_BUFFERS))
        self.memory = CopierMemory(buffer_bytes, NUM_PINNED_BUFFERS * self._pinned_bytes)

    def capacity(self, group_id: int) -> int:
        """Return how many blocks a pinned buffer holds."""
        return self._pinned_bytes // _staged_bytes(self._tables[group_id])

    def next_buffer(self) -> PinnedBuffer:
        self._ring.rotate()
        self._ring[0].wait()
        return self._ring[0]

    def download(self, buffer: PinnedBuffer, group_id: int, block_ids: Sequence[int], after: Event) -> None:
        self._start(self._download, buffer, self._tables[group_id], block_ids, after)

    def upload(self, buffer: PinnedBuffer, group_id: int, block_ids: Sequence[int], after: Event) -> None:
        self._start(self._upload, buffer, self._tables[group_id], block_ids, after)

    def wait(self) -> None:
        """Wait for every buffer, and only then raise if a copy has failed."""
        with contextlib.ExitStack() as waits:
            for buffer in self._ring:
                waits.callback(buffer.wait)

    def _start(
        self, move: Callable[..., None], buffer: PinnedBuffer, table: ChunkTable, block_ids: Sequence[int], after: Event
    ) -> None:
        rows = table.locate(block_ids)
        # They go through pinned memory too, since a copy from any other would wait for the stream.
        pinned_rows = _last_indices(buffer.memory, len(rows))
        pinned_rows.numpy()[:] = rows
        try:
            buffer.busy_until = self.stream.run(after, functools.partial(move, table, pinned_rows, buffer.memory))
        except Exception:
            self.stream.run(after, lambda: None).synchronize()  # Part of the copy may have been queued.
            raise

    @torch.inference_mode()
    def _download(self, table: ChunkTable, pinned_rows: torch.Tensor, payloads: torch.Tensor) -> None:
        for rows, on_device, on_host in self._windows(table, pinned_rows, payloads):
            table.gather(rows, on_device)
            on_host.copy_(on_device, non_blocking=True)

    @torch.inference_mode()
    def _upload(self, table: ChunkTable, pinned_rows: torch.Tensor, payloads: torch.Tensor) -> None:
        for rows, on_device, on_host in self._windows(table, pinned_rows, payloads):
            on_device.copy_(on_host, non_blocking=True)
            table.scatter(rows, on_device)

    def _windows(
        self, table: ChunkTable, pinned_rows: torch.Tensor, payloads: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Pass a batch through the device's buffer. That takes one turn, unless a single block is larger."""
        capacity = len(self._on_device) // (table.chunk_bytes + INDEX_BYTES)
        for start in range(0, len(pinned_rows), capacity):
            count = min(capacity, len(pinned_rows) - start)
            rows = _last_indices(self._on_device, count)
            rows.copy_(pinned_rows[start : start + count], non_blocking=True)
            on_host = payloads[start * table.chunk_bytes : (start + count) * table.chunk_bytes]
            yield rows, self._on_device[: len(on_host)], on_host


@dataclass(eq=False)
class Save:
    job: Job
    outcome: Outcome


class Piece(NamedTuple):
    """The blocks of one save that are in one pinned buffer, by their index there."""

    save: Save
    transfer: Transfer


class SaveBatch(NamedTuple):
    group_id: int
    pieces: list[Piece]
    block_ids: list[int]
    after: Event


class StagedCopier:
    def __init__(
        self,
        client: CacheClient,
        layouts: Mapping[int, KVLayout],
        stage: int = 0,
        *,
        make_stream: Callable[[], CopyStream],
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        self.io = PoolIO(client, layouts, stage)
        self._results: deque[JobResult] = deque()
        tables = {group_id: ChunkTable(layout.bundles) for group_id, layout in layouts.items()}
        self._uploads = Staging(make_stream(), layouts, tables, buffer_bytes)
        self._downloads = Staging(make_stream(), layouts, tables, buffer_bytes)
        self.memory = CopierMemory(*map(sum, zip(self._uploads.memory, self._downloads.memory, strict=True)))
        self._loader = _start_thread("mooncake-conn-load", self._uploads.stream)
        self._saver = _start_thread("mooncake-conn-save", self._downloads.stream)
        self._wanted_loads: set[int] = set()
        self._load_after: Event
        self._saves: dict[int, Save] = {}  # Those with no result yet. Whichever thread pops one gives its result.
        self._save_queue: deque[Iterator[SaveBatch]] = deque()

    def load(self, job: Job) -> None:
        # Earlier kernels may still be writing to these blocks, for their last owner or to zero them.
        after = self._uploads.stream.mark()
        self._wanted_loads.add(job.id)
        self._loader.submit(self._run_load, job, after)

    def save(self, jobs: Sequence[Job]) -> None:
        after = self._downloads.stream.mark()
        saves = [Save(job, self.io.start_save(job)) for job in jobs]
        for save in saves:
            self._saves[save.job.id] = save
            self._end_if_done(save)
        self._save_queue.append(self._batches(saves, after))
        self._saver.submit(self._run_saves)

    def cancel(self, job_ids: Collection[int]) -> None:
        self._wanted_loads.difference_update(job_ids)
        for job_id in job_ids:
            # A save ends at once, whatever its thread waits for. What is still in flight is never published.
            save = self._saves.pop(job_id, None)
            if save:
                self._results.append(JobResult(job_id, replace(save.outcome, reason=MissReason.CANCELLED)))

    def drain(self, timeout: float | None = None) -> None:
        wait([thread.submit(lambda: None) for thread in (self._loader, self._saver)], timeout)

    def take_results(self) -> list[JobResult]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def close(self) -> None:
        self._loader.shutdown()
        self._saver.shutdown()

    # On the loads' thread.

    def _run_load(self, job: Job, after: Event) -> None:
        self._load_after = after
        outcome = Outcome()
        with self.io.attempt(outcome):
            try:
                self.io.load(job, outcome, self._upload)
            finally:
                self._uploads.wait()
        self._wanted_loads.discard(job.id)
        self._results.append(JobResult(job.id, outcome))

    def _upload(self, job: Job, transfer: Transfer, _: KVLayout) -> Outcome:
        group_id = transfer.group_id
        capacity = self._uploads.capacity(group_id)
        total = Outcome()
        for start in range(0, len(transfer.hashes), capacity):
            buffer = self._uploads.next_buffer()
            if job.id not in self._wanted_loads:
                total.reason = MissReason.CANCELLED
                break
            outcome = self.io.read(job, _part(transfer, start, start + capacity), buffer.layouts[group_id])
            if outcome.num_blocks:
                block_ids = transfer.block_ids[start : start + outcome.num_blocks]
                self._uploads.upload(buffer, group_id, block_ids, self._load_after)
            total.add(outcome)
            if total.reason:
                break
        return total

    # On the saves' thread.

    def _batches(self, saves: Sequence[Save], after: Event) -> Iterator[SaveBatch]:
        """Pack a step's blocks into buffers, group by group, so that many small saves take one kernel."""
        for group_id in self.io.saved_layouts:
            capacity = self._downloads.capacity(group_id)
            batch = SaveBatch(group_id, [], [], after)
            whole = [Piece(save, each) for save in saves for each in save.job.transfers if each.group_id == group_id]
            for save, transfer in whole:
                count = len(transfer.hashes)
                cuts = [0, *range(capacity - len(batch.block_ids), count, capacity), count]
                for start, stop in itertools.pairwise(cuts):
                    if not self._is_open(save):
                        break
                    batch.pieces.append(Piece(save, _part(transfer, start, stop, len(batch.block_ids))))
                    batch.block_ids.extend(transfer.block_ids[start:stop])
                    if len(batch.block_ids) == capacity:
                        yield batch
                        batch = SaveBatch(group_id, [], [], after)
            if batch.block_ids:
                yield batch

    def _run_saves(self) -> None:
        """Empty the queue. Each batch is on its way from the device while the one before it is published."""
        in_flight = self._download_next()
        while in_flight:
            following = self._download_next()
            self._publish(*in_flight)
            in_flight = following or self._download_next()

    def _download_next(self) -> tuple[SaveBatch, PinnedBuffer, Outcome] | None:
        while self._save_queue:
            batch = next(self._save_queue[0], None)
            if batch is None:
                self._save_queue.popleft()
                continue
            buffer = self._downloads.next_buffer()
            download = Outcome()
            with self.io.attempt(download):
                self._downloads.download(buffer, batch.group_id, batch.block_ids, batch.after)
            return batch, buffer, download
        return None

    def _publish(self, batch: SaveBatch, buffer: PinnedBuffer, download: Outcome) -> None:
        with self.io.attempt(download):
            buffer.wait()
        for save, transfer in batch.pieces:
            # A save that is open now has had its blocks to itself until they arrived. Any other may have lost them.
            if not self._is_open(save):
                continue
            save.outcome.reason = download.reason
            if not download.reason:
                with self.io.attempt(save.outcome):
                    save.outcome.add(self.io.write(save.job, transfer, buffer.layouts[batch.group_id]))
            self._end_if_done(save)

    def _is_open(self, save: Save) -> bool:
        return self._saves.get(save.job.id) is save

    def _end_if_done(self, save: Save) -> None:
        is_done = save.outcome.reason is not None or save.outcome.num_blocks == save.job.num_blocks
        if is_done and self._saves.pop(save.job.id, None) is not None:
            self._results.append(JobResult(save.job.id, save.outcome))


def make_copier(client: CacheClient, layouts: Mapping[int, KVLayout], stage: int = 0) -> Copier:
    """Return the copier for one rank's KV, given by cache group, on whichever device it is."""
    device = next(iter(layouts.values())).device
    if device.type == "cpu":
        return DirectCopier(client, layouts, stage)
    if device.type != "cuda":
        raise UnsupportedError(f"its KV is on a device of type {device.type}, and not a CPU or CUDA")
    return StagedCopier(client, layouts, stage, make_stream=lambda: CudaStream(device))


def _start_thread(name: str, stream: CopyStream) -> ThreadPoolExecutor:
    """Start it now. If that failed under a job, the job would get no result, or would run after it had failed."""
    thread = ThreadPoolExecutor(1, name)
    thread.submit(stream.bind_thread).result()
    return thread


def _staged_bytes(table: ChunkTable) -> int:
    return table.chunks_per_block * (table.chunk_bytes + INDEX_BYTES)


def _last_indices(memory: torch.Tensor, count: int) -> torch.Tensor:
    return memory[len(memory) - count * INDEX_BYTES :].view(torch.int64)


def _part(transfer: Transfer, start: int, stop: int, first_index: int = 0) -> Transfer:
    """Return some of a transfer's blocks, as they lie in a buffer from `first_index` on."""
    hashes = transfer.hashes[start:stop]
    priorities = transfer.priorities and transfer.priorities.within(slice(start, stop))
    block_ids = range(first_index, first_index + len(hashes))
    return transfer._replace(hashes=hashes, block_ids=block_ids, priorities=priorities)
