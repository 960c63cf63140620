"""What passes between the scheduler and the workers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from mooncake_conn.client import EngineInfo, GroupLayout, ModelLayout, Part, PrefixUpdate, ProbeAnswer
from mooncake_conn.errors import MissReason

from ..common.copier import CopierMemory
from ..common.jobs import Adapter, Job, JobResult

CALL_PREFIX = "mooncake_conn_"  # Of the methods that we add to each worker.


class HeadSharding(NamedTuple):
    """How the ranks of one pipeline stage share a cache group."""

    num_shards: int  # Distinct parts: fewer than the ranks, if some hold equal bytes.
    num_heads: int  # Any divisor is a possible number of shards. Zero if the group does not split by head.
    block_bytes: int = 0  # Of one shard.
    token_shards: int = 1  # Under context parallelism, each range of heads is in so many of the shards.


class WeightsReport(NamedTuple):
    """One rank's answer when the scheduler asks for its weights."""

    digest: str | None = None
    first_change: str | None = None  # A value that is not as at the start, if there is one.
    problem: str = ""  # Why they have no digest.
    may_succeed_later: bool = False


@dataclass
class WorkerHandshake(KVConnectorHandshakeMetadata):
    """What one rank knows and the scheduler does not."""

    stage: int
    rank: int
    shm_id: str = ""
    host_name: str = ""
    host_facts: dict[str, Any] | None = None  # What one rank on each host has found there, and must be equal.
    facts: dict[str, Any] = field(default_factory=dict)
    shardings: dict[int, HeadSharding] = field(default_factory=dict)  # For the groups with layers in this stage.
    device: str | None = None  # The kind of GPU, where that decides the bytes of KV.
    problem: str | None = None  # Why the engine must not share.
    memory: CopierMemory = field(default_factory=CopierMemory)  # None is taken if it copies within each step.
    weights_problem: str | None = None  # Why it must not until its weights are replaced.
    live_digest: str | None = None  # Of its weights in memory.
    code_digest: str | None = None  # Of the checkpoint's code and settings of quantization. Only one rank reads them.
    runs_user_code: bool = False


@dataclass
class Placement:
    """What the ranks of an engine on several hosts must know. Ranks count through all stages."""

    engine_id: bytes
    facts: dict[str, Any]
    problem: str | None  # Why the engine does not share.
    engine: EngineInfo
    groups: Sequence[GroupLayout]
    alignment: int
    parts: Mapping[int, Sequence[Part]]  # Those that each rank saves.

    def layout_of(self, ranks: Iterable[int]) -> ModelLayout:
        parts = [part for rank in ranks for part in self.parts[rank]]
        groups = [each.only(parts) for each in self.groups]
        return ModelLayout([each for each in groups if each.own_parts], self.alignment)


class HostFailure(NamedTuple):
    job_id: int
    host: int
    reason: MissReason


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """What the scheduler sends to every worker with one step."""

    step: int = 0
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)  # The ids of earlier steps' jobs.
    adapters: set[Adapter] = field(default_factory=set)  # Those of the requests in the forward pass.
    wants_handshake: bool = False
    placement: Placement | None = None  # If it has changed.
    prefix_updates: list[PrefixUpdate] = field(default_factory=list)


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """What the workers send back with a step's output."""

    results: list[JobResult] = field(default_factory=list)
    handshakes: list[WorkerHandshake] = field(default_factory=list)
    problem: str | None = None  # Why the engine must stop sharing.
    # These two are only of an engine on several hosts.
    failures: list[HostFailure] = field(default_factory=list)
    answers: list[ProbeAnswer] = field(default_factory=list)

    def aggregate(self, other: Self) -> "WorkerMetadata":
        results = self.results + other.results
        handshakes = self.handshakes + other.handshakes
        return WorkerMetadata(
            results,
            handshakes,
            self.problem or other.problem,
            self.failures + other.failures,
            self.answers + other.answers,
        )


def report_call(settings: Mapping[str, Any]) -> str:
    """Return the name under which vLLM's worker reports its weights to one connector's scheduler."""
    return _call_name("check_weights", settings)


def drain_call(settings: Mapping[str, Any]) -> str:
    """Return the name under which vLLM's worker gets `ConnectorWorker.drain_jobs`."""
    return _call_name("drain", settings)


def _call_name(action: str, settings: Mapping[str, Any]) -> str:
    """An engine may use several pools. Take the settings as they were given, since hosts differ in their variables."""
    return f"{CALL_PREFIX}{action} {settings.get('pool')} {settings.get('directory')}"
