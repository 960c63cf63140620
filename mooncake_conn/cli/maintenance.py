"""`check`, `resize` and `ttl`. All are safe beside live engines."""

import contextlib
import os
from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from ..errors import FaultLog
from ..pool.admin import maintenance
from ..pool.admin.audit import Problem, Report, audit
from ..pool.index.table import DamagedTableError, Field, Table
from ..pool.segments.directory import TABLE_NAME, Directory
from ..pool.segments.limits import resolve_capacity, tightest_limit
from ..pool.slots.allocator import Slots
from ..settings import MAX_CAPACITY_BYTES, MIN_CAPACITY_BYTES, Settings, format_duration, format_size
from .inspect import attached
from .output import CommandError, conclude, counted, progress_bar, warn

MAX_SHOWN_PROBLEMS = 20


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
        is_held = table.is_held  # Then this process's limits say nothing.
        num_evicted = max(0, num_blocks - int(table.rows.blocks().sum()))
    limit = tightest_limit(folder)
    reach = used + max(0, limit.room_bytes)
    if capacity > reach and not is_held:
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


def ttl(options: Namespace, settings: Settings) -> int:
    seconds = Settings.parse({"ttl": " ".join(options.time)}).ttl
    if options.time[-1][-1:].isdigit():  # Taking a forgotten h for seconds would empty the pool.
        raise CommandError("Give the time a unit, as in 90s, 30m, 1h or 7d.")
    with attached(settings, may_change=True) as (_, slots):
        header = slots.table.header
        before = slots.table.ttl
        header[Field.TTL] = seconds or 0
        header[Field.SWEPT_AT] = 0
        num_expired = maintenance.expire_if_due(slots)
    report = {
        "pool": settings.pool,
        "old_ttl_seconds": before or None,
        "ttl_seconds": seconds,
        "expired_blocks": num_expired,
    }
    rule = f"expire after {format_duration(seconds)} without a use" if seconds else "do not expire"
    lines = [f"The blocks of pool {settings.pool} now {rule}."]
    if num_expired:
        lines.append(f"Removed {counted(num_expired, 'block')}.")
    if before and not 0 < (seconds or 0) <= before:
        lines.append("An engine that starts with a shorter 'ttl' lowers it again.")
    conclude(options.json, report, *lines)
    return 0
