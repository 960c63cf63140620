"""The jobs under way, and the counts of what came of them. A job ends when every rank has reported it."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mooncake_conn.errors import FaultLog
from mooncake_conn.pool.store import Store
from mooncake_conn.pool.table import Field

from .catalog import Tracked
from .jobs import Job, Result
from .metrics import Counts

MAX_AWAIT_SECONDS = 10  # An idle engine steps for this long, at most, to hear of its saves.

_WARNINGS = {
    "adapter": (
        "A LoRA adapter's files are not what this engine has loaded or cached, so its requests miss. Load the adapter "
        "again, then reset vLLM's prefix cache."
    ),
    "unchecked": "There was no memory to check the weights, so one step's loads and saves were skipped.",
    "staging": "Saves come faster than the pool takes them, so some wait or are skipped.",
}


@dataclass
class Flight:
    job: Job
    tracked: Tracked
    is_load: bool
    num_tokens: int = 0  # Of a load.
    start: int = 0  # Of a save, in hashes.
    end: int = 0
    results: list[Result] = field(default_factory=list)

    @property
    def num_blocks(self) -> int:
        return min(result.num_blocks for result in self.results)

    @property
    def fault(self) -> str | None:
        return min(self.results, key=lambda result: (result.fault is None, result.num_blocks)).fault


class Ledger:
    def __init__(self, config: Any, store: Store, counts: Counts) -> None:
        parallel = config.parallel_config
        self._num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self._store, self._counts = store, counts
        self._faults = FaultLog()
        self._ids = itertools.count()
        self._flights: dict[int, Flight] = {}
        self._await_until = 0.0

    def new_job(self, tracked: Tracked) -> Job:
        request_id = tracked.request.request_id
        return Job(next(self._ids), request_id, tracked.base, adapter=tracked.adapter, oldest_step=tracked.oldest_step)

    def open(self, flight: Flight) -> None:
        self._flights[flight.job.id] = flight
        self._await_until = time.monotonic() + MAX_AWAIT_SECONDS

    def awaits_saves(self) -> bool:
        return bool(self._flights) and time.monotonic() < self._await_until

    def unreported_saves(self) -> list[Job]:
        return [flight.job for flight in self._flights.values() if not flight.is_load]

    def close(self, results: Iterable[Result]) -> Iterator[Flight]:
        """Yield the jobs that these results end."""
        for result in results:
            if flight := self._flights.get(result.job_id):
                flight.results.append(result)
                if len(flight.results) == self._num_ranks:
                    del self._flights[result.job_id]
                    self._count(flight)
                    yield flight

    def count_asked(self, num_tokens: int) -> None:
        self._count_tokens("asked_tokens", Field.ASKED_TOKENS, num_tokens)

    def count_skipped(self, num_blocks: int, reason: str) -> None:
        self._counts.add("skipped_saves", num_blocks, reason)
        if num_blocks and reason == "full":
            resize = self._store.settings.command("resize SIZE")
            self._faults.warn(
                reason, f"The pool has no room for a whole prompt, so only its start will hit. See {resize}."
            )

    def _count(self, flight: Flight) -> None:
        kind, job, fault = "load" if flight.is_load else "save", flight.job, flight.fault
        self._counts.add(f"{kind}_bytes", sum(result.num_bytes for result in flight.results))
        self._counts.add(f"{kind}_seconds", max(result.seconds for result in flight.results))
        if fault in _WARNINGS:
            self._faults.warn(fault, _WARNINGS[fault])
        if flight.is_load:
            tracked, num_tokens = flight.tracked, flight.num_tokens
            if fault:
                self._counts.add("failed_loads", 1, fault)
                num_tokens = num_tokens * flight.num_blocks // max(job.num_blocks, 1) if job.may_keep_head else 0
            num_missing = tracked.request.num_tokens - tracked.num_local_tokens
            self._count_tokens("hit_tokens", Field.HIT_TOKENS, min(num_tokens, num_missing - 1))
        else:
            self._counts.add("saved_blocks", flight.num_blocks)
            if fault:
                self.count_skipped(job.num_blocks - flight.num_blocks, fault)

    def _count_tokens(self, name: str, total: Field, num_tokens: int) -> None:
        self._counts.add(name, num_tokens)
        with self._store.attempt() as slots:
            if slots:
                slots.table.header[total] += num_tokens
