"""The hosts of an engine's ranks: who saves which part, what the others must hear, and which host loses blocks."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mooncake_conn.client import CacheClient, EngineInfo, GroupLayout, HostInfo, Outcome, Part, SpreadCache
from mooncake_conn.errors import FaultLog, MissReason

from ...common.errors import UnsupportedError
from ...common.layout import shard_of
from ..metadata import ConnectorMetadata, Placement, WorkerHandshake, WorkerMetadata
from .job_tracker import InflightJob, InflightLoad, InflightSave

TROUBLE_SECONDS = 600  # A host is named for so long after a fault that nothing has mended.
REVIEW_SECONDS = 10

_LACKS_BLOCKS = "lacks blocks that the scheduler's host has. If that lasts, compare the room that their pools have"
_FAILED_SAVES = {
    MissReason.FULL: "had no room for a whole prompt. Give its pool a larger capacity",
    MissReason.UNTRUSTED: "has files of another user in its pool. Run `mooncake-conn doctor` there",
    MissReason.ERROR: "could not use its pool. The log of its ranks says why",
}


class _FailedSave(NamedTuple):
    reason: MissReason
    end: int  # A later save that gets as far shows that the fault is mended.
    failed_at: float


class Hosts:
    """For an engine on one host, this does nothing."""

    def __init__(self, client: CacheClient, config: Any) -> None:
        self._client = client
        self._tp_size: int = config.parallel_config.tensor_parallel_size
        self._engine_id = os.urandom(16)
        self._hosts: list[HostInfo] = []  # Empty for one host.
        self._members: list[list[WorkerHandshake]] = []
        self._parts: dict[int, list[Part]] = {}
        self._placement: Placement | None = None
        self._is_sent = True
        self._failures: dict[int, dict[int, MissReason]] = defaultdict(dict)  # By job, and then by host.
        self._failed_saves: dict[int, _FailedSave] = {}  # By host.
        self._review_after = 0.0
        self._faults = FaultLog()

    @property
    def listed(self) -> tuple[HostInfo, ...]:
        return tuple(self._hosts)

    @property
    def has_work(self) -> bool:
        cache = self._client.model_cache
        return not self._is_sent or (isinstance(cache, SpreadCache) and cache.awaits_answers)

    def place(self, workers: Sequence[WorkerHandshake]) -> None:
        own_id = self._client.shm_id()
        by_host: dict[str, list[WorkerHandshake]] = {own_id: []}
        for worker in sorted(workers, key=self._rank_of):
            by_host.setdefault(worker.shm_id or own_id, []).append(worker)  # One that failed early has none.
        if len(by_host) > 1:
            self._members = list(by_host.values())
        for members in self._members:
            name = members[0].host_name if members else socket.gethostname()
            self._hosts.append(HostInfo(name, list(map(self._rank_of, members))))
            self._share_out(members)

    def check(self) -> None:
        """Raise UnsupportedError unless all hosts compute the same model, and ours can tell what may hit."""
        if not self._members:
            return
        workers = sorted((worker for members in self._members for worker in members), key=self._rank_of)
        own_groups = {group_id for worker in self._members[0] for group_id in worker.shardings}
        if any(worker.shardings.keys() - own_groups for worker in workers):
            raise UnsupportedError(
                "its scheduler shares its pool with no worker, or with none that has every kind of layer. Run the "
                "scheduler on the host of the first rank, with the same /dev/shm"
            )
        for host, members in zip(self._hosts, self._members, strict=True):
            _check_same_model(host, members, workers)

    def own_groups(self, groups: Sequence[GroupLayout]) -> Sequence[GroupLayout]:
        if not self._hosts:
            return groups
        return [each.only(part for rank in self._hosts[0].ranks for part in self._parts[rank]) for each in groups]

    def announce(
        self,
        facts: dict[str, Any],
        engine: EngineInfo,
        groups: Sequence[GroupLayout] = (),
        alignment: int = 1,
        problem: str | None = None,
    ) -> None:
        """Tell the ranks with the next step of a new identity, or of why the engine does not share."""
        if self._hosts:
            self._placement = Placement(self._engine_id, facts, problem, engine, groups, alignment, self._parts)
            self._is_sent = False

    def send_with(self, metadata: ConnectorMetadata) -> None:
        if not self._is_sent:
            metadata.placement = self._placement
            self._is_sent = True
        cache = self._client.model_cache
        if isinstance(cache, SpreadCache):
            # The end of a prefix can add an update at any moment.
            metadata.prefix_updates = cache.updates[:]
            del cache.updates[: len(metadata.prefix_updates)]

    def on_results(self, output: WorkerMetadata, ended: Sequence[tuple[InflightJob, Outcome]]) -> None:
        """Call this before the planners hear of the jobs that have ended."""
        if not self._hosts:
            return
        cache = self._client.model_cache
        failed_saves = self._failed_saves.copy()
        for job_id, host, reason in output.failures:
            self._failures[job_id][host] = reason
        for inflight, outcome in ended:
            state = inflight.state
            reasons = self._failures.pop(inflight.job.id, {})
            if outcome.reason and isinstance(state.cache, SpreadCache):
                state.cache.on_failure(state.prefix, is_load=isinstance(inflight, InflightLoad))
            if isinstance(inflight, InflightSave):
                self._note_save(inflight, reasons)
        if isinstance(cache, SpreadCache):
            cache.on_answers(output.answers)
            if output.answers or failed_saves != self._failed_saves or time.monotonic() > self._review_after:
                self._publish_troubles(cache)

    def _rank_of(self, worker: WorkerHandshake) -> int:
        return worker.stage * self._tp_size + worker.rank

    def _share_out(self, members: Sequence[WorkerHandshake]) -> None:
        """Of a host's ranks with the same bytes, the first saves them."""
        taken: set[Part] = set()
        for worker in members:
            held = {
                (group_id, worker.stage, shard_of(worker.rank, self._tp_size, each.num_shards, each.token_shards)[0])
                for group_id, each in worker.shardings.items()
            }
            self._parts[self._rank_of(worker)] = sorted(held - taken)
            taken |= held

    def _note_save(self, save: InflightSave, reasons: dict[int, MissReason]) -> None:
        if not reasons:
            self._failed_saves = {host: each for host, each in self._failed_saves.items() if each.end > save.end}
        elif len(reasons) < len(self._hosts):  # Otherwise no host is worse than the others.
            for host, reason in reasons.items():
                if reason in _FAILED_SAVES:
                    self._failed_saves[host] = _FailedSave(reason, save.end, time.monotonic())

    def _publish_troubles(self, cache: SpreadCache) -> None:
        self._review_after = time.monotonic() + REVIEW_SECONDS
        oldest = time.monotonic() - TROUBLE_SECONDS
        troubles = {host: _LACKS_BLOCKS for gap in cache.gaps.values() if gap.found_at > oldest for host in gap.hosts}
        for host, failed in self._failed_saves.items():
            if failed.failed_at > oldest:
                troubles[host] = _FAILED_SAVES[failed.reason]
        hosts = [host._replace(trouble=troubles.get(index)) for index, host in enumerate(self._hosts)]
        placement = self._placement
        if hosts == self._hosts or not placement:
            return
        self._hosts = hosts
        for index, trouble in troubles.items():
            self._faults.warn(f"{index} {trouble}", f"Some prompts are computed again: {hosts[index]} {trouble}.")
        engine = replace(placement.engine, hosts=self.listed)
        self._client.describe(placement.facts, placement.layout_of(hosts[0].ranks), engine)
        self.announce(placement.facts, engine, placement.groups, placement.alignment)


def _check_same_model(host: HostInfo, members: Sequence[WorkerHandshake], workers: Sequence[WorkerHandshake]) -> None:
    """The identity has only what the first ranks found. Each host reads its own files, and may get its own flags."""
    theirs = next((each.host_facts for each in members if each.host_facts), None)
    if theirs is None:
        raise UnsupportedError(f"no rank on {host} has read the model's files. Give each host's ranks one /dev/shm")
    ours = workers[0].host_facts or {}
    differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    for member in members:
        first_of_stage = next(each for each in workers if each.stage == member.stage)
        differing += ["attention backend"] * (member.facts.get("attention") != first_of_stage.facts.get("attention"))
    if differing:
        raise UnsupportedError(
            f"its host {host} differs from the first rank's in its {differing[0]}. Give every host the same files, "
            "flags and software"
        )
