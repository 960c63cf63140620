"""Reads and writes one rank's parts of a job's blocks, between the pool and arrays in CPU memory."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from mooncake_conn.client import BlockBatch, CacheClient, Outcome, Transfer, part_namespace
from mooncake_conn.errors import MissReason, logger

from .jobs import Job
from .layout import KVLayout


class PoolIO:
    def __init__(self, client: CacheClient, layouts: Mapping[int, KVLayout], stage: int) -> None:
        self.saved_layouts = {group_id: layout for group_id, layout in layouts.items() if not layout.is_replica}
        self._client = client
        self._layouts = layouts  # By cache group, for those with layers in this pipeline stage.
        self._stage = stage
        self._has_logged_error = False

    def save_only(self, group_ids: Iterable[int]) -> None:
        """Call this before any job. A replica must save if the earlier ranks with its bytes are on other hosts."""
        self.saved_layouts = {group_id: self._layouts[group_id] for group_id in group_ids}

    @contextlib.contextmanager
    def attempt(self, outcome: Outcome) -> Iterator[None]:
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

    def load(self, job: Job, outcome: Outcome, read: Callable[[Job, Transfer, KVLayout], Outcome]) -> None:
        """Call `read` for each of the job's transfers, up to the first that fails."""
        for index, transfer in enumerate(job.transfers):
            if transfer.group_id not in self._layouts:
                outcome.num_blocks += len(transfer.hashes)  # Another stage has this group's layers.
                continue
            outcome.add(read(job, transfer, self._layouts[transfer.group_id]))
            if outcome.reason == MissReason.DAMAGED:
                self._scrub(job, job.transfers[index:])
            if outcome.reason:
                return

    def read(self, job: Job, transfer: Transfer, layout: KVLayout) -> Outcome:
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

    def start_save(self, job: Job) -> Outcome:
        """Return an outcome that counts the blocks that other ranks save as done."""
        others = [transfer for transfer in job.transfers if transfer.group_id not in self.saved_layouts]
        return Outcome(num_blocks=sum(len(transfer.hashes) for transfer in others))

    def write(self, job: Job, transfer: Transfer, layout: KVLayout) -> Outcome:
        assert transfer.priorities
        batch = self._batch(job, transfer, layout.shard)
        mirror = self._client.mirror
        priorities = mirror.translate(job.prefix_id, transfer.priorities) if mirror else transfer.priorities
        return self._client.write(batch, layout.rows(transfer.block_ids), priorities)

    def _batch(self, job: Job, transfer: Transfer, shard: int) -> BlockBatch:
        layout = self._layouts[transfer.group_id]
        namespace = part_namespace(job.namespace, transfer.group_id, self._stage, shard, transfer.num_shards)
        part_bytes = layout.block_bytes * layout.num_shards // transfer.num_shards
        return BlockBatch(namespace, transfer.hashes, [part_bytes] * len(transfer.hashes))
