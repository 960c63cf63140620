"""`replay`: hit rate against capacity for a trace, which answers "how much memory do I need?"."""

import importlib.util
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from ..pool.index.table import MAX_SLOTS
from ..settings import Settings, format_size
from .output import CommandError, conclude, console, counted, progress_bar, say, table, warn
from .sessions import overlap
from .simulation import lru_hits, optimal_hits, pool_hits
from .traces import read_trace

ENOUGH = 0.9  # Of the hits that unlimited memory would give.
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def replay(options: Namespace, _: Settings) -> int:
    if options.plot:
        _check_plot(options.plot)
    if options.capacity and not options.bytes_per_token:
        raise CommandError("--capacity needs --bytes-per-token, such as 128KiB. Or give capacities in --blocks.")
    block_size, requests, turns, has_deltas = read_trace(options.trace, options.block_size)
    num_sessions = len({turn.session for turn in turns})
    if options.users:
        if num_sessions == len(turns):
            raise CommandError("--users needs sessions of several turns: conversations, or rows with a session_id.")
        if options.users > num_sessions:
            warn(f"The trace has only {counted(num_sessions, 'session')}, so no more users than that are at work.")
        requests = [requests[index] for index in overlap(turns, options.users)]
    if options.block_size not in (None, block_size):
        warn(f"--block-size {options.block_size} is ignored, because the trace has its own block_size of {block_size}.")
    block_bytes = options.bytes_per_token and options.bytes_per_token * block_size
    keys = np.sort(np.concatenate(requests))
    num_blocks = len(keys)
    num_distinct = 1 + int(np.count_nonzero(np.diff(keys)))
    best_hits = num_blocks - num_distinct
    asked = {*options.blocks, *(size // block_bytes for size in options.capacity)}
    capacities = sorted(asked) or _spread(num_distinct, block_bytes)
    if capacities[0] < 1:
        raise CommandError(f"A --capacity is less than one block of this trace, {format_size(block_bytes)}.")
    if any(MAX_SLOTS <= capacity < num_distinct for capacity in capacities):
        raise CommandError(f"A pool holds fewer than {MAX_SLOTS:,} blocks. Choose smaller capacities.")

    points = []
    with progress_bar() as bar:
        for capacity in capacities:
            hits = best_hits
            plain_hits = best_hits
            most_hits = best_hits
            if capacity < num_distinct:
                hits = pool_hits(bar.track(requests, description=f"Replaying at {capacity:,} blocks"), capacity)
                plain_hits = lru_hits(requests, capacity)
                most_hits = optimal_hits(requests, capacity)
            point = {
                "blocks": capacity,
                "tokens": capacity * block_size,
                "bytes": block_bytes and capacity * block_bytes,
                "hit_blocks": hits,
                "hit_rate": hits / num_blocks,
                "lru_hit_rate": plain_hits / num_blocks,
                "optimal_hit_rate": most_hits / num_blocks,
            }
            points.append(point)
    report: dict[str, Any] = {
        "requests": len(requests),
        "sessions": num_sessions,
        "users": options.users,
        "deltas": has_deltas,
        "block_size": block_size,
        "blocks": num_blocks,
        "distinct_blocks": num_distinct,
        "best_hit_rate": best_hits / num_blocks,
        "capacities": points,
    }
    if options.json:
        conclude(True, report)
    else:
        _show(report)
    if options.plot:
        from .plot import draw  # matplotlib is optional, and slow to import.

        draw(report, options.plot)
        if not options.json:
            say(f"Saved the plot as {options.plot}.")
    return 0


def _spread(num_distinct: int, block_bytes: int | None) -> list[int]:
    """Return round capacities to try, up to the first that never evicts."""
    if block_bytes:
        steps = [(1 << power) // block_bytes for power in range(60)]
    else:
        steps = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
    ample = next((step for step in steps if step >= num_distinct), num_distinct)
    smaller = [step for step in steps if num_distinct / 200 <= step < min(num_distinct, MAX_SLOTS)]
    return [*smaller, ample]


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise CommandError(f"--plot takes the name of a picture, ending in {', '.join(PLOT_SUFFIXES)}, not {path}.")
    if not path.parent.is_dir():
        raise CommandError(f"The plot cannot be saved: there is no folder {path.parent}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib. Run `pip install matplotlib`, or install the extra `plot`.")


def _show(report: dict[str, Any]) -> None:
    points = report["capacities"]
    best = report["best_hit_rate"]
    blocks = f"{counted(report['blocks'], 'block')} of {report['block_size']} tokens"
    requests = counted(report["requests"], "request")
    say(f"{requests} ask for {blocks}, {report['distinct_blocks']:,} of them distinct.")
    if report["deltas"]:
        say("Each row was read as a turn's new tokens, which follow its session's earlier turns.")
    if not report["users"] and 1 < report["sessions"] < report["requests"]:
        say(f"Its {report['sessions']:,} sessions run in the file's order. Give --users N to have N run at once.")
    has_bytes = bool(points[0]["bytes"])
    rows = []
    for point in points:
        row = [f"{point['blocks']:,}", f"{point['tokens']:,}"]
        if has_bytes:
            row.append(format_size(point["bytes"]))
        row += [f"{point[name]:.1%}" for name in ("hit_rate", "lru_hit_rate", "optimal_hit_rate")]
        rows.append(row)
    memory = [">Memory"] if has_bytes else []
    console.print("", table([">Blocks", ">Tokens", *memory, ">Hit rate", ">Plain LRU", ">Best possible"], rows), "")
    if not best:
        say("No prefix of this trace repeats, so no capacity gives a hit.")
        return
    enough = next((point for point in points if point["hit_rate"] >= ENOUGH * best), None)
    say(f"Unlimited memory would hit {best:.1%} of the blocks.")
    if enough:
        size = format_size(enough["bytes"]) if has_bytes else counted(enough["tokens"], "token")
        say(f"The least of these that gets {ENOUGH:.0%} of those hits is {size}.")
    else:
        say("Try larger capacities too.")
    if not has_bytes:
        say("Give --bytes-per-token to see the capacities as memory.")
