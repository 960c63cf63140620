"""An engine's record in the pool, and what its log says at start-up of whom it can share with."""

import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import logger, printable
from ..identity import MODEL_ID_PREFIX, Fixes, differences, namespace_digest
from ..pool.admin.records import Record, read_records
from ..pool.segments import kernel
from ..pool.slots.allocator import Slots
from ..pool.store import Store
from ..settings import format_size
from .layout import ModelLayout
from .neighbours import DriftMonitor, has_drifted, is_sharing, pools_with_twins

MAX_NAMED_NEIGHBOURS = 3
MAX_NAMED_DIFFERENCES = 4


class HostInfo(NamedTuple):
    name: str
    ranks: Sequence[int]
    trouble: str | None = None  # How it keeps the engine from hitting.

    def __str__(self) -> str:
        return f"{printable(self.name)} (rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))})"


@dataclass(frozen=True)
class EngineInfo:
    """What `status`, `doctor` and the messages say of an engine. None of it is part of the identity."""

    model: str  # The name that it serves.
    role: str
    tensor_parallel_size: int
    hash_algorithm: str
    hash_block_size: int = 0  # The tokens that one hash covers.
    is_reproducible: bool = True
    media_path: str | None = None  # The model's path, if the engine's hashes of media cover it.
    live_digest: str | None = None  # Of its weights in memory.
    fixes: Fixes = field(default_factory=dict)
    remark: str = ""  # Whole sentences that end the start-up line.
    port: int | None = None  # Where its server listens, if it has one.
    data_parallel_rank: int | None = None  # If several engines are behind that port.
    hosts: Sequence[HostInfo] = ()  # If it has several, the leader's first.
    own_host: int = 0  # The one whose pool gets this record.


class Registration:
    def __init__(self, store: Store) -> None:
        self.drift: DriftMonitor | None = None  # None unless the engine shares.
        self._store = store
        self._started = time.time()

    def join(self, facts: Mapping[str, Any], engine: EngineInfo, layout: ModelLayout, *, greets: bool = True) -> None:
        namespace = namespace_digest(facts)
        description = self._describe(facts, engine, problem=None)
        description["hash_block_size"] = engine.hash_block_size
        if engine.hash_block_size:
            description["block_size"] = engine.hash_block_size * layout.alignment
            description["bytes_per_token"] = round(layout.bytes_per_hash / engine.hash_block_size) or None
        description["live_digest"] = engine.live_digest
        description["block_bytes"] = layout.least_hit_bytes
        description["slot_bytes"] = layout.slot_sizes
        description["groups"] = [
            vars(each.group) | {"namespaces": each.namespaces(namespace, each.num_shards)} for each in layout.groups
        ]
        record = Record(namespace, dict(facts), description)
        is_first = self.drift is None
        self.drift = DriftMonitor(record)
        self._store.join(record, counts_hits=True)
        if not greets:
            return
        with self._store.attempt() as slots:
            if not slots:
                return
            if slots.can_hold(layout.least_hit_bytes):
                self._greet(slots, record, facts, engine, looks_elsewhere=is_first)
            else:
                self._warn_pool_too_small(slots, layout)

    def join_with_problem(self, facts: Mapping[str, Any], engine: EngineInfo, problem: str) -> None:
        self.drift = None
        self._store.join(Record(namespace_digest(facts), dict(facts), self._describe(facts, engine, problem)))

    def name_weights_by_files(self, facts: Mapping[str, Any], live_digest: str) -> dict[str, Any]:
        """If an engine started on files that gave it these very weights, take its name for them."""
        names = [facts["weights"]]
        with self._store.attempt() as slots:
            for record in read_records(slots) if slots else ():
                if record.engine.get("live_digest") == live_digest and isinstance(record.facts, Mapping):
                    name = str(record.facts.get("weights"))
                    is_twin = namespace_digest({**facts, "weights": name}) == record.namespace
                    if is_twin and not name.startswith(MODEL_ID_PREFIX):  # Nobody has vouched for that to this engine.
                        names.append(name)
        return {**facts, "weights": min(names)}  # A digest of files sorts first.

    def _describe(self, facts: Mapping[str, Any], engine: EngineInfo, problem: str | None) -> dict[str, Any]:
        settings = self._store.settings
        description = {
            "model": engine.model,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "port": engine.port,
            "dp_rank": engine.data_parallel_rank,
            "started": self._started,
            "role": engine.role,
            "tp": engine.tensor_parallel_size,
            "problem": problem,
            "reproducible": engine.is_reproducible,
            "tiers": [str(url) for url in settings.tiers],
            "listen": settings.listen and str(settings.listen),
            "fixes": {fact: fix for fact, fix in engine.fixes.items() if fact in facts},
        }
        if engine.hosts:
            description["hosts"] = [{"name": str(each), "trouble": each.trouble} for each in engine.hosts]
            description |= {"host": engine.hosts[0].name, "ranks": list(engine.hosts[engine.own_host].ranks)}
            description |= {"tiers": [], "listen": None}
        if engine.media_path:
            description["path"] = engine.media_path
        return description

    def _greet(
        self, slots: Slots, ours: Record, facts: Mapping[str, Any], engine: EngineInfo, *, looks_elsewhere: bool
    ) -> None:
        records = read_records(slots)
        others = [record for record in records if record.is_live and record.engine.get("started") != self._started]
        twins = [record for record in others if record.model == ours.model]
        num_engines = sum(map(is_sharing, twins))
        other_pools = list(pools_with_twins(self._store, ours)) if looks_elsewhere and not num_engines else []
        block_size = ours.engine.get("block_size")
        num_blocks = _count_blocks(slots, ours)
        logger.info(
            "Sharing KV through pool %r (capacity %s, %s hashes) with %s and %s already there.%s%s%s%s%s",
            self._store.settings.pool,
            format_size(slots.table.capacity),
            printable(engine.hash_algorithm),
            _counted(num_engines, "other engine"),
            _counted(num_blocks, "block"),
            f" The block size is {block_size} tokens." if block_size else "",
            "" if num_blocks else _mention_other_blocks(slots, ours, facts, records, engine.fixes),
            _mention_pools(other_pools),
            "" if kernel.is_native else f" {kernel.describe()} {kernel.FIX}",
            engine.remark and f" {engine.remark}",
        )
        _warn_of_mistyped_pool(self._store.settings.pool, other_pools)
        _warn_media_path_mismatch(engine, twins)
        self._warn_identity_mismatch(facts, engine, [record for record in others if has_drifted(ours, record)])

    def _warn_pool_too_small(self, slots: Slots, layout: ModelLayout) -> None:
        logger.warning(
            "This engine shares nothing until pool %r is larger: its capacity is %s, and the shortest hit takes %s. "
            "Raise it with %s.",
            self._store.settings.pool,
            format_size(slots.table.capacity),
            format_size(layout.least_hit_bytes),
            self._store.settings.command("resize SIZE"),
        )

    def _warn_identity_mismatch(self, facts: Mapping[str, Any], engine: EngineInfo, records: Sequence[Record]) -> None:
        """Name what parts us from engines with our weights or our name, which were surely meant to share with us."""
        clauses = []
        one_for_each_model = {record.model: record for record in records}
        for record in one_for_each_model.values():
            clauses.append(f"With {printable(record.engine_name)}: {_name_differences(facts, record, engine.fixes)}.")
        if clauses:
            logger.warning(
                "This engine cannot share KV with %s of the same weights or name. %s %s lists it all.",
                "an engine" if len(clauses) == 1 else "other engines",
                " ".join(clauses[:MAX_NAMED_NEIGHBOURS]),
                self._store.settings.command("doctor"),
            )


def _count_blocks(slots: Slots, record: Record) -> int:
    rows = slots.table.rows
    return int((rows.blocks() & (rows.model == int.from_bytes(record.model, "little"))).sum())


def _name_differences(facts: Mapping[str, Any], record: Record, fixes: Fixes) -> str:
    found = differences(facts, record.facts if isinstance(record.facts, Mapping) else {}, fixes)
    # Layers differ whenever a setting does, and the setting is what people can change.
    found = [each for each in found if not each.fact.startswith("layers")] or found
    return "; ".join(map(str, found[:MAX_NAMED_DIFFERENCES]))


def _mention_other_blocks(
    slots: Slots, ours: Record, facts: Mapping[str, Any], records: Sequence[Record], fixes: Fixes
) -> str:
    """After a rollout no neighbour is left to differ from, but its blocks are."""
    ended = [record for record in records if not record.is_live and has_drifted(ours, record)]
    counted = [(_count_blocks(slots, record), record) for record in ended]
    num_blocks, record = max(counted, key=lambda each: each[0], default=(0, ours))
    if not num_blocks:
        return ""
    named = _name_differences(facts, record, fixes)
    return f" It cannot use {_counted(num_blocks, 'block')} of an earlier engine with its weights or name: {named}."


def _mention_pools(pools: Sequence[str]) -> str:
    if not pools:
        return ""
    named = " or ".join(map(repr, pools[:MAX_NAMED_NEIGHBOURS]))
    return f" It could share with an equal engine if its 'pool' were {named}."


def _warn_of_mistyped_pool(ours: str, others: Sequence[str]) -> None:
    """Tenants' pools are apart on purpose, but hardly two whose names differ only in case or punctuation."""

    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    lookalikes = [name for name in others if letters(name) == letters(ours)]
    if lookalikes:
        logger.warning(
            "This engine is alone in pool %r, and an equal engine is in pool %r. To share, give both one 'pool'.",
            ours,
            lookalikes[0],
        )


def _warn_media_path_mismatch(engine: EngineInfo, twins: Sequence[Record]) -> None:
    paths = [record.engine.get("path", engine.media_path) for record in twins]
    other_paths = [path for path in paths if path != engine.media_path]
    if other_paths:
        logger.warning(
            "This engine shares only the text before a prompt's first media with an engine that serves the model "
            "as %s, because the hashes of media cover that name. Give every engine the same path or Hub name.",
            printable(other_paths[0]),
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
