"""The copies that an engine's leader asks of every rank, and what comes of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mooncake_conn.client import Outcome, Transfer


class Adapter(NamedTuple):
    """The LoRA adapter that the leader expects a request to run with."""

    id: int
    path: str
    name: str  # The digest of its files.


@dataclass
class Job:
    """A load or a save for one request."""

    id: int
    request_id: str
    namespace: bytes  # Of the model, with the adapter if there is one.
    transfers: list[Transfer] = field(default_factory=list)
    adapter: Adapter | None = None
    oldest_step: int = 0  # None of the request's KV was computed before this step.
    prefix_id: int = 0
    may_keep_head: bool = False  # Whether the blocks before a failed one are of use.

    @property
    def num_blocks(self) -> int:
        return sum(len(transfer.hashes) for transfer in self.transfers)


class JobResult(NamedTuple):
    """What one rank made of a job. The outcome counts the leading blocks through all of its transfers."""

    job_id: int
    outcome: Outcome


def combine_ranks(outcomes: Sequence[Outcome]) -> Outcome:
    """Return a job's outcome over all ranks. A block counts only if every rank has done its part."""
    failures = [outcome for outcome in outcomes if outcome.reason]
    first_failure = min(failures, key=lambda outcome: outcome.num_blocks, default=Outcome())
    return Outcome(
        num_blocks=min(outcome.num_blocks for outcome in outcomes),
        num_bytes=sum(outcome.num_bytes for outcome in outcomes),
        reason=first_failure.reason,
        seconds=max(outcome.seconds for outcome in outcomes),
        num_stored=max(outcome.num_stored for outcome in outcomes),  # Some ranks have nothing to store.
    )
