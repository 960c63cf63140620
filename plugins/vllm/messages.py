"""What passes between the scheduler and the workers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .jobs import Adapter, Job, Result


class Split(NamedTuple):
    """How the ranks of one pipeline stage share a cache group."""

    shards: int  # Distinct parts: fewer than the ranks, if some hold equal bytes.
    heads: int  # Any divisor of this is a possible number of shards. Zero if the group does not split by head.
    block_bytes: int = 0  # Of one shard.


@dataclass
class Hello(KVConnectorHandshakeMetadata):
    """What one rank knows and the scheduler does not."""

    stage: int
    rank: int
    place: str = ""  # Tells which shared memory it sees.
    facts: dict[str, Any] = field(default_factory=dict)
    splits: dict[int, Split] = field(default_factory=dict)  # By cache group, for those with layers in this stage.
    device: str | None = None  # The kind of GPU, where that decides the bytes of KV.
    problem: str | None = None


@dataclass
class Step(KVConnectorMetadata):
    number: int = 0
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    adapters: set[Adapter] = field(default_factory=set)  # Those of the requests in the forward pass.
    wants_hello: bool = False
    suspects_weights: bool = False
    follows_idle: bool = False


@dataclass
class Report(KVConnectorWorkerMetadata):
    results: list[Result] = field(default_factory=list)
    hellos: list[Hello] = field(default_factory=list)
    problem: str | None = None  # Why the engine must stop sharing.

    def aggregate(self, other: Self) -> "Report":
        return Report(self.results + other.results, self.hellos + other.hellos, self.problem or other.problem)
