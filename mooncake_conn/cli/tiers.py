"""The tiers, for `doctor` and `clear`: those that the engines recorded, and those given by --tier."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..identity import Fixes
from ..pool.admin.records import Record
from ..settings import MAX_TIERS, Settings, TierUrl, parse_tier
from ..tiers import admin
from ..tiers.base import as_sentence
from .host import Finding
from .inspect import Model, typed
from .output import CommandError, counted, errors, warn

MAX_PROBES_AT_ONCE = 8  # Each is a process.


class _Probe(NamedTuple):
    url: TierUrl
    title: str
    facts: Mapping[str, object] | None = None
    fixes: Fixes | None = None


def given_tiers(texts: Iterable[str]) -> list[TierUrl]:
    try:
        return [parse_tier(text) for text in texts]
    except ValueError as error:
        raise CommandError(f"Wrong value for --tier: {error}.") from None


def recorded_tiers(records: Iterable[Record]) -> list[TierUrl]:
    """Return the tiers that engines recorded. Another process wrote these URLs, so they are checked like a user's."""
    urls = []
    for record in records:
        for text in (typed(record.engine, "tiers", list) or [])[:MAX_TIERS]:
            try:
                urls.append(parse_tier(text))
            except ValueError as error:
                warn(f"A tier in an engine's record is left out: {error}.")
    return urls


def check_tiers(settings: Settings, models: Sequence[Model], given: Sequence[TierUrl]) -> Iterator[Finding]:
    """Probe each tier of the working engines. A peer may take one model and refuse another, so each has its turn."""
    probes = []
    for model in models:
        working = [record for record in model.records if record.is_live and not record.engine.get("problem")]
        fixes = {fact: fix for record in working for fact, fix in record.fixes.items()}
        for url in dict.fromkeys(recorded_tiers(working)):
            probes.append(_Probe(url, f"Tier {url} of {model.name} ({model.short_id})", model.facts, fixes))
    probes += [_Probe(url, f"Tier {url}") for url in dict.fromkeys(given)]

    with ThreadPoolExecutor(MAX_PROBES_AT_ONCE) as threads:
        results = threads.map(lambda probe: admin.probe(probe.url, settings, probe.facts, fixes=probe.fixes), probes)
        for probe, result in zip(probes, results, strict=True):
            if result.is_ok:
                yield Finding("ok", "tiers", f"{probe.title} answers.")
                continue
            fix = "If the engines do reach it, run this command with their environment and on their network."
            if result.is_url_wrong and probe.url in given:
                fix = ""
            yield Finding("problem", "tiers", as_sentence(f"{probe.title} cannot be used: {result.message}"), fix)


def announce_clearing(urls: Iterable[TierUrl], whose: str) -> list[TierUrl]:
    """Show, whole, the URLs that are about to be cleared, and return them."""
    chosen = []
    for url in dict.fromkeys(urls):
        if admin.is_read_only(url):
            warn(f"Tier {url} is read-only and stays as it is. Clear it on its own host.")
        else:
            chosen.append(url)
    if chosen:
        warn(f"{whose}, whichever host wrote them, are to be deleted from:")
        for url in chosen:
            errors.print(f"  {url}")
    return chosen


def clear_tiers(
    urls: Iterable[TierUrl], settings: Settings, model: Model | None, tenant: bytes | None
) -> list[dict[str, Any]]:
    """Clear each tier, and return a report on each. One that fails does not stop the others."""
    reports = []
    for url in urls:
        result = admin.clear(url, settings, model.digest if model else b"", tenant)
        reports.append({"url": str(url), "blocks": result.num_blocks, "error": result.message or None})
        if tenant is not None:
            reports[-1]["unowned_blocks"] = result.num_unowned
        if not result.is_ok:
            warn(as_sentence(f"Tier {url} was not cleared: {result.message}"))
    return reports


def describe_cleared(reports: Iterable[Mapping[str, Any]]) -> list[str]:
    return [
        f"Cleared {counted(each['blocks'], 'block')} of tier {each['url']}." for each in reports if not each["error"]
    ]
