"""Finds pools without ever creating one, and reads which models and engines are in them."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ..errors import printable
from ..identity import MODEL_DIGEST_BYTES, Fixes
from ..pool.admin.hit_counters import HitCounts, read_hit_counts
from ..pool.admin.records import Record, read_records
from ..pool.index.table import DamagedTableError
from ..pool.segments.directory import SHM_PATH, TABLE_NAME, Directory, list_pools
from ..pool.slots.allocator import Slots
from ..pool.store import Store
from ..settings import MAX_CAPACITY_BYTES, Settings
from .output import CommandError

T = TypeVar("T")


def pool_exists(settings: Settings) -> bool:
    directory = Directory(settings)
    if not os.path.isdir(directory.path):
        return False
    return directory.exists(TABLE_NAME) or bool(directory.names())


def explain_no_pool(settings: Settings) -> str:
    folder = settings.directory or SHM_PATH
    pools = list_pools(settings.directory)
    if not os.path.isdir(folder):
        return f"There is no folder {folder}. Give --directory as the engines' 'directory'."
    if pools:
        return f"There is no pool {settings.pool!r} in {folder}. Choose one with --pool: {', '.join(pools)}."
    return f"There are no pools in {folder}. An engine creates its pool when it starts. Is it in another --directory?"


def require_folder(settings: Settings) -> None:
    if settings.directory and not os.path.isdir(settings.directory):
        raise CommandError(explain_no_pool(settings))


def require_pool(settings: Settings) -> None:
    if not pool_exists(settings):
        raise CommandError(explain_no_pool(settings))


def chosen_pools(settings: Settings, *, is_named: bool) -> list[Settings]:
    """Return the pool that --pool names, or else all in the folder."""
    if is_named:
        return [settings]
    return [replace(settings, pool=name) for name in list_pools(settings.directory)]


@contextlib.contextmanager
def attached(settings: Settings, *, may_change: bool = False) -> Iterator[tuple[Store, Slots]]:
    require_pool(settings)
    with contextlib.closing(Store(settings, create=False, is_read_only=not may_change)) as store:
        try:
            slots = store.attach()
        except FileNotFoundError:
            raise DamagedTableError(
                f"Pool {settings.pool!r} has no table. An engine, or {settings.command('check --fix')}, rebuilds it."
            ) from None
        yield store, slots


def typed(fields: Mapping[str, object], name: str, kind: type[T]) -> T | None:
    """Read a field that another process, perhaps of another release, wrote."""
    value = fields.get(name)
    return value if isinstance(value, kind) else None


@dataclass
class Model:
    """One set of facts. Its engines share, and no other model's blocks are of use to them."""

    digest: bytes
    records: list[Record] = field(default_factory=list)
    num_blocks: int = 0
    num_bytes: int = 0
    hit_counts: HitCounts | None = None  # None unless an engine has counted it.

    @property
    def facts(self) -> Mapping[str, object]:
        facts = self.records[0].facts if self.records else {}
        return facts if isinstance(facts, Mapping) else {"facts": facts}

    @property
    def fixes(self) -> Fixes:
        return {fact: fix for record in self.records for fact, fix in record.fixes.items()}

    @property
    def names(self) -> list[str]:
        recorded = [typed(record.engine, "model", str) for record in self.records]
        served = [name for name in recorded if name]
        described = printable(self.records[0].facts, 60) if self.records else "unknown"
        return list(dict.fromkeys(served)) or [typed(self.facts, "model", str) or described]

    @property
    def name(self) -> str:
        return ", ".join(self.names)

    def recorded_count(self, name: str) -> int | None:
        counts = (typed(record.engine, name, int) or 0 for record in self.records)
        return next((count for count in counts if 0 < count < MAX_CAPACITY_BYTES), None)

    @property
    def short_id(self) -> str:
        return self.digest.hex()[:8]

    @property
    def engines(self) -> list[dict[str, Any]]:
        """Return the live engines, oldest first."""
        engines = [_describe_engine(record) for record in self.records if record.is_live]
        return sorted(engines, key=lambda engine: -engine["uptime_seconds"])


def read_models(slots: Slots) -> list[Model]:
    """Return the models that have blocks or a live engine, largest first."""
    rows = slots.table.rows
    is_block = rows.blocks()
    ids, which, counts = np.unique(rows.model[is_block], return_inverse=True, return_counts=True)
    sizes = np.bincount(which, rows.size[is_block])
    models = {}
    for number, count, size in zip(ids.tolist(), counts.tolist(), sizes.tolist(), strict=True):
        digest = number.to_bytes(MODEL_DIGEST_BYTES, "little")
        models[digest] = Model(digest, num_blocks=count, num_bytes=int(size))
    for record in sorted(read_records(slots), key=lambda record: not record.is_live):
        if record.is_live or record.model in models:
            models.setdefault(record.model, Model(record.model)).records.append(record)
    hit_counts = read_hit_counts(slots)
    for digest, model in models.items():
        model.hit_counts = hit_counts.get(digest)
    return sorted(models.values(), key=lambda model: -model.num_bytes)


def describe_hosts(engine: Mapping[str, Any]) -> str:
    names = ", ".join(str(host["name"]) for host in engine["hosts"])
    return f"The engine at {engine['name']} spans {names}. Its ranks here: {', '.join(map(str, engine['ranks']))}."


def describe_troubles(engine: Mapping[str, Any]) -> list[str]:
    return [
        f"{host['name']} keeps the engine at {engine['name']} from hitting: it {host['trouble']}."
        for host in engine["hosts"]
        if host["trouble"]
    ]


def _describe_engine(record: Record) -> dict[str, Any]:
    engine = record.engine
    started = typed(engine, "started", float) or typed(engine, "started", int) or time.time()
    return {
        "model": typed(engine, "model", str),
        "name": record.engine_name,
        "port": typed(engine, "port", int),
        "pid": typed(engine, "pid", int),
        "host": typed(engine, "host", str),
        "role": typed(engine, "role", str),
        "tp": typed(engine, "tp", int),
        "ranks": [rank for rank in typed(engine, "ranks", list) or () if type(rank) is int],
        "hosts": [
            {name: typed(host, name, str) for name in ("name", "trouble")}
            for host in typed(engine, "hosts", list) or ()
            if isinstance(host, Mapping)
        ],
        "reproducible": typed(engine, "reproducible", bool),
        "problem": typed(engine, "problem", str),
        "model_id": record.model.hex(),
        "uptime_seconds": round(max(0, time.time() - started), 3),
    }
