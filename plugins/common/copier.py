"""Copies between one rank's blocks and the pool, for KV in host memory."""

import contextlib
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from mooncake_conn.client import BlockBatch, CacheClient, Outcome, Transfer, part_namespace
from mooncake_conn.errors import MissReason, logger
from mooncake_conn.settings import format_size

from .jobs import Job, JobResult
from .layout import KVLayout


class CopierMemory(NamedTuple):
    """What a copier takes for as long as it lives."""

    device_bytes: int = 0
    pinned_bytes: int = 0

    def describe(self) -> str:
        device, pinned = map(format_size, self)
        return f"Each rank's copies take {device} of GPU memory and {pinned} of pinned memory."


class Copier(Protocol):
    """Runs one rank's jobs. Get one from `staging.make_copier`, and call it from one thread.

    Each job gets exactly one result, whatever happens, and results come in any order. Until then the job's blocks are
    the copier's: the host must not reuse them, also if their request ends. A job's copies come after all that the
    caller has queued on the device's current stream. Only `drain` and `close` wait for the device.
    """

    memory: CopierMemory

    def load(self, job: Job) -> None:
        """Start to fill the job's blocks."""

    def save(self, jobs: Sequence[Job]) -> None:
        """Start to store the jobs' blocks. Saves run in the order in which they were given."""

    def cancel(self, job_ids: Collection[int]) -> None:
        """Make these jobs end soon, with `MissReason.CANCELLED` unless they finish first. Others' ids are ignored."""

    def drain(self, timeout: float | None = None) -> None:
        """Wait until every job has its result and no copy is in flight. Cancel them first to make that quick."""

    def take_results(self) -> list[JobResult]:
        """Return the results of the jobs that have ended since the last call."""

    def close(self) -> None:
        """Wait for the jobs under way, and end the copier's threads."""


class DirectCopier:
    """Copies at once, on the caller's thread. On a CPU a background copy would only take the model's cores."""

    memory = CopierMemory()

    def __init__(self, client: CacheClient, layouts: Mapping[int, KVLayout], stage: int = 0) -> None:
        self._client = client
        self._layouts = layouts  # By cache group, for those with layers in this pipeline stage.
        self._saved_layouts = {group_id: layout for group_id, layout in layouts.items() if not layout.is_replica}
        self._stage = stage
        self._results: deque[JobResult] = deque()
        self._has_logged_error = False

    def load(self, job: Job) -> None:
        outcome = Outcome()
        with self._attempt(outcome):
            self._load(job, outcome)
        self._results.append(JobResult(job.id, outcome))

    def save(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            outcome = self._start_save(job)
            with self._attempt(outcome):
                for transfer in job.transfers:
                    if transfer.group_id in self._saved_layouts:
                        outcome.add(self._write(job, transfer, self._saved_layouts[transfer.group_id]))
            self._results.append(JobResult(job.id, outcome))

    def cancel(self, job_ids: Collection[int]) -> None:
        pass

    def drain(self, timeout: float | None = None) -> None:
        pass

    def take_results(self) -> list[JobResult]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def close(self) -> None:
        pass

    @contextlib.contextmanager
    def _attempt(self, outcome: Outcome) -> Iterator[None]:
        """Time some work, and turn an error in it into a failed outcome."""
        start = time.perf_counter()
        try:
            yield
        except Exception:
            outcome.num_blocks = 0
            outcome.reason = MissReason.ERROR
            if not self._has_logged_error:
                self._has_logged_error = True
                logger.exception("A copy failed, and counts as a miss. Please report this.")
        outcome.seconds += time.perf_counter() - start

    def _load(self, job: Job, outcome: Outcome) -> None:
        for index, transfer in enumerate(job.transfers):
            if transfer.group_id not in self._layouts:
                outcome.num_blocks += len(transfer.hashes)  # Another stage has this group's layers.
                continue
            outcome.add(self._load_transfer(job, transfer))
            if outcome.reason == MissReason.DAMAGED:
                self._scrub(job, job.transfers[index:])
            if outcome.reason:
                return

    def _load_transfer(self, job: Job, transfer: Transfer) -> Outcome:
        return self._read(job, transfer, self._layouts[transfer.group_id])

    def _read(self, job: Job, transfer: Transfer, layout: KVLayout) -> Outcome:
        """Fill the leading blocks with all of this rank's heads."""
        if transfer.num_shards == layout.num_shards:
            return self._client.read(self._batch(job, transfer, layout.shard), layout.rows(transfer.block_ids))
        total = Outcome(num_blocks=len(transfer.hashes))
        for shard in layout.overlapping_shards(transfer.num_shards):
            outcome = Outcome()
            with self._client.open_read(self._batch(job, transfer, shard)[: total.num_blocks], outcome) as leases:
                for span, lease in leases:
                    for block_id, payload in zip(transfer.block_ids[span], lease.payloads(), strict=False):
                        layout.take_heads(block_id, payload, shard, transfer.num_shards)
            total.num_blocks = outcome.num_blocks
            total.num_bytes += outcome.num_bytes
            total.reason = outcome.reason or total.reason
        return total

    def _scrub(self, job: Job, transfers: Sequence[Transfer]) -> None:
        for transfer in transfers:
            if transfer.group_id in self._layouts:
                for shard in self._layouts[transfer.group_id].overlapping_shards(transfer.num_shards):
                    self._client.scrub(self._batch(job, transfer, shard))

    def _start_save(self, job: Job) -> Outcome:
        """Return an outcome that counts the blocks that other ranks save as done."""
        others = [transfer for transfer in job.transfers if transfer.group_id not in self._saved_layouts]
        return Outcome(num_blocks=sum(len(transfer.hashes) for transfer in others))

    def _write(self, job: Job, transfer: Transfer, layout: KVLayout) -> Outcome:
        assert transfer.priorities
        batch = self._batch(job, transfer, layout.shard)
        return self._client.write(batch, layout.rows(transfer.block_ids), transfer.priorities)

    def _batch(self, job: Job, transfer: Transfer, shard: int) -> BlockBatch:
        layout = self._layouts[transfer.group_id]
        namespace = part_namespace(job.namespace, transfer.group_id, self._stage, shard, transfer.num_shards)
        part_bytes = layout.block_bytes * layout.num_shards // transfer.num_shards
        return BlockBatch(namespace, transfer.hashes, [part_bytes] * len(transfer.hashes))
