"""Copies for KV on a GPU, through bounded staging buffers. The compute stream never waits. Importable without vLLM.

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

from mooncake_conn.pool.eviction import Priorities
from mooncake_conn.pool.store import Store

from .copier import Copier
from .jobs import Job, Result, Transfer
from .pages import Pages

BUFFER_BYTES = 32 << 20
MAX_STAGING_BYTES = 1 << 30
NUM_LOAD_BUFFERS = 2


class Event(Protocol):
    def synchronize(self) -> None: ...


class Lane(Protocol):
    """A side stream of a device."""

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Allocate host memory that the device can copy to and from by itself."""

    def bind_thread(self) -> None:
        """Prepare the calling thread for waiting on this lane's events."""

    def mark(self) -> Event:
        """Return an event that completes with all the work given to the compute stream so far."""

    def run(self, after: Event, work: Callable[[], None]) -> Event:
        """Queue torch calls behind an event and the lane's earlier work, and return the event of their end."""


class CudaLane:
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

    def __init__(self, lane: Lane, groups: Mapping[int, Pages], memory: torch.Tensor) -> None:
        device, num_bytes = memory.device, len(memory)
        self._device, self._host = memory, lane.pinned(num_bytes, torch.uint8)
        self._host_ids = lane.pinned(num_bytes // min(pages.block_bytes for pages in groups.values()), torch.int64)
        self._device_ids = torch.empty_like(self._host_ids, device=device)
        self._groups = groups
        self._on_device = {group: pages.over(self._device) for group, pages in groups.items()}
        self.on_host = {group: pages.over(self._host) for group, pages in groups.items()}
        self.busy_until: Event | None = None

    @torch.inference_mode()
    def gather(self, group: int, block_ids: Sequence[int]) -> None:
        self._groups[group].gather(self._send_ids(block_ids), self._on_device[group])

    @torch.inference_mode()
    def download(self, group: int, count: int) -> None:
        num_bytes = count * self._groups[group].block_bytes
        self._host[:num_bytes].copy_(self._device[:num_bytes], non_blocking=True)

    @torch.inference_mode()
    def upload(self, group: int, block_ids: Sequence[int]) -> None:
        num_bytes = len(block_ids) * self._groups[group].block_bytes
        self._device[:num_bytes].copy_(self._host[:num_bytes], non_blocking=True)
        self._groups[group].scatter(self._send_ids(block_ids), self._on_device[group])

    def wait(self) -> None:
        if self.busy_until:
            self.busy_until.synchronize()

    def _send_ids(self, block_ids: Sequence[int]) -> torch.Tensor:
        """From pinned memory, since a copy from any other would wait for the stream."""
        count = len(block_ids)
        self._host_ids.numpy()[:count] = block_ids
        return self._device_ids[:count].copy_(self._host_ids[:count], non_blocking=True)


class Piece(NamedTuple):
    """The blocks of one save that are in one buffer, by their place there."""

    job: Job
    transfer: Transfer


class StagedCopier(Copier):
    def __init__(
        self,
        store: Store,
        groups: Mapping[int, Pages],
        stage: int = 0,
        *,
        memory: torch.Tensor,
        make_lane: Callable[[], Lane],
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        super().__init__(store, groups, stage)
        size = self._buffer_bytes = _buffer_bytes(buffer_bytes, (pages.block_bytes for pages in groups.values()))
        count = len(memory) // size if self._saved_groups else NUM_LOAD_BUFFERS
        self._load_lane, self._save_lane = make_lane(), make_lane()
        buffers = [Buffer(self._load_lane, groups, memory[index * size :][:size]) for index in range(count)]
        self._load_buffers, self._free_buffers = deque(buffers[:NUM_LOAD_BUFFERS]), deque(buffers[NUM_LOAD_BUFFERS:])
        self._loader = ThreadPoolExecutor(1, "mooncake-conn-load", self._load_lane.bind_thread)
        self._publisher = ThreadPoolExecutor(1, "mooncake-conn-save", self._save_lane.bind_thread)
        self._load_after: Event

    def load(self, job: Job) -> None:
        # Earlier kernels may still be writing to these blocks, for their last owner or to zero them.
        after = self._load_lane.mark()
        self._loader.submit(self._conclude, Result(job.id), functools.partial(self._load_staged, job, after))

    def save(self, jobs: Sequence[Job]) -> None:
        results = {job.id: self._start_save(job) for job in jobs}
        for group in self._saved_groups:
            for pieces, block_ids in self._batches(jobs, group):
                if self._free_buffers:
                    self._stage_batch(group, pieces, block_ids, results)
                else:
                    for piece in pieces:
                        results[piece.job.id].fault = "staging"
        self._publisher.submit(self._results.extend, list(results.values()))

    def close(self) -> None:
        self._loader.shutdown()
        self._publisher.shutdown()

    def _load_staged(self, job: Job, after: Event, result: Result) -> None:
        self._load_after = after
        try:
            self._load(job, result)
        finally:
            for buffer in self._load_buffers:
                buffer.wait()

    def _load_transfer(self, job: Job, transfer: Transfer, result: Result) -> None:
        group = transfer.group
        capacity = self._buffer_bytes // self._groups[group].block_bytes
        for start in range(0, len(transfer.hashes), capacity):
            self._load_buffers.rotate()
            buffer = self._load_buffers[0]
            buffer.wait()
            count = self._read(job, _part(transfer, start, start + capacity), buffer.on_host[group], result)
            if count:
                upload = functools.partial(buffer.upload, group, transfer.block_ids[start : start + count])
                buffer.busy_until = self._load_lane.run(self._load_after, upload)
            result.num_blocks += count
            if result.fault:
                return

    def _batches(self, jobs: Sequence[Job], group: int) -> Iterator[tuple[list[Piece], list[int]]]:
        """Pack the step's blocks of one group into buffers, so that many small saves take one gather."""
        capacity = self._buffer_bytes // self._groups[group].block_bytes
        pieces: list[Piece] = []
        block_ids: list[int] = []
        for job, transfer in (Piece(one, each) for one in jobs for each in one.transfers if each.group == group):
            cuts = [0, *range(capacity - len(block_ids), len(transfer.hashes), capacity), len(transfer.hashes)]
            for start, stop in itertools.pairwise(cuts):
                pieces.append(Piece(job, _part(transfer, start, stop, len(block_ids))))
                block_ids += transfer.block_ids[start:stop]
                if len(block_ids) == capacity:
                    yield pieces, block_ids
                    pieces, block_ids = [], []
        if pieces:
            yield pieces, block_ids

    def _stage_batch(self, group: int, pieces: list[Piece], block_ids: list[int], results: dict[int, Result]) -> None:
        buffer = self._free_buffers.popleft()
        buffer.gather(group, block_ids)
        download = functools.partial(buffer.download, group, len(block_ids))
        buffer.busy_until = self._save_lane.run(self._save_lane.mark(), download)
        self._publisher.submit(self._publish, buffer, pieces, results)

    def _publish(self, buffer: Buffer, pieces: list[Piece], results: dict[int, Result]) -> None:
        def write(piece: Piece, result: Result) -> None:
            buffer.wait()
            self._write(piece.job, piece.transfer, buffer.on_host[piece.transfer.group], result)

        for piece in pieces:
            self._attempt(results[piece.job.id], functools.partial(write, piece))
        self._free_buffers.append(buffer)


def _part(transfer: Transfer, start: int, stop: int, place: int = 0) -> Transfer:
    """Some of a transfer's blocks, as they lie in a buffer from `place` on."""
    hashes, stamps = transfer.hashes[start:stop], transfer.stamps
    stamps = stamps and Priorities(stamps.tick, stamps.stamps[start:stop])
    return transfer._replace(hashes=hashes, block_ids=range(place, place + len(hashes)), stamps=stamps)


def reserve(device: torch.device, step: Sequence[tuple[int, int]]) -> torch.Tensor | None:
    """Take a GPU's staging: room for one full step's KV, if that is no more than a quarter of its free memory.

    `step` has each cache group's bytes in a block, and its blocks in a step.
    """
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


def make_copier(store: Store, groups: Mapping[int, Pages], stage: int, memory: torch.Tensor | None) -> Copier:
    if memory is None:
        return Copier(store, groups, stage)
    return StagedCopier(store, groups, stage, memory=memory, make_lane=lambda: CudaLane(memory.device))
