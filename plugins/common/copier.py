"""What a copier is, and the one for KV in CPU memory."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from mooncake_conn.client import CacheClient, Outcome
from mooncake_conn.settings import format_size

from .jobs import Job, JobResult
from .layout import KVLayout
from .pool_io import PoolIO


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
    the copier's: the engine must not reuse them, also if their request ends. A job's copies come after all that the
    caller has queued on the device's current stream. Only `drain` and `close` wait for the device.
    """

    memory: CopierMemory
    io: PoolIO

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
        self.io = PoolIO(client, layouts, stage)
        self._results: deque[JobResult] = deque()

    def load(self, job: Job) -> None:
        outcome = Outcome()
        with self.io.attempt(outcome):
            self.io.load(job, outcome, self.io.read)
        self._results.append(JobResult(job.id, outcome))

    def save(self, jobs: Sequence[Job]) -> None:
        io = self.io
        for job in jobs:
            outcome = io.start_save(job)
            with io.attempt(outcome):
                for transfer in job.transfers:
                    if transfer.group_id in io.saved_layouts:
                        outcome.add(io.write(job, transfer, io.saved_layouts[transfer.group_id]))
            self._results.append(JobResult(job.id, outcome))

    def cancel(self, job_ids: Collection[int]) -> None:
        pass

    def drain(self, timeout: float | None = None) -> None:
        pass

    def take_results(self) -> list[JobResult]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def close(self) -> None:
        pass
