"""`check`, `clear` and `resize`: the commands that change a pool.

All are safe beside live engines.
"""

import contextlib
import os
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from typing import Any

from ..errors import FaultLog
from ..pool.admin import maintenance
from ..pool.admin.audit import Problem, Report, audit
from ..pool.index.table import DamagedTableError, Field, Table
from ..pool.segments.directory import TABLE_NAME, Directory
from ..pool.segments.limits import resolve_capacity, tightest_limit
from ..pool.slots.allocator import Slots
from ..settings import MAX_CAPACITY_BYTES, MIN_CAPACITY_BYTES, Settings, TierUrl, format_size
from .inspect import Model, attached, pool_exists, read_models
from .output import CommandError, conclude, counted, progress_bar, warn
from .tiers import announce_clearing, clear_tiers, describe_cleared, given_tiers, recorded_tiers

MAX_SHOWN_PROBLEMS = 20
MIN_ID_DIGITS = 4


def check(options: Namespace, settings: Settings) -> int:
    rebuilt = ""
    try:
        with attached(settings, may_change=options.fix) as (_, slots), progress_bar() as bar:
            task = bar.add_task(f"Checking pool {settings.pool}", total=None)

            def show_progress(done: int, total: int) -> None:
                bar.update(task, completed=done, total=total)

            found = audit(slots, fix=options.fix, progress=show_progress)
    except DamagedTableError:
        rebuilt = _rebuild(settings) if options.fix else ""
        name = os.path.basename(Directory(settings).path_of(TABLE_NAME))
        found = Report(problems=[Problem("damaged table", name, is_fixed=options.fix)])

    problems = [{"kind": each.kind, "file": each.name, "fixed": each.is_fixed} for each in found.problems]
    report = {name.removeprefix("num_"): value for name, value in asdict(found).items()}
    report["problems"] = problems
    left = Counter(each.kind for each in found.problems if not each.is_fixed)

    lines = []
    for problem in found.problems[:MAX_SHOWN_PROBLEMS]:
        mark = " (fixed)" if problem.is_fixed else ""
        lines.append(f"{problem.kind}{mark}: {problem.name}")
    if len(problems) > MAX_SHOWN_PROBLEMS:
        lines.append(f"--json lists {len(problems) - MAX_SHOWN_PROBLEMS:,} more.")
    intact = counted(found.num_blocks, "intact block")
    lines.append(rebuilt or f"Pool {settings.pool} has {intact}, {format_size(found.num_bytes)}.")
    if found.num_busy:
        lines.append(f"Skipped {counted(found.num_busy, 'file')} in use by a writer.")
    lines.append(_conclusion(len(problems), left, options.fix))
    conclude(options.json, {"pool": settings.pool} | report, *lines)
    return 1 if left else 0


def _conclusion(num_problems: int, left: Counter[str], has_tried: bool) -> str:
    if not num_problems:
        return "No problems found."
    if not left:
        return f"Fixed {counted(num_problems, 'problem')}."
    if "untrusted file" in left and (has_tried or len(left) == 1):
        advice = "An untrusted file is never touched: check --group, or have its owner delete it."
    else:
        advice = "Files in use cannot be repaired: try again." if has_tried else "Run with --fix to repair the pool."
    return f"{counted(left.total(), 'problem')} {'left' if has_tried else 'found'}. {advice}"


def _rebuild(settings: Settings) -> str:
    """Replace the table.

    Engines adopt the new one's capacity, so keep the old one's if it can still be read.
    """
    directory = Directory(settings)
    capacity = None
    with contextlib.suppress(FileNotFoundError), directory.open(TABLE_NAME) as file:
        stored = int.from_bytes(os.pread(file.fd, 8, Field.CAPACITY * 8), "little")
        capacity = stored if MIN_CAPACITY_BYTES <= stored <= MAX_CAPACITY_BYTES else None
    table = Table.open(directory, resolve_capacity(capacity, directory.path))
    Slots(directory, table, FaultLog()).sweep()
    lost = "" if capacity else f" The old one was lost; {settings.command('resize SIZE')} sets another."
    return f"Pool {settings.pool} starts again empty, with a capacity of {format_size(table.capacity)}.{lost}"


def clear(options: Namespace, settings: Settings) -> int:
    pool = f"pool {settings.pool}"
    model = None
    num_blocks = 0
    num_bytes = 0
    notes = []
    urls = given_tiers(options.tier)
    report: dict[str, Any] = {
        "pool": settings.pool,
        "model": None,
        "removed": False,
        "blocks": 0,
        "returned_bytes": 0,
        "held_blocks": 0,
        "saving_engines": 0,
    }
    # After a reboot the pool is gone, but its tiers can still be cleared.
    if urls and not pool_exists(settings) and options.model is None and not options.tiers:
        urls = announce_clearing(urls, None)
        if urls:
            _confirm(options, f"Clear {counted(len(urls), 'tier')}?")
        return _end_clearing(options, settings, urls, None, report, f"There is no {pool} to clear.")
    try:
        with attached(settings) as (_, slots):
            models = read_models(slots)
            if options.model is not None:
                model = _choose(models, options.model)
                models = [model]
                pool = f"{model.name} ({model.short_id}) in {pool}"
            num_blocks = sum(each.num_blocks for each in models)
            size = sum(each.num_bytes for each in models)
            verb = "Remove" if options.remove else "Clear"
            if options.tiers:
                urls = urls + recorded_tiers(record for each in models for record in each.records)
                if not urls:
                    raise CommandError(f"No engine has recorded a tier for {pool}. Name one with --tier URL.")
            urls = announce_clearing(urls, model)
            question = f"{verb} {pool}, with {counted(num_blocks, 'block')} ({format_size(size)})"
            _confirm(
                options,
                f"{question}, and clear {counted(len(urls), 'tier')}?" if urls else f"{question}?",
            )
        # Attached anew, since the answer may have taken hours. Blocks are freed before any removal, because a deleted
        # file stays in memory while an engine has it mapped.
        with attached(settings, may_change=True) as (_, slots):
            num_bytes, report["held_blocks"] = maintenance.clear(slots, model.digest if model else None)
        num_engines = sum(len(each.engines) for each in models)
        if options.remove and num_engines:
            notes.append(f"It had {counted(num_engines, 'live engine')}, whose next request creates it again.")
        num_saving = sum(_saves(engine) for each in models for engine in each.engines)
        report["saving_engines"] = num_saving
        if num_saving:
            notes.append(
                f"Blocks can come back from {counted(num_saving, 'live engine')}: when a prompt repeats, an engine "
                "publishes it again from its own prefix cache. To erase them for good, stop those requests, reset the "
                "prefix cache of each engine or restart it, and clear once more."
            )
    except DamagedTableError:
        if not options.remove or options.tiers or options.tier:
            raise
        _confirm(options, f"Remove the damaged {pool}?")
    if options.remove:
        num_bytes += maintenance.remove(Directory(settings))
    report |= {"model": model and model.digest.hex(), "removed": options.remove}
    report |= {"blocks": num_blocks, "returned_bytes": num_bytes}
    done = f"Removed {pool}" if options.remove else f"Cleared {counted(num_blocks, 'block')} of {pool}"
    summary = f"{done}. The host got {format_size(num_bytes)} back."
    return _end_clearing(options, settings, urls, model, report, summary, *notes)


def _saves(engine: dict[str, object]) -> bool:
    return not engine["problem"] and engine["role"] != "kv_consumer"


def _end_clearing(
    options: Namespace,
    settings: Settings,
    urls: list[TierUrl],
    model: Model | None,
    report: dict[str, Any],
    *lines: str,
) -> int:
    tiers = clear_tiers(urls, settings, model)
    conclude(options.json, report | {"tiers": tiers}, *lines, *describe_cleared(tiers))
    if report["held_blocks"]:
        held = counted(report["held_blocks"], "block")
        warn(f"A reader still holds the bytes of {held}. They miss already, and go when it ends. Run this again then.")
    return 2 if report["held_blocks"] or any(each["error"] for each in tiers) else 0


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


def resize(options: Namespace, settings: Settings) -> int:
    size = Settings.parse({"capacity": " ".join(options.size)}).capacity
    with attached(settings, may_change=True) as (store, slots):
        table = slots.table
        folder = store.directory.path
        before = table.capacity
        num_blocks = int(table.rows.blocks().sum())
        capacity = resolve_capacity(size, folder)
        maintenance.resize(slots, capacity)
        used = table.used_bytes
        num_evicted = max(0, num_blocks - int(table.rows.blocks().sum()))
    limit = tightest_limit(folder)
    reach = used + max(0, limit.room_bytes)
    if capacity > reach:
        warn(f"The pool will stop growing at {format_size(reach)}, since {limit}. {limit.fix}")
    report = {
        "pool": settings.pool,
        "old_capacity_bytes": before,
        "capacity_bytes": capacity,
        "used_bytes": used,
        "evicted_blocks": num_evicted,
    }
    lines = [f"Resized pool {settings.pool} from {format_size(before)} to {format_size(capacity)}."]
    if num_evicted:
        lines.append(f"Evicted {counted(num_evicted, 'block')}.")
    if used > capacity:
        lines.append(f"It still uses {format_size(used)}: blocks that are being read go at a later write.")
    conclude(options.json, report, *lines)
    return 0
