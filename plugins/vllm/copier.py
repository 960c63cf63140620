"""Copies between one rank's blocks and the pool, for KV in host memory. Importable without vLLM."""

import functools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from mooncake_conn.errors import logger
from mooncake_conn.pool.buffers import ArrayRows
from mooncake_conn.pool.lease import BlockBatch, Outcome
from mooncake_conn.pool.store import Store
from mooncake_conn.pool.transfer import reading, scrub, write

from .jobs import Job, Result, Transfer, part_namespace
from .pages import Pages


class Copier:
    """Copies at once, on the caller's thread: on a CPU a background copy would only take the model's cores."""

    def __init__(self, store: Store, groups: Mapping[int, Pages], stage: int = 0) -> None:
        self._store = store
        self._groups = groups
        self._saved_groups = {group: pages for group, pages in groups.items() if not pages.is_replica}
        self._stage = stage
        self._results: deque[Result] = deque()
        self._has_logged_error = False

    def load(self, job: Job) -> None:
        """Fill the job's blocks. They are the copier's until it has given a result."""
        self._conclude(Result(job.id), functools.partial(self._load, job))

    def save(self, jobs: Sequence[Job]) -> None:
        """Store the blocks as they are now. The engine may reuse them as soon as this returns."""
        for job in jobs:
            self._conclude(self._start_save(job), functools.partial(self._save, job))

    def take_results(self) -> list[Result]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def close(self) -> None:
        pass

    def _conclude(self, result: Result, work: Callable[[Result], None]) -> None:
        """Every job gets one result, whatever happens, or its request would wait for ever."""
        self._attempt(result, work)
        self._results.append(result)

    def _attempt(self, result: Result, work: Callable[[Result], None]) -> None:
        start = time.perf_counter()
        try:
            work(result)
        except Exception:
            result.num_blocks, result.fault = 0, "error"
            if not self._has_logged_error:
                self._has_logged_error = True
                logger.exception("A copy failed, and counts as a miss. Please report this.")
        result.seconds += time.perf_counter() - start

    def _load(self, job: Job, result: Result) -> None:
        for index, transfer in enumerate(job.transfers):
            if transfer.group not in self._groups:
                result.num_blocks += len(transfer.hashes)
                continue
            self._load_transfer(job, transfer, result)
            if result.fault == "damaged":
                self._scrub(job, job.transfers[index:])
            if result.fault:
                return

    def _load_transfer(self, job: Job, transfer: Transfer, result: Result) -> None:
        result.num_blocks += self._read(job, transfer, self._groups[transfer.group], result)

    def _read(self, job: Job, transfer: Transfer, pages: Pages, result: Result) -> int:
        """Return how many leading blocks now have all of our heads."""
        count = len(transfer.hashes)
        for shard in pages.overlapping(transfer.shards):
            batch = self._run(job, transfer, shard, count)
            outcome = Outcome()
            with reading(self._store, batch, outcome) as leases:
                for span, lease in leases:
                    for block_id, payload in zip(transfer.block_ids[span], lease.payloads(), strict=False):
                        pages.read_payload(block_id, payload, shard, transfer.shards)
            count, result.fault = outcome.num_blocks, outcome.reason or result.fault
            result.num_bytes += outcome.num_bytes
        return count

    def _scrub(self, job: Job, transfers: Sequence[Transfer]) -> None:
        """Find the rest of the damage now, so that one recomputation heals it all."""
        for transfer in transfers:
            if pages := self._groups.get(transfer.group):
                for shard in pages.overlapping(transfer.shards):
                    scrub(self._store, self._run(job, transfer, shard, len(transfer.hashes)))

    def _start_save(self, job: Job) -> Result:
        """Blocks that are other ranks' business count as done."""
        return Result(job.id, sum(len(each.hashes) for each in job.transfers if each.group not in self._saved_groups))

    def _save(self, job: Job, result: Result) -> None:
        for transfer in job.transfers:
            if pages := self._saved_groups.get(transfer.group):
                self._write(job, transfer, pages, result)

    def _write(self, job: Job, transfer: Transfer, pages: Pages, result: Result) -> None:
        assert transfer.stamps
        run = self._run(job, transfer, pages.shard, len(transfer.hashes))
        outcome = write(self._store, run, ArrayRows(pages._arrays, transfer.block_ids), transfer.stamps)
        result.num_blocks += outcome.num_blocks
        result.num_bytes += outcome.num_bytes
        result.fault = result.fault or outcome.reason

    def _run(self, job: Job, transfer: Transfer, shard: int, count: int) -> BlockBatch:
        pages = self._groups[transfer.group]
        namespace = part_namespace(job.base, transfer.group, self._stage, shard, transfer.shards)
        return BlockBatch(
            namespace, transfer.hashes[:count], [pages.block_bytes * pages.shards // transfer.shards] * count
        )
