"""Copies for KV on a GPU, through bounded staging buffers. The compute stream never waits.

A save gathers its blocks on the compute stream, which orders the copy before any reuse of them. A side stream takes
them to pinned memory, and a thread publishes them. A load fills one pinned buffer while the last is in flight.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch

from mooncake_conn.client import CacheClient, Outcome, Transfer
from mooncake_conn.errors import MissReason

from .copier import Copier, DirectCopier
from .jobs import Job, JobResult
from .layout import KVLayout

BUFFER_BYTES = 32 << 20
MAX_STAGING_BYTES = 1 << 30
NUM_LOAD_BUFFERS = 2


class Event(Protocol):
    def synchronize(self) -> None: ...


class CopyStream(Protocol):
    """A side stream of a device."""

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Allocate host memory that the device can copy to and from by itself."""

    def bind_thread(self) -> None:
        """Prepare the calling thread for waiting on this stream's events."""

    def mark(self) -> Event:
        """Return an event that completes with all the work given to the compute stream so far."""

    def run(self, after: Event, work: Callable[[], None]) -> Event:
        """Queue torch calls behind an event and the stream's earlier work, and return the event of their end."""


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._device)  # Or its first call would make a context on GPU 0.

    def mark(self) -> Event:
        return self._record(torch.cuda.current_stream(self._device))

    def run(self, after: Event, work: Callable[[], None]) -> Event:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(after)  # type: ignore[arg-type]
            work()
            return self._record(self._stream)

    @staticmethod
    def _record(stream: torch.cuda.Stream) -> Event:
        # Blocking, so that a thread that waits for it sleeps instead of spinning.
        event: Event = stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]
        return event


class Buffer:
    """Room for some blocks and their ids, on the device and in pinned memory alike."""

    def __init__(self, stream: CopyStream, layouts: Mapping[int, KVLayout], memory: torch.Tensor) -> None:
        device, num_bytes = memory.device, len(memory)
        self._device, self._host = memory, stream.pinned(num_bytes, torch.uint8)
        self._host_ids = stream.pinned(num_bytes // min(layout.block_bytes for layout in layouts.values()), torch.int64)
        self._device_ids = torch.empty_like(self._host_ids, device=device)
        self._layouts = layouts
        self._on_device = {group_id: layout.over(self._device) for group_id, layout in layouts.items()}
        self.on_host = {group_id: layout.over(self._host) for group_id, layout in layouts.items()}
        self.busy_until: Event | None = None

    @torch.inference_mode()
    def gather(self, group_id: int, block_ids: Sequence[int]) -> None:
        self._layouts[group_id].gather(self._send_ids(block_ids), self._on_device[group_id])

    @torch.inference_mode()
    def download(self, group_id: int, count: int) -> None:
        num_bytes = count * self._layouts[group_id].block_bytes
        self._host[:num_bytes].copy_(self._device[:num_bytes], non_blocking=True)

    @torch.inference_mode()
    def upload(self, group_id: int, block_ids: Sequence[int]) -> None:
        num_bytes = len(block_ids) * self._layouts[group_id].block_bytes
        self._device[:num_bytes].copy_(self._host[:num_bytes], non_blocking=True)
        self._layouts[group_id].scatter(self._send_ids(block_ids), self._on_device[group_id])

    def wait(self) -> None:
        if self.busy_until:
            self.busy_until.synchronize()

    def _send_ids(self, block_ids: Sequence[int]) -> torch.Tensor:
        """From pinned memory, since a copy from any other would wait for the stream."""
        count = len(block_ids)
        self._host_ids.numpy()[:count] = block_ids
        return self._device_ids[:count].copy_(self._host_ids[:count], non_blocking=True)


class Piece(NamedTuple):
    """The blocks of one save that are in one buffer, by their index there."""

    job: Job
    transfer: Transfer


class StepSize(NamedTuple):
    """The KV that one cache group can gain in a step."""

    block_bytes: int
    num_blocks: int


class StagedCopier(DirectCopier):
    def __init__(
        self,
        client: CacheClient,
        layouts: Mapping[int, KVLayout],
        stage: int = 0,
        *,
        memory: torch.Tensor,
        make_stream: Callable[[], CopyStream],
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        super().__init__(client, layouts, stage)
        self._buffer_bytes = _buffer_bytes(buffer_bytes, (layout.block_bytes for layout in layouts.values()))
        count = len(memory) // self._buffer_bytes if self._saved_layouts else NUM_LOAD_BUFFERS
        self._load_stream = make_stream()
        self._save_stream = make_stream()
        buffers = [Buffer(self._load_stream, layouts, part) for part in torch.split(memory, self._buffer_bytes)[:count]]
        self._load_buffers = deque(buffers[:NUM_LOAD_BUFFERS])
        self._free_buffers = deque(buffers[NUM_LOAD_BUFFERS:])
        self._loader = ThreadPoolExecutor(1, "mooncake-conn-load", self._load_stream.bind_thread)
        self._publisher = ThreadPoolExecutor(1, "mooncake-conn-save", self._save_stream.bind_thread)
        self._load_after: Event

    def load(self, job: Job) -> None:
        # Earlier kernels may still be writing to these blocks, for their last owner or to zero them.
        self._loader.submit(self._load_staged, job, self._load_stream.mark())

    def save(self, jobs: Sequence[Job]) -> None:
        outcomes = {job.id: self._start_save(job) for job in jobs}
        for group_id in self._saved_layouts:
            for pieces, block_ids in self._batches(jobs, group_id):
                if self._free_buffers:
                    self._stage_batch(group_id, pieces, block_ids, outcomes)
                else:
                    for piece in pieces:
                        outcomes[piece.job.id].reason = MissReason.STAGING
        self._publisher.submit(self._results.extend, list(itertools.starmap(JobResult, outcomes.items())))

    def drain(self) -> None:
        self._loader.submit(int).result()
        self._publisher.submit(int).result()

    def close(self) -> None:
        self._loader.shutdown()
        self._publisher.shutdown()

    def _load_staged(self, job: Job, after: Event) -> None:
        self._load_after = after
        outcome = Outcome()
        with self._attempt(outcome):
            try:
                self._load(job, outcome)
            finally:
                for buffer in self._load_buffers:
                    buffer.wait()
        self._results.append(JobResult(job.id, outcome))

    def _load_transfer(self, job: Job, transfer: Transfer) -> Outcome:
        group_id = transfer.group_id
        capacity = self._buffer_bytes // self._layouts[group_id].block_bytes
        total = Outcome()
        for start in range(0, len(transfer.hashes), capacity):
            self._load_buffers.rotate()
            buffer = self._load_buffers[0]
            buffer.wait()
            outcome = self._read(job, _part(transfer, start, start + capacity), buffer.on_host[group_id])
            if outcome.num_blocks:
                block_ids = transfer.block_ids[start : start + outcome.num_blocks]
                upload = functools.partial(buffer.upload, group_id, block_ids)
                buffer.busy_until = self._load_stream.run(self._load_after, upload)
            total.add(outcome)
            if total.reason:
                break
        return total

    def _batches(self, jobs: Sequence[Job], group_id: int) -> Iterator[tuple[list[Piece], list[int]]]:
        """Pack the step's blocks of one group into buffers, so that many small saves take one gather."""
        capacity = self._buffer_bytes // self._layouts[group_id].block_bytes
        pieces: list[Piece] = []
        block_ids: list[int] = []
        whole = [Piece(job, each) for job in jobs for each in job.transfers if each.group_id == group_id]
        for job, transfer in whole:
            cuts = [0, *range(capacity - len(block_ids), len(transfer.hashes), capacity), len(transfer.hashes)]
            for start, stop in itertools.pairwise(cuts):
                pieces.append(Piece(job, _part(transfer, start, stop, len(block_ids))))
                block_ids += transfer.block_ids[start:stop]
                if len(block_ids) == capacity:
                    yield pieces, block_ids
                    pieces = []
                    block_ids = []
        if pieces:
            yield pieces, block_ids

    def _stage_batch(
        self, group_id: int, pieces: list[Piece], block_ids: list[int], outcomes: dict[int, Outcome]
    ) -> None:
        buffer = self._free_buffers.popleft()
        buffer.gather(group_id, block_ids)
        download = functools.partial(buffer.download, group_id, len(block_ids))
        buffer.busy_until = self._save_stream.run(self._save_stream.mark(), download)
        self._publisher.submit(self._publish, buffer, pieces, outcomes)

    def _publish(self, buffer: Buffer, pieces: list[Piece], outcomes: dict[int, Outcome]) -> None:
        for job, transfer in pieces:
            with self._attempt(outcomes[job.id]):
                buffer.wait()
                outcomes[job.id].add(self._write(job, transfer, buffer.on_host[transfer.group_id]))
        self._free_buffers.append(buffer)


def _part(transfer: Transfer, start: int, stop: int, first_index: int = 0) -> Transfer:
    """Return some of a transfer's blocks, as they lie in a buffer from `first_index` on."""
    hashes = transfer.hashes[start:stop]
    priorities = transfer.priorities and transfer.priorities.within(slice(start, stop))
    block_ids = range(first_index, first_index + len(hashes))
    return transfer._replace(hashes=hashes, block_ids=block_ids, priorities=priorities)


def reserve(device: torch.device, step: Sequence[StepSize]) -> torch.Tensor | None:
    """Take a GPU's staging: room for one full step's KV, if that is no more than a quarter of its free memory."""
    if device.type != "cuda":
        return None
    buffer_bytes = _buffer_bytes(BUFFER_BYTES, (size for size, _ in step))
    num_save_buffers = sum(count // (buffer_bytes // size) + 1 for size, count in step)
    wanted = (NUM_LOAD_BUFFERS + num_save_buffers) * buffer_bytes
    allowed = min(wanted, MAX_STAGING_BYTES, torch.cuda.mem_get_info(device)[0] // 4)
    count = max(allowed // buffer_bytes, NUM_LOAD_BUFFERS + 1)
    return torch.empty(count * buffer_bytes, dtype=torch.uint8, device=device)


def _buffer_bytes(least: int, block_bytes: Iterable[int]) -> int:
    return -(-max(least, *block_bytes) // 8) * 8  # Whole words.


def make_copier(
    client: CacheClient, layouts: Mapping[int, KVLayout], stage: int = 0, memory: torch.Tensor | None = None
) -> Copier:
    """Return the copier for one rank's KV, given by cache group, on whichever device it is. Hosts omit `memory`."""
    if memory is None:
        device = next(iter(layouts.values())).device
        memory = reserve(device, [StepSize(layout.block_bytes, 1) for layout in layouts.values()])
    if memory is None:
        return DirectCopier(client, layouts, stage)
    return StagedCopier(client, layouts, stage, memory=memory, make_stream=lambda: CudaStream(memory.device))
