"""The copies that the scheduler asks of every rank, and what comes of them. Importable without vLLM."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mooncake_conn.identity import part_digest
from mooncake_conn.pool.eviction import Priorities


class UnsupportedError(Exception):
    """This engine cannot share safely. The message says why, and how to fix it if there is a way."""


@functools.lru_cache(maxsize=1024)
def part_namespace(base: bytes, group: int, stage: int, shard: int, shards: int) -> bytes:
    """Where one of `shards` equal ranges of a cache group's heads is stored, for the layers of one pipeline stage."""
    return part_digest(base, [group, stage, shard, shards])


class Transfer(NamedTuple):
    """Some blocks of one cache group."""

    group: int
    shards: int  # How the pool holds them, which may differ from how this engine does.
    hashes: Sequence[bytes]
    block_ids: Sequence[int]
    stamps: Priorities | None = None  # For a save.


class Adapter(NamedTuple):
    """The LoRA adapter that the scheduler took a request to run with."""

    id: int
    path: str
    digest: str


@dataclass
class Job:
    """A load or a save for one request."""

    id: int
    request_id: str
    base: bytes  # The namespace of the model, with the adapter if there is one.
    transfers: list[Transfer] = field(default_factory=list)
    adapter: Adapter | None = None
    oldest_step: int = 0  # None of the request's KV was computed before this step.
    may_keep_head: bool = False  # Whether the blocks before a failed one are of use.

    @property
    def num_blocks(self) -> int:
        return sum(len(transfer.hashes) for transfer in self.transfers)


@dataclass
class Result:
    """What one rank made of a job."""

    job_id: int
    num_blocks: int = 0  # The leading ones, through all the transfers, that were loaded or are now stored.
    num_bytes: int = 0  # Really copied.
    seconds: float = 0
    fault: str | None = None
