"""`status`: what is in the pools, who uses them, and how well they hit."""

import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..errors import printable
from ..pool.directory import SHM_PATH
from ..pool.table import Field
from ..settings import Settings, format_size
from .inspect import attached, chosen_pools, explain_no_pool, read_models, require_folder
from .output import MAX_TEXT, CommandError, conclude, console, counted, duration, table


def status(options: Namespace, settings: Settings) -> int:
    def look(*, may_fail: bool = False) -> dict[str, Any]:
        pools = []
        for each in chosen_pools(settings, is_named=bool(options.pool)):
            try:
                pools.append(_read_pool(each))
            except (OSError, CommandError) as error:
                if may_fail:
                    raise
                pools.append({"pool": each.pool, "error": str(error)})
        return {"directory": settings.directory or SHM_PATH, "pools": pools}

    def picture(report: dict[str, Any]) -> RenderableType:
        if not report["pools"]:
            return printable(explain_no_pool(settings), MAX_TEXT)
        parts: list[RenderableType] = []
        for pool in report["pools"]:
            if parts:
                parts.append("")
            parts += _draw_pool(pool, report["directory"])
        return Group(*parts)

    require_folder(settings)
    # Only the first look may fail, so that a watch survives a pool that is removed and comes back.
    report = look(may_fail=bool(options.pool))
    if options.watch and console.is_terminal and not options.json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(picture(look()), refresh=True)
                time.sleep(options.watch)
    while True:
        if options.json:
            conclude(True, report)
        else:
            console.print(picture(report))
        if not options.watch:
            return 0
        time.sleep(options.watch)
        report = look()


def _read_pool(settings: Settings) -> dict[str, Any]:
    with attached(settings) as (_, slots):
        models = read_models(slots)
        header = slots.table.header
        rows = slots.table.rows
        written = rows.written[rows.blocks()]
        oldest = max(0, int(time.time()) - int(written.min())) if len(written) else None
        asked = header[Field.ASKED_TOKENS]
        hit = header[Field.HIT_TOKENS]
        return {
            "pool": settings.pool,
            "capacity_bytes": slots.table.capacity,
            "used_bytes": slots.table.used_bytes,
            "blocks": len(written),
            "asked_tokens": asked,
            "hit_tokens": hit,
            "hit_rate": hit / asked if asked else None,
            "evictions": header[Field.EVICTIONS],
            "oldest_block_seconds": oldest,
            "models": [
                {
                    "id": model.digest.hex(),
                    "name": model.name,
                    "blocks": model.num_blocks,
                    "bytes": model.num_bytes,
                }
                for model in models
            ],
            "engines": [engine for model in models for engine in model.engines],
        }


def _draw_pool(pool: dict[str, Any], folder: str) -> Iterator[RenderableType]:
    yield Text(printable(f"Pool {pool['pool']} in {folder}", MAX_TEXT), "bold")
    if "error" in pool:
        yield printable(pool["error"], MAX_TEXT)
        return
    used = pool["used_bytes"]
    capacity = pool["capacity_bytes"]
    oldest = pool["oldest_block_seconds"]
    asked = counted(pool["asked_tokens"], "token")
    hits = f"{pool['hit_rate'] or 0:.1%} ({pool['hit_tokens']:,} of {asked})"
    yield f"  Memory     {format_size(used)} of {format_size(capacity)} ({used / capacity:.0%})"
    yield f"  Blocks     {pool['blocks']:,}" + ("" if oldest is None else f", the oldest from {duration(oldest)} ago")
    yield f"  Hit rate   {hits if pool['asked_tokens'] else 'no engine has asked yet'}"
    yield f"  Evictions  {pool['evictions']:,}"
    yield f"  Engines    {len(pool['engines'])}"
    if pool["models"]:
        rows = [(m["id"][:8], m["name"], f"{m['blocks']:,}", format_size(m["bytes"])) for m in pool["models"]]
        yield from ("", table(("Model", "Name", ">Blocks", ">Memory"), rows))
    if pool["engines"]:
        yield from (
            "",
            table(
                ("Model", "Engine", "Role", ">TP", ">Up", "Cache"),
                map(_engine_row, pool["engines"]),
            ),
        )
    ids = {engine["model"]: engine["model_id"] for engine in pool["engines"]}
    if any(engine["problem"] or engine["model_id"] != ids[engine["model"]] for engine in pool["engines"]):
        yield from ("", "Not every engine shares. `doctor`, with the same options, says why.")


def _engine_row(engine: dict[str, Any]) -> tuple[object, ...]:
    where = f"pid {engine['pid']} on {engine['host']}"
    state = "off" if engine["problem"] else "on"
    uptime = duration(engine["uptime_seconds"])
    return engine["model_id"][:8], where, engine["role"], engine["tp"], uptime, state
