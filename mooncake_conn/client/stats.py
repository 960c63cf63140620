"""The counters and gauges of an engine. A new metric goes here, and every plugin then exports it."""

import enum
import time
from typing import Any

from ..counters import CounterKey, Counters
from ..errors import FaultLog, MissReason
from ..pool.admin.hit_counters import Counts
from ..pool.eviction.hit_density import CAPACITY_RATIOS, HitDensity
from ..pool.index.table import Field, Table
from ..pool.slots.lease import Outcome
from ..pool.store import Store
from ..settings import Settings
from ..tiers import mover
from .neighbours import DriftMonitor

GAUGE_SECONDS = 1.0


class GiveUp(enum.StrEnum):
    """Why a wait for another engine ended without all that it was for. The values are the labels of a metric."""

    UNSTORED = "unstored"  # That engine died, dropped its request or could not save.
    STOPPED = "stopped"
    SLOW = "slow"


_ENGINE_COUNTERS = {
    "asked_tokens": "Tokens that the engine's own prefix cache did not have.",
    "hit_tokens": "Tokens that came from the pool instead of being computed.",
    "load_bytes": "Bytes read from the pool, by all ranks.",
    "load_seconds": "Time spent on loads, by each one's slowest rank.",
    "saved_blocks": "Blocks that this engine was the first to store in the pool.",
    "save_bytes": "Bytes written to the pool, by all ranks.",
    "save_seconds": "Time spent on saves, by each one's slowest rank.",
    "failed_loads": "Loads that ended early. Their requests recomputed the rest.",
    "skipped_saves": "Blocks that were not stored.",
    "unshared_requests": "Requests served wholly or partly without the pool.",
    "waits": "Times that a request waited for another engine to compute its prefix.",
    "wait_seconds": "Time that requests spent in those waits.",
    "wait_saved_tokens": "Tokens that reached the pool during those waits.",
    "abandoned_waits": "Waits that ended early. Their requests computed the rest.",
    "handoffs": "Requests that came from a prefill engine.",
    "handoff_recomputed_tokens": "Tokens of those requests' full blocks that the pool could not supply.",
    "pool_evictions": "Blocks that any process has evicted from the pool. All of a pool's engines count the same.",
    "pool_expirations": "Blocks that have left the pool because of its ttl, likewise.",
}
COUNTERS = _ENGINE_COUNTERS | mover.COUNTERS
GAUGES = {
    "sharing": "1 while the engine uses the pool.",
    "unreproducible": "1 if no other process can compute this engine's block hashes.",
    "mismatched_engines": "Live engines in the pool that have this one's weights or name, and cannot share with it.",
    "pool_used_bytes": "Memory that the pool owns on this host.",
    "pool_capacity_bytes": "Memory that the pool may own on this host.",
    "pool_reachable_bytes": "The capacity, or less while a limit on memory keeps the pool from growing.",
    "pool_evicted_age_seconds": "How long ago the blocks that the pool has lately evicted were last used.",
    "pool_hit_rate": "The pool's recent hit rate, at capacity_ratio 1, and what it would be at the other ratios.",
}

_ONLY_IN_SAVES = (MissReason.FULL, MissReason.STAGING)
_ONLY_IN_LOADS = (MissReason.MISSING, MissReason.BUSY, MissReason.DAMAGED, MissReason.UNPLANNED)
_REASONS = {
    "failed_loads": [reason.value for reason in MissReason if reason not in _ONLY_IN_SAVES],
    "skipped_saves": [reason.value for reason in MissReason if reason not in _ONLY_IN_LOADS],
    "unshared_requests": ["adapter", "hosts", "media", "streaming", "weights"],
    "abandoned_waits": [reason.value for reason in GiveUp],
}

_WARNINGS = {
    MissReason.ADAPTER: (
        "A LoRA adapter's files are not what this engine has loaded or cached, so its requests miss. Load the adapter "
        "again, then reset the engine's prefix cache."
    ),
    MissReason.STAGING: "Saves fell behind and requests needed their blocks, so the ends of some prompts will miss.",
}


def label_name(metric: str) -> str | None:
    """Return the name of a metric's label, if it has one."""
    if metric in mover.COUNTERS:
        return "tier"
    if metric == "pool_hit_rate":
        return "capacity_ratio"
    return "reason" if metric in _REASONS else None


def counter_keys(settings: Settings) -> list[CounterKey]:
    """Return every counter that an engine with these settings keeps, so that a plugin can start them at zero."""
    keys: list[CounterKey] = [(name, None) for name in _ENGINE_COUNTERS if name not in _REASONS]
    keys += [(name, reason) for name, reasons in _REASONS.items() for reason in reasons]
    return [*keys, *mover.counter_keys(settings)]


class Stats:
    """Counts what an engine does, and warns of each kind of miss that a user can do something about."""

    def __init__(self, store: Store) -> None:
        self.counters = Counters()
        self._store = store
        self._faults = FaultLog()
        self._gauges: dict[str, float] = {}
        self._pool_gauges: dict[str, float] = {}
        self._pool_totals: dict[str, int] = {}
        self._gauges_due = 0.0
        self._was_sharing = False

    def count_asked(self, num_tokens: int, tenant: bytes) -> None:
        """Count one request, with the tokens that the engine's own cache lacks."""
        self.counters.add("asked_tokens", num_tokens)
        self._store.count(Counts(num_requests=1, asked_tokens=num_tokens), tenant)

    def count_load(self, outcome: Outcome, num_hit_tokens: int, tenant: bytes) -> None:
        """Count a load, with its outcome over all ranks."""
        self._count_copy("load", outcome)
        if outcome.reason:
            self.counters.add("failed_loads", 1, outcome.reason.value)
        self.counters.add("hit_tokens", num_hit_tokens)
        self._store.count(Counts(hit_tokens=num_hit_tokens), tenant)

    def count_save(self, outcome: Outcome, num_planned_blocks: int) -> None:
        """Count a save, with its outcome over all ranks."""
        self._count_copy("save", outcome)
        self.counters.add("saved_blocks", min(outcome.num_stored, outcome.num_blocks))
        if outcome.reason:
            self.count_skipped(num_planned_blocks - outcome.num_blocks, outcome.reason)

    def count_skipped(self, num_blocks: int, reason: MissReason) -> None:
        self.counters.add("skipped_saves", num_blocks, reason.value)
        if num_blocks and reason == MissReason.FULL:
            resize = self._store.settings.command("resize SIZE")
            message = f"The pool has no room for a whole prompt, so only its start will hit. See {resize}."
            with self._store.attempt() as slots:
                if slots and slots.table.is_held:
                    message += " If this model has just joined the pool, its holder is still making room for it."
            self._faults.warn(reason, message)

    def count_unshared(self, kind: str, explanation: str, *, is_partly_shared: bool = False) -> None:
        self.counters.add("unshared_requests", 1, kind)
        extent = "partly without" if is_partly_shared else "without"
        self._faults.warn(kind, f"A request is served {extent} the cache. {explanation}")

    def count_wait(self) -> None:
        self.counters.add("waits", 1)

    def count_wait_ended(self, seconds: float, num_saved_tokens: int, give_up: GiveUp | None) -> None:
        self.counters.add("wait_seconds", seconds)
        self.counters.add("wait_saved_tokens", num_saved_tokens)
        if give_up:
            self.counters.add("abandoned_waits", 1, give_up.value)

    def count_handoff(self) -> None:
        self.counters.add("handoffs", 1)

    def count_recomputed(self, num_tokens: int) -> None:
        self.counters.add("handoff_recomputed_tokens", num_tokens)
        if num_tokens:
            settings = self._store.settings
            self._faults.warn(
                "handoff",
                f"A prompt that was prefilled elsewhere is not all in the pool, so {num_tokens} of its tokens are "
                f"computed again. {settings.command('doctor')} says whether the two engines share. If they do, see "
                f"the prefill's skipped saves, and {settings.command('resize SIZE')}.",
            )

    def take(self, *, is_sharing: bool, is_reproducible: bool, drift: DriftMonitor | None) -> dict[str, Any] | None:
        """Return `counters` and `gauges` as plain data. A key is a name, then its label if it has one."""
        has_switched = is_sharing != self._was_sharing
        self._was_sharing = is_sharing
        is_due = time.monotonic() >= self._gauges_due
        if not self.counters and not has_switched and not is_due:
            return None
        if is_due:
            self._gauges_due = time.monotonic() + GAUGE_SECONDS
        gauges: dict[str, float] = {"sharing": 0, "unreproducible": int(not is_reproducible)}
        with self._store.attempt() as slots:
            if slots:
                gauges["sharing"] = int(is_sharing)
                gauges |= memory_gauges(slots.table)
                gauges["mismatched_engines"] = drift.count(slots) if drift else 0
                self._follow_total("pool_evictions", slots.table.header[Field.EVICTIONS])
                self._follow_total("pool_expirations", slots.table.header[Field.EXPIRATIONS])
                if is_due:
                    self._pool_gauges = eviction_gauges(slots.policy.density)
                gauges |= self._pool_gauges
        increases = self.counters.take()
        if not increases and gauges == self._gauges:
            return None
        self._gauges = gauges
        counters = {" ".join(filter(None, key)): amount for key, amount in increases.items()}
        return {"counters": counters, "gauges": dict(gauges)}

    def _follow_total(self, name: str, total: int) -> None:
        self.counters.add(name, max(total - self._pool_totals.get(name, total), 0))
        self._pool_totals[name] = total

    def _count_copy(self, direction: str, outcome: Outcome) -> None:
        self.counters.add(f"{direction}_bytes", outcome.num_bytes)
        self.counters.add(f"{direction}_seconds", outcome.seconds)
        if outcome.reason in _WARNINGS:
            self._faults.warn(outcome.reason, _WARNINGS[outcome.reason])


def memory_gauges(table: Table) -> dict[str, float]:
    return {
        "pool_used_bytes": table.used_bytes,
        "pool_capacity_bytes": table.capacity,
        "pool_reachable_bytes": table.reachable_bytes,
    }


def eviction_gauges(density: HitDensity) -> dict[str, float]:
    gauges = {"pool_evicted_age_seconds": density.evicted_seconds() or 0}
    sizing = density.sizing()
    if sizing:
        rates = zip((*CAPACITY_RATIOS, 8), (*sizing.hit_rates, sizing.best_hit_rate), strict=True)
        gauges |= {f"pool_hit_rate {ratio}": rate for ratio, rate in rates}
    return gauges
