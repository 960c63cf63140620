"""The jobs under way. A job ends when every rank has reported it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from mooncake_conn.client import Outcome, SavePlan

from ...common.jobs import Job, JobResult, combine_ranks
from .request_state import RequestState

MAX_AWAIT_SECONDS = 10  # An idle engine takes steps for this long, at most, to hear of its saves.


@dataclass
class InflightLoad:
    job: Job
    state: RequestState
    num_tokens: int
    outcomes: list[Outcome] = field(default_factory=list)


@dataclass(eq=False)
class InflightSave:
    job: Job
    state: RequestState
    plan: SavePlan
    start: int  # These two count hashes.
    end: int
    is_spare: bool = False  # Its blocks serve only hits that end before the prompt does.
    is_awaited: bool = False  # A decoder needs its blocks.
    gave_way: bool = False  # It was cancelled, because requests needed its blocks.
    outcomes: list[Outcome] = field(default_factory=list)


InflightJob = InflightLoad | InflightSave


class JobTracker:
    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self.next_id = 0
        self._inflight: dict[int, InflightJob] = {}
        self._unsent: list[InflightJob] = []
        self._await_until = 0.0

    def __len__(self) -> int:
        return len(self._inflight)

    def new_job(self, state: RequestState) -> Job:
        self.next_id += 1
        return Job(
            id=self.next_id - 1,
            request_id=state.request.request_id,
            namespace=state.prefix.namespace,
            adapter=state.adapter,
            oldest_step=state.oldest_step,
            prefix_id=state.prefix.id,
        )

    def start(self, inflight: InflightJob) -> None:
        """Send a job to the workers with the next step."""
        self._inflight[inflight.job.id] = inflight
        self._unsent.append(inflight)
        self._await_until = time.monotonic() + MAX_AWAIT_SECONDS

    def take_unsent(self) -> list[InflightJob]:
        unsent = self._unsent
        self._unsent = []
        return unsent

    def awaits_results(self) -> bool:
        return bool(self._inflight) and time.monotonic() < self._await_until

    def loads(self) -> list[InflightLoad]:
        return [each for each in self._inflight.values() if isinstance(each, InflightLoad)]

    def on_results(self, results: Iterable[JobResult]) -> list[tuple[InflightJob, Outcome]]:
        """Return the jobs that these results end, each with its outcome over all ranks."""
        ended = []
        for job_id, outcome in results:
            inflight = self._inflight.get(job_id)
            if inflight is None:
                continue
            inflight.outcomes.append(outcome)
            if len(inflight.outcomes) == self._num_ranks:
                del self._inflight[job_id]
                ended.append((inflight, combine_ranks(inflight.outcomes)))
        return ended
