"""`status`: what is in the pools, who uses them, and how well they hit."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..errors import printable
from ..pool.index.table import Field
from ..pool.segments.directory import SHM_PATH
from ..settings import Settings, format_duration, format_size
from .inspect import (
    Model,
    attached,
    chosen_pools,
    describe_hosts,
    describe_troubles,
    explain_no_pool,
    read_models,
    require_folder,
)
from .output import MAX_TEXT, CommandError, conclude, console, counted, duration, table
from .sizing import draw_sizing, read_sizing
from .tenants import chosen_tenant, draw_tenants, read_tenants

# What fits one screen.
MAX_DETAILED_POOLS = 3
MAX_LISTED_POOLS = 20
MAX_SHOWN_MODELS = 3
MAX_SHOWN_ENGINES = 8


def status(options: Namespace, settings: Settings) -> int:
    tenant = chosen_tenant(options)

    def look(*, may_fail: bool = False) -> dict[str, Any]:
        pools = []
        for each in chosen_pools(settings, is_named=bool(options.pool)):
            try:
                pools.append(_read_pool(each, tenant))
            except (OSError, CommandError) as error:
                if may_fail:
                    raise
                pools.append({"pool": each.pool, "error": str(error)})
        return {"directory": settings.directory or SHM_PATH, "pools": pools}

    def picture(report: dict[str, Any]) -> RenderableType:
        if not report["pools"]:
            return printable(explain_no_pool(settings), MAX_TEXT)
        if len(report["pools"]) > MAX_DETAILED_POOLS and tenant is None:
            return Group(*_list_pools(report["pools"]))
        parts: list[RenderableType] = []
        for pool in report["pools"]:
            if parts:
                parts.append("")
            parts += _draw_pool(pool, report["directory"], has_chosen_tenant=tenant is not None)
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


def _read_pool(settings: Settings, tenant: bytes | None) -> dict[str, Any]:
    with attached(settings) as (_, slots):
        models = read_models(slots)
        header = slots.table.header
        rows = slots.table.rows
        used = rows.used[rows.blocks()]
        oldest = max(0, int(time.time()) - int(used.min())) if len(used) else None
        asked = header[Field.ASKED_TOKENS]
        hit = header[Field.HIT_TOKENS]
        return {
            "pool": settings.pool,
            "capacity_bytes": slots.table.capacity,
            "used_bytes": slots.table.used_bytes,
            "reachable_bytes": slots.table.reachable_bytes,
            "holder": slots.table.holder_state,
            "blocks": len(used),
            "asked_tokens": asked,
            "hit_tokens": hit,
            "hit_rate": hit / asked if asked else None,
            "evictions": header[Field.EVICTIONS],
            "evicted_age_seconds": slots.policy.density.evicted_seconds(),
            "oldest_block_seconds": oldest,
            "ttl_seconds": slots.table.ttl or None,
            "expirations": header[Field.EXPIRATIONS],
            **read_tenants(slots.table, models, tenant),
            "models": list(map(_describe_model, models)),
            "engines": [engine for model in models for engine in model.engines],
            **read_sizing(slots, settings),
        }


def _describe_model(model: Model) -> dict[str, Any]:
    hit_counts = model.hit_counts
    return {
        "id": model.digest.hex(),
        "name": model.name,
        "blocks": model.num_blocks,
        "bytes": model.num_bytes,
        "block_size": model.recorded_count("block_size"),
        "bytes_per_token": model.recorded_count("bytes_per_token"),
        "asked_tokens": hit_counts and hit_counts.total.asked_tokens,
        "hit_tokens": hit_counts and hit_counts.total.hit_tokens,
        "recent_requests": hit_counts and hit_counts.recent.num_requests,
        "recent_hit_rate": hit_counts and hit_counts.recent.hit_rate,
    }


def _list_pools(pools: list[dict[str, Any]]) -> Iterator[RenderableType]:
    rows = []
    for pool in sorted(pools, key=lambda pool: -pool.get("used_bytes", math.inf))[:MAX_LISTED_POOLS]:
        if "error" in pool:
            rows.append([pool["pool"], "cannot be read"])
            continue
        memory = f"{format_size(pool['used_bytes'])} of {format_size(pool['capacity_bytes'])}"
        hit_rate = "" if pool["recent_hit_rate"] is None else f"{pool['recent_hit_rate']:.1%}"
        rows.append([pool["pool"], memory, f"{pool['blocks']:,}", hit_rate, len(pool["engines"])])
    yield table(("Pool", ">Memory", ">Blocks", ">Hit rate", ">Engines"), rows)
    yield f"There are {len(pools):,} pools. --pool NAME shows one in full, and --json all."


def _draw_pool(pool: dict[str, Any], folder: str, *, has_chosen_tenant: bool) -> Iterator[RenderableType]:
    yield Text(printable(f"Pool {pool['pool']} in {folder}", MAX_TEXT), "bold")
    if "error" in pool:
        yield printable(pool["error"], MAX_TEXT)
        return
    used = pool["used_bytes"]
    capacity = pool["capacity_bytes"]
    oldest = pool["oldest_block_seconds"]
    requests = counted(pool["recent_requests"], "request")
    hits = f"{pool['recent_hit_rate'] or 0:.1%} over about the last {requests}"
    age = pool["evicted_age_seconds"]
    yield f"  Memory     {format_size(used)} of {format_size(capacity)} ({used / capacity:.0%})"
    if pool["reachable_bytes"] < capacity:
        yield "  Limit      a limit on memory keeps it from growing. `doctor` says more"
    if pool["holder"]:
        in_blocks = format_size(sum(model["bytes"] for model in pool["models"]))
        yield f"  Holder     {pool['holder']}, and blocks fill {in_blocks} of its memory"
    yield f"  Blocks     {pool['blocks']:,}" + (
        "" if oldest is None else f", the oldest last used {duration(oldest)} ago"
    )
    yield f"  Hit rate   {'no recent request' if pool['recent_hit_rate'] is None else hits}"
    yield f"  Evictions  {pool['evictions']:,}" + (f", lately of blocks unused for {duration(age)}" if age else "")
    if pool["ttl_seconds"]:
        yield f"  Expired    {pool['expirations']:,}, with a ttl of {format_duration(pool['ttl_seconds'])}"
    yield f"  Engines    {len(pool['engines'])}"
    yield from _draw_models(pool)
    yield from draw_tenants(pool, is_chosen=has_chosen_tenant)
    yield from _draw_engines(pool["engines"])
    ids = {engine["model"]: engine["model_id"] for engine in pool["engines"]}
    if any(engine["problem"] or engine["model_id"] != ids[engine["model"]] for engine in pool["engines"]):
        yield from ("", "Not every engine shares. `doctor`, with the same options, says why.")
    yield from draw_sizing(pool)


def _draw_models(pool: dict[str, Any]) -> Iterator[RenderableType]:
    """Describe the largest models, those with a live engine first."""
    live_ids = {engine["model_id"] for engine in pool["engines"]}
    models = sorted(pool["models"], key=lambda model: model["id"] not in live_ids)
    for model in models[:MAX_SHOWN_MODELS]:
        yield ""
        yield Text(f"Model {model['id'][:8]}  {printable(model['name'], MAX_TEXT)}", "bold")
        if model["recent_hit_rate"] is not None:
            yield f"  Benefit    {counted(model['hit_tokens'], 'token')} not computed"
        yield f"  Holds      {_describe_blocks(model)}"
    if len(models) > MAX_SHOWN_MODELS:
        yield from ("", f"--json lists {counted(len(models) - MAX_SHOWN_MODELS, 'more model')}.")


def _describe_blocks(model: dict[str, Any]) -> str:
    text = f"{counted(model['blocks'], 'block')} in {format_size(model['bytes'])}"
    if model["block_size"]:
        text += f"; block size {model['block_size']}"
    if model["bytes_per_token"]:
        text += f", {format_size(model['bytes_per_token'])} per token"
    return text


def _draw_engines(engines: list[dict[str, Any]]) -> Iterator[RenderableType]:
    if engines:
        # If some are left out, they should not be the ones whose cache is off.
        shown = sorted(engines, key=lambda engine: not engine["problem"])[:MAX_SHOWN_ENGINES]
        yield ""
        yield table(("Engine", ">PID", "Model", "Role", ">TP", ">Up", "Cache"), map(_engine_row, shown))
        for engine in shown:
            if engine["hosts"]:
                yield from (printable(line, MAX_TEXT) for line in (describe_hosts(engine), *describe_troubles(engine)))
    if len(engines) > MAX_SHOWN_ENGINES:
        yield f"--json lists {counted(len(engines) - MAX_SHOWN_ENGINES, 'more engine')}."


def _engine_row(engine: dict[str, Any]) -> tuple[object, ...]:
    state = "off" if engine["problem"] else "on"
    uptime = duration(engine["uptime_seconds"])
    return engine["name"], engine["pid"], engine["model_id"][:8], engine["role"], engine["tp"], uptime, state
