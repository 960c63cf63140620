"""The hosts of an engine's ranks: who saves which part, what the others must hear, and which host loses blocks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mooncake_conn.client import CacheClient, EngineInfo, GroupLayout, HostInfo, Outcome, Part, SpreadCache
from mooncake_conn.errors import FaultLog, MissReason, printable

from ...common.errors import UnsupportedError
from ...common.layout import shard_of
from ..metadata import ConnectorMetadata, HostFailure, Placement, WorkerHandshake
from .job_tracker import InflightJob, InflightLoad, InflightSave

_LACKED = "lacked blocks that the others had. If that repeats, give its pool as much room as theirs"
_TROUBLES = {
    MissReason.MISSING: _LACKED,
    MissReason.BUSY: _LACKED,
    MissReason.FULL: "had no room for a whole prompt. Give its pool a larger capacity",
    MissReason.DAMAGED: "had damaged blocks. Run `mooncake-conn check` there",
    MissReason.UNTRUSTED: "has files of another user in its pool. Run `mooncake-conn doctor` there",
    MissReason.ERROR: "could not use its pool. The log of its ranks says why",
}


class Hosts:
    """For an engine on one host, this does nothing."""

    def __init__(self, client: CacheClient, config: Any) -> None:
        self._client = client
        self._tp_size: int = config.parallel_config.tensor_parallel_size
        self._hosts: list[HostInfo] = []  # Empty for one host.
        self._parts: dict[int, list[Part]] = {}
        self._placement: Placement | None = None
        self._is_sent = True
        self._failures: dict[int, list[HostFailure]] = defaultdict(list)  # By job.
        self._troubles: dict[type, dict[int, str]] = {InflightLoad: {}, InflightSave: {}}  # Of the last one, by host.
        self._faults = FaultLog()

    @property
    def listed(self) -> tuple[HostInfo, ...]:
        return tuple(self._hosts)

    @property
    def has_news(self) -> bool:
        return not self._is_sent

    def place(self, workers: Sequence[WorkerHandshake]) -> None:
        """Raise UnsupportedError unless the scheduler can tell from its own host's pool what may hit."""
        by_host: dict[str, list[WorkerHandshake]] = {self._client.shm_id(): []}
        for worker in sorted(workers, key=self._rank_of):
            by_host.setdefault(worker.shm_id, []).append(worker)
        if len(by_host) == 1:
            return
        own, *_ = by_host.values()
        if any(worker.shardings.keys() - {group for each in own for group in each.shardings} for worker in workers):
            raise UnsupportedError(
                "its scheduler shares its pool with no worker, or with none that has every kind of layer. Run the "
                "scheduler on the host of the first rank, with the same /dev/shm"
            )
        hosts = [HostInfo(each[0].host_name, list(map(self._rank_of, each))) for each in by_host.values()]
        first = min(workers, key=self._rank_of)
        for host, members in zip(hosts, by_host.values(), strict=True):
            _check_same_model(first, host, members)
            self._share_out(members)
        self._hosts = hosts

    def own_groups(self, groups: Sequence[GroupLayout]) -> Sequence[GroupLayout]:
        if not self._hosts:
            return groups
        return [each.only(part for rank in self._hosts[0].ranks for part in self._parts[rank]) for each in groups]

    def announce(
        self, facts: dict[str, Any] | None, engine: EngineInfo, groups: Sequence[GroupLayout], alignment: int = 1
    ) -> None:
        """Tell the ranks of a new identity with the next step, or with None that the engine does not share."""
        if self._hosts:
            self._placement = Placement(facts, engine, groups, alignment, self._parts)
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

    def on_results(self, failures: Sequence[HostFailure], ended: Sequence[tuple[InflightJob, Outcome]]) -> None:
        if not self._hosts:
            return
        for failure in failures:
            self._failures[failure.job_id].append(failure)
        for inflight, outcome in ended:
            _note_gaps(inflight, outcome)
            failures = self._failures.pop(inflight.job.id, [])
            if not outcome.reason or outcome.reason in _TROUBLES:
                self._troubles[type(inflight)] = self._blame(failures, outcome)
        self._publish_troubles()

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

    def _blame(self, failures: Sequence[HostFailure], outcome: Outcome) -> dict[int, str]:
        """Return the hosts that failed first, unless all did."""
        troubles = {
            host: _TROUBLES[own.reason]
            for _, host, own in failures
            if own.num_blocks == outcome.num_blocks and own.reason in _TROUBLES
        }
        return troubles if len(troubles) < len(self._hosts) else {}

    def _publish_troubles(self) -> None:
        troubles = self._troubles[InflightLoad] | self._troubles[InflightSave]  # Failed saves cause failed loads.
        hosts = [host._replace(trouble=troubles.get(index)) for index, host in enumerate(self._hosts)]
        placement = self._placement
        if hosts == self._hosts or not placement or placement.facts is None:
            return
        self._hosts = hosts
        for index, trouble in troubles.items():
            self._faults.warn(f"{index} {trouble}", f"Some prompts are computed again: {hosts[index]} {trouble}.")
        engine = replace(placement.engine, hosts=self.listed)
        self._client.describe(placement.facts, placement.layout_of(hosts[0].ranks), engine)
        self.announce(placement.facts, engine, placement.groups, placement.alignment)


def _check_same_model(first: WorkerHandshake, host: HostInfo, members: Sequence[WorkerHandshake]) -> None:
    """The identity has only what the first rank found, and another host may have other files under the same path."""
    ours = first.host_facts or {}
    theirs = next((each.host_facts for each in members if each.host_facts), None)
    if theirs is None:
        raise UnsupportedError(f"no rank on {host} has read the model's files. Give each host's ranks one /dev/shm")
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise UnsupportedError(
                f"{host} differs from {printable(first.host_name)} in its {name}. Give every host the same files "
                "and the same software"
            )


def _note_gaps(inflight: InflightJob, outcome: Outcome) -> None:
    state = inflight.state
    cache = state.cache
    transfers = inflight.job.transfers
    if not isinstance(cache, SpreadCache):
        return
    if isinstance(inflight, InflightLoad):
        start = state.num_local_tokens // state.hash_block_size
        if outcome.reason not in _TROUBLES:
            return
    else:
        start = inflight.start
        if not outcome.reason:
            cache.note_stored(state.prefix, state.prefix.hashes[start : inflight.end])
            return
    # With several groups, a count does not say which block failed.
    hashes = transfers[0].hashes if len(transfers) == 1 else []
    cache.note_stored(state.prefix, hashes[: outcome.num_blocks])
    for block_hash in hashes[outcome.num_blocks :][:1] or state.prefix.hashes[start : start + 1]:
        cache.note_gap(state.prefix, block_hash, saves_again=isinstance(inflight, InflightLoad))
