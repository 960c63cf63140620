"""`doctor`: which engines share, why the others do not, and whether the host is fit for a pool."""

import os
import stat
import textwrap
import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from ..errors import PoolError, printable
from ..identity import Difference, differences, have_same_engine_kind
from ..pool.segments.directory import BLOCK_NAME, Directory, UntrustedFileError
from ..pool.slots.allocator import Slots
from ..settings import MAX_CAPACITY_BYTES, Settings, TierUrl, format_size
from .host import Finding, Level, check_kernel, check_memory, check_permissions, check_remove_ipc
from .inspect import (
    Model,
    attached,
    chosen_pools,
    describe_hosts,
    describe_troubles,
    explain_no_pool,
    pool_exists,
    read_models,
    require_folder,
    typed,
)
from .output import MAX_TEXT, conclude, console, counted, say
from .sizing import read_sizing
from .tiers import check_tiers, given_tiers

IDLE_SECONDS = 900
MARGIN = len("problem  ")
MAX_COMPARISONS = 8
MAX_SHOWN = {"ok": 8, "note": 3, "problem": 8}
_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


class Party(NamedTuple):
    """A model in one pool, with its live engines."""

    pool: str
    model: Model
    engines: list[dict[str, Any]]

    @property
    def is_comparable(self) -> bool:
        """Return whether its facts are complete.

        An engine whose cache is off may know few of them, unless its hashes are the cause.
        """
        if not self.engines:
            return True
        return any(not engine["problem"] or engine["reproducible"] is False for engine in self.engines)

    def __str__(self) -> str:
        if self.engines:
            return _named(self.engines)
        return f"the blocks of {self.model.name} ({self.model.short_id})"


class Comparison(NamedTuple):
    other: Party
    is_other_model: bool
    differences: list[Difference]


def doctor(options: Namespace, settings: Settings) -> int:
    if not options.tier:
        require_folder(settings)
    findings = list(_examine(settings, given_tiers(options.tier), is_named=bool(options.pool)))
    num_problems = sum(finding.level == "problem" for finding in findings)
    if options.json:
        conclude(True, {"problems": num_problems, "findings": list(map(_as_json, findings))})
    else:
        _show_some(findings)
        print()
        say(f"{counted(num_problems, 'problem')} found." if num_problems else "No problems found.")
    return int(num_problems > 0)


def _as_json(finding: Finding) -> dict[str, Any]:
    listed = [{"fact": each.fact, "a": each.ours, "b": each.theirs, "fix": each.fix} for each in finding.differences]
    return finding._asdict() | {"differences": listed}


def _examine(settings: Settings, tiers: Sequence[TierUrl], *, is_named: bool) -> Iterator[Finding]:
    pools = chosen_pools(settings, is_named=is_named)
    folder = Directory(settings).path
    if tiers and is_named and not pool_exists(settings):
        pools = []  # A tier can be tried before the first engine starts.
    parties = []
    growth_bytes = 0
    for each in pools:
        try:
            with attached(each) as (store, slots):
                models = read_models(slots)
                parties += [Party(each.pool, model, model.engines) for model in models]
                if not slots.table.is_held:
                    growth_bytes = max(growth_bytes, slots.table.capacity - slots.table.used_bytes)
                yield from _check_growth(each, slots)
                yield from _check_files(store.directory)
                yield from _check_capacity(each, slots, models)
                yield from _check_overload(each, slots)
        except UntrustedFileError as error:
            # Other users' pools are no fault, unless this one needs their name.
            yield Finding("problem" if each.pool == settings.pool else "note", "permissions", str(error))
        except PoolError as error:
            yield Finding("problem", "pool", str(error))
    if not pools:
        yield Finding("note", "pool", explain_no_pool(settings))
    elif not any(party.engines for party in parties):
        fix = "If one is running, look for mooncake-conn in its log, and check that it sees this folder."
        yield Finding("note", "engines", "No engine is attached.", fix)
    parties.sort(key=_seniority)
    yield from _check_parties(parties)
    yield from check_tiers(settings, [party.model for party in parties], tiers)
    if os.path.isdir(folder):
        yield from check_memory(folder, growth_bytes)
        yield check_permissions(settings)
    yield check_remove_ipc(folder, os.geteuid())
    yield check_kernel()


def _check_parties(parties: Sequence[Party]) -> Iterator[Finding]:
    """Compare each party with a few seniors that have its weights or its name, so that many models take linear time."""
    first = next((party for party in parties if party.is_comparable), None)
    seniors: dict[tuple[str, str], list[Party]] = defaultdict(list)
    for party in parties:
        yield from _check_engines(party)
        if not party.is_comparable:
            continue
        keys = [("weights", repr(party.model.facts.get("weights"))), *(("name", name) for name in party.model.names)]
        if first and party is not first:
            yield from _compare(party, [first, *(other for key in keys for other in seniors[key][:MAX_COMPARISONS])])
        for key in keys:
            seniors[key].append(party)


def _seniority(party: Party) -> tuple[int, float]:
    """Return a sort key that puts the party with the most working engines first, and then the oldest."""
    working = [engine for engine in party.engines if not engine["problem"]]
    uptime = max((engine["uptime_seconds"] for engine in party.engines), default=-1)
    return -len(working), -uptime


def _check_engines(party: Party) -> Iterator[Finding]:
    working = []
    for engine in party.engines:
        if engine["problem"]:
            check = "hashes" if engine["reproducible"] is False else "engines"
            yield Finding("problem", check, f"The cache is off in {_named([engine])}. {engine['problem']}")
        else:
            working.append(engine)
        if engine["hosts"]:
            yield Finding("ok", "hosts", describe_hosts(engine))
            yield from (Finding("problem", "hosts", text) for text in describe_troubles(engine))
    if working:
        who = f"{len(working)} engines share" if len(working) > 1 else "1 engine uses"
        text = f"{who} {counted(party.model.num_blocks, 'block')} in pool {party.pool}: {_named(working)}."
        yield Finding("ok", "engines", text)
    if {engine["role"] for engine in working} == {"kv_consumer"}:
        text = f"Nothing saves blocks for {_named(working)}: the only role is kv_consumer."
        yield Finding("note", "engines", text, "Start an engine with the kv_role kv_both or kv_producer.")


def _compare(party: Party, seniors: Sequence[Party]) -> Iterator[Finding]:
    """Report every difference between a party and the senior that is most like it."""
    comparisons = [
        _comparison(party, other) for other in seniors if have_same_engine_kind(party.model.facts, other.model.facts)
    ]
    if not comparisons:
        yield Finding("note", "sharing", "vLLM and SGLang never share a block.", "", (str(party), str(seniors[0])))
        return
    nearest = min(comparisons, key=lambda each: (each.is_other_model, len(each.differences)))
    sides = (str(party), str(nearest.other))
    if nearest.is_other_model:
        yield Finding("note", "sharing", "These are different models, so they do not share.", "", sides)
    else:
        level: Level = "problem" if party.engines and nearest.other.engines else "note"
        found = _without_echoes(nearest.differences)
        yield Finding(level, "sharing", "These do not share.", "", sides, found)


def _comparison(party: Party, other: Party) -> Comparison:
    fixes = {**other.model.fixes, **party.model.fixes}
    found = differences(party.model.facts, other.model.facts, fixes)
    if party.pool != other.pool:
        found.insert(0, Difference("pool", party.pool, other.pool, "give the engines the same 'pool'"))
    weights = party.model.facts.get("weights")
    has_same_weights = weights is not None and weights == other.model.facts.get("weights")
    shared_names = set(party.model.names) & set(other.model.names)
    return Comparison(other, is_other_model=not (has_same_weights or shared_names), differences=found)


def _without_echoes(found: Sequence[Difference]) -> list[Difference]:
    """Drop repeats of one difference: an option such as the dtype shows again in each group of layers."""
    distinct: dict[tuple[str, ...], Difference] = {}
    for each in found:
        option = each.fact.rpartition(".")[2].replace("_", " ")
        distinct.setdefault((option, each.ours, each.theirs), each)
    return list(distinct.values())


def _check_capacity(settings: Settings, slots: Slots, models: Sequence[Model]) -> Iterator[Finding]:
    for model in models:
        engines = [record.engine for record in model.records if record.is_live]
        sizes = [typed(engine, "block_bytes", int) or 0 for engine in engines]
        # A larger number may not fit in a float.
        block_bytes = min(max(sizes, default=0), MAX_CAPACITY_BYTES)
        if block_bytes > 0 and not slots.can_hold(block_bytes):
            text = (
                f"Nothing can hit for {_named(model.engines)}: one block takes {format_size(block_bytes)}, and pool "
                f"{settings.pool} has no room for that in its capacity of {format_size(slots.table.capacity)}."
            )
            fix = f"Run {settings.command('resize SIZE')} with room for many blocks, and raise the engines' 'capacity'."
            yield Finding("problem", "capacity", text, fix)


def _check_growth(settings: Settings, slots: Slots) -> Iterator[Finding]:
    """The limit may be that of another container, which this command cannot see."""
    table = slots.table
    holder = table.holder_state
    if holder == "running":
        yield Finding("ok", "holder", f"A holder owns the memory of pool {settings.pool}.")
    elif holder:
        text = f"The holder of pool {settings.pool} is gone, so new sizes of block get no slots for now."
        yield Finding("problem", "holder", text, f"Start {settings.command('hold')} again.")
    if table.reachable_bytes < table.capacity:
        who = "the holder" if holder else "an engine"
        text = (
            f"Pool {settings.pool} has stopped growing at {format_size(table.reachable_bytes)} of its "
            f"{format_size(table.capacity)}, because {who} met a limit on memory. Its log names the limit."
        )
        fix = f"Raise that limit, or run {settings.command('resize SIZE')} to lower the capacity."
        yield Finding("problem", "growth", text, fix)


def _check_overload(settings: Settings, slots: Slots) -> Iterator[Finding]:
    sizing = read_sizing(slots, settings)
    if sizing["overloaded"]:
        text = (
            f"Pool {settings.pool} is overloaded: the prompts that return need more than its "
            f"{format_size(slots.table.capacity)}, so only {sizing['recent_hit_rate']:.0%} of the tokens hit."
        )
        is_idle = time.time() - int(slots.table.rows.used.max()) > IDLE_SECONDS
        yield Finding("note" if is_idle else "problem", "overload", text, sizing["sizing_advice"])


def _check_files(directory: Directory) -> Iterator[Finding]:
    names = directory.names()
    num_public = sum("/" not in name and bool(BLOCK_NAME.fullmatch(name)) for name in names)
    if num_public and os.stat(directory.path).st_mode & stat.S_IROTH:
        text = f"Any user can list the hashes of {counted(num_public, 'block')} that an older release stored."
        fix = f"Upgrade or stop the pool's engines, then run {directory.command('check --fix')}."
        yield Finding("problem", "permissions", text, fix)
    foreign = []
    for name in names:
        status = directory.status(name)
        if status and not directory.may_delete(name, status):
            foreign.append(name)
    if foreign:
        text = f"Blocks miss for the wrong owner or mode of {counted(len(foreign), 'file')}, such as "
        fix = "Have their owner delete them, or use a private 'directory'."
        yield Finding("problem", "permissions", f"{text}{directory.path_of(foreign[0])}.", fix)


def _named(engines: Sequence[dict[str, Any]]) -> str:
    processes: dict[str, list[str]] = {}
    for engine in engines:
        processes.setdefault(engine["model"], []).append(engine["name"])
    return ", ".join(f"{name} ({', '.join(where)})" for name, where in processes.items())


def _show_some(findings: Sequence[Finding]) -> None:
    """Show the first few findings of each kind, so that a crowded pool fits a screen."""
    counts: Counter[tuple[str, str]] = Counter()
    for finding in findings:
        counts[finding.level, finding.check] += 1
        if counts[finding.level, finding.check] <= MAX_SHOWN[finding.level]:
            _show(finding)
    for (level, check), count in counts.items():
        if count > MAX_SHOWN[level]:
            say(f"--json lists {count - MAX_SHOWN[level]:,} more of the kind {check!r} and the level {level!r}.")


def _show(finding: Finding) -> None:
    lines = [
        finding.text,
        *(f"  {label}: {side}" for label, side in zip("AB", finding.sides, strict=False)),
    ]
    for each in finding.differences:
        lines += [
            f"  {each.fact} is {each.ours} in A and {each.theirs} in B",
            f"    Fix: {each.fix}.",
        ]
    if finding.fix:
        lines.append(f"Fix: {finding.fix}")
    label: str = finding.level
    for line in lines:
        indent = " " * (len(line) - len(line.lstrip(" ")))
        width = max(console.width - MARGIN, 20)
        text = printable(line, MAX_TEXT)
        for part in textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False):
            console.print(Text.assemble((label.ljust(MARGIN), _STYLES[finding.level]), part))
            label = ""
