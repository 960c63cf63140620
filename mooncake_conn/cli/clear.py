"""`clear`: empties a pool and its tiers, or erases one model or one tenant. It is safe beside live engines."""

import os
import sys
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from ..pool.admin import maintenance
from ..pool.index.table import DamagedTableError
from ..pool.segments.directory import Directory
from ..pool.segments.stamp import NO_SALT, UNKNOWN_TENANT
from ..settings import Settings, TierUrl, format_size
from .inspect import Model, attached, pool_exists, read_models
from .output import CommandError, conclude, counted, warn
from .tenants import chosen_tenant, count_blocks, whose
from .tiers import announce_clearing, clear_tiers, describe_cleared, given_tiers, recorded_tiers

MIN_ID_DIGITS = 4


@dataclass
class _Plan:
    """What is to be cleared."""

    title: str
    urls: list[TierUrl]
    tenant: bytes | None
    model: Model | None = None
    engines: list[dict[str, Any]] = field(default_factory=list)  # The live ones that it concerns.
    has_other_tiers: bool = False


def clear(options: Namespace, settings: Settings) -> int:
    plan = _Plan(f"pool {settings.pool}", given_tiers(options.tier), chosen_tenant(options))
    freed = maintenance.Freed()
    # After a reboot the pool is gone, but its tiers can still be cleared.
    has_pool = pool_exists(settings) or not plan.urls or options.model is not None or options.tiers
    try:
        if has_pool:
            _ask(options, settings, plan)
            # Attached anew, since the answer may have taken hours. Blocks are freed before any removal, because a
            # deleted file stays in memory while an engine has it mapped.
            with attached(settings, may_change=True) as (_, slots):
                owner = None if plan.tenant is None else slots.table.owner_of(plan.tenant)
                freed = maintenance.clear(slots, plan.model.digest if plan.model else None, owner)
        else:
            plan.urls = announce_clearing(plan.urls, _describe(plan))
            if plan.urls:
                _confirm(options, f"Clear {counted(len(plan.urls), 'tier')}?")
    except DamagedTableError:
        if not options.remove or options.tiers or options.tier:
            raise
        _confirm(options, f"Remove the damaged {plan.title}?")
    is_removed = options.remove and has_pool
    if is_removed:
        freed.num_bytes += maintenance.remove(Directory(settings))
    report: dict[str, Any] = {
        "pool": settings.pool,
        "model": plan.model and plan.model.digest.hex(),
        "removed": is_removed,
        "blocks": freed.num_blocks,
        "returned_bytes": freed.num_bytes,
        "held_blocks": freed.num_held,
        "saving_engines": sum(not each["problem"] and each["role"] != "kv_consumer" for each in plan.engines),
        "tiers": clear_tiers(plan.urls, settings, plan.model, plan.tenant),
    }
    if plan.tenant is not None:
        report |= _count_what_is_left(settings, plan.tenant, has_pool=has_pool)
    summary = _summarize(report, plan) if has_pool else f"There is no {plan.title} to clear."
    conclude(options.json, report, summary, *describe_cleared(report["tiers"]), *_notes(report, plan))
    return _judge(report)


def _ask(options: Namespace, settings: Settings, plan: _Plan) -> None:
    """Complete the plan from what is in the pool, and have it confirmed."""
    with attached(settings) as (_, slots):
        models = read_models(slots)
        if options.model is not None:
            plan.model = _choose(models, options.model)
            plan.title = f"{plan.model.name} ({plan.model.short_id}) in {plan.title}"
            models = [plan.model]
        num_blocks = sum(each.num_blocks for each in models)
        num_bytes = sum(each.num_bytes for each in models)
        if plan.tenant is not None:
            num_blocks, num_bytes = count_blocks(slots.table, plan.tenant)
    plan.engines = [engine for each in models for engine in each.engines]
    records = [record for each in models for record in each.records]
    if options.tiers:
        plan.urls += recorded_tiers(records)
        if not plan.urls:
            raise CommandError(
                f"No engine has recorded a tier for {plan.title}, so nothing was changed. "
                "Name one with --tier URL, or leave out --tiers."
            )
    plan.has_other_tiers = not plan.urls and any(record.engine.get("tiers") for record in records)
    plan.urls = announce_clearing(plan.urls, _describe(plan))
    amount = f"{counted(num_blocks, 'block')} ({format_size(num_bytes)})"
    question = f"{'Remove' if options.remove else 'Clear'} {plan.title}, with {amount}"
    if plan.tenant is not None:
        question = f"Clear {amount} {whose(plan.tenant)} from {plan.title}"
    _confirm(options, f"{question}, and clear {counted(len(plan.urls), 'tier')}?" if plan.urls else f"{question}?")


def _describe(plan: _Plan) -> str:
    if plan.tenant is not None:
        return f"The blocks {whose(plan.tenant)}"
    return f"The blocks of {plan.model.name} ({plan.model.short_id})" if plan.model else "The blocks of all models"


def _count_what_is_left(settings: Settings, tenant: bytes, *, has_pool: bool) -> dict[str, int]:
    left = {"new_blocks": 0, "unowned_blocks": 0}
    if has_pool:
        with attached(settings) as (_, slots):
            left["new_blocks"], _ = count_blocks(slots.table, tenant)
            left["unowned_blocks"], _ = count_blocks(slots.table, UNKNOWN_TENANT)
    return left


def _summarize(report: dict[str, Any], plan: _Plan) -> str:
    blocks = counted(report["blocks"], "block")
    done = f"Removed {plan.title}" if report["removed"] else f"Cleared {blocks} of {plan.title}"
    if plan.tenant is not None:
        if not report["blocks"]:
            return f"There are no blocks {whose(plan.tenant)} in {plan.title}."
        done = f"Cleared {blocks} {whose(plan.tenant)} from {plan.title}"
    if report["blocks"] and not report["returned_bytes"]:
        return f"{done}. Their slots are zeroed, and the holder keeps the memory."
    return f"{done}. The host got {format_size(report['returned_bytes'])} back."


def _notes(report: dict[str, Any], plan: _Plan) -> list[str]:
    notes = []
    has_matched = report["blocks"] or any(each["blocks"] for each in report["tiers"])
    if not has_matched and plan.tenant not in (None, NO_SALT, UNKNOWN_TENANT):
        notes.append("The salt matched nothing. It must be exactly the requests' cache_salt.")
    if plan.tenant is not None and plan.has_other_tiers:
        notes.append("The engines' tiers were left as they are. To clear those too, add --tiers.")
    if report["removed"] and plan.engines:
        notes.append(f"It had {counted(len(plan.engines), 'live engine')}, whose next request creates it again.")
    if report["saving_engines"]:
        notes.append(
            f"Blocks can come back from {counted(report['saving_engines'], 'live engine')}: when a prompt repeats, an "
            "engine publishes it again from its own prefix cache. To erase them for good, stop those requests, reset "
            "the prefix cache of each engine or restart it, and clear once more."
        )
    return notes


def _judge(report: dict[str, Any]) -> int:
    """Warn of what remains. Return 2 if bytes that were to go are left, and 1 if there may be some."""
    if report["held_blocks"]:
        held = counted(report["held_blocks"], "block")
        warn(f"A reader still holds the bytes of {held}. They miss already, and go when it ends. Run this again then.")
    if report.get("new_blocks"):
        added = counted(report["new_blocks"], "more block")
        warn(f"Engines have stored {added} meanwhile. Stop those requests, and run this again.")
    num_unowned = report.get("unowned_blocks", 0) + sum(each.get("unowned_blocks", 0) for each in report["tiers"])
    if num_unowned:
        warn(
            f"{counted(num_unowned, 'block')} from an older release cannot be told apart, since they have no owner. "
            "To clear them all, run this again with --unowned in the salt's place."
        )
    if report["held_blocks"] or report.get("new_blocks") or any(each["error"] for each in report["tiers"]):
        return 2
    return int(num_unowned > 0)


def _choose(models: list[Model], word: str) -> Model:
    def has_id(model: Model) -> bool:
        return len(word) >= MIN_ID_DIGITS and model.digest.hex().startswith(word.lower())

    matches = [model for model in models if word in (model.name, *model.names) or has_id(model)]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(f"{model.short_id} ({model.name})" for model in matches or models)
    if matches:
        raise CommandError(f"{word!r} names {len(matches)} models. Choose one by its id: {listed}.")
    raise CommandError(f"There is no model {word!r} in this pool. It has {listed or 'none'}.")


def _confirm(options: Namespace, question: str) -> None:
    if options.yes:
        return
    if not os.isatty(0):
        raise CommandError(f"{question} There is no terminal to ask on, so confirm with --yes.")
    warn(f"{question} [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CommandError("Nothing was changed.")
