"""The leader's decisions: what a request can load, and what a node should save. Lengths count pages.

Ranks have their own slots, so a job names each block by its place in the request's chain.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mooncake_conn.client import CacheClient, Demand, ModelCache, Outcome, Prefetch, Prefix, SavePlan, Tenancy
from mooncake_conn.errors import MissReason

from ..common.jobs import Job


@dataclass
class RequestState:
    id: str
    prompt_end: int
    tenancy: Tenancy
    cache: ModelCache | None = None  # The identity that the prefix belongs to.
    prefix: Prefix | None = None


@dataclass
class Lookup:
    request_id: str
    cache: ModelCache
    prefix: Prefix
    start: int  # SGLang has the pages before this.
    limit: int
    fetch: Prefetch | None = None


class Load(NamedTuple):
    job: Job
    start: int
    end: int


class Planner:
    def __init__(self, client: CacheClient, page_size: int) -> None:
        self._client = client
        self._page_size = page_size
        self._job_ids = itertools.count()
        self._saves: dict[int, tuple[ModelCache, SavePlan]] = {}

    def look_up(self, request: RequestState, keys: Sequence[str], start: int) -> Lookup | None:
        """Begin a lookup of a request's whole chain. What the pool lacks is asked of the tiers."""
        cache = self._client.model_cache
        if not cache:
            return None
        lookup = Lookup(request.id, cache, _follow(request, cache, keys), start, len(keys))
        if self._client.settings.tiers:
            end = cache.match(lookup.prefix, start, lookup.limit)
            if end < lookup.limit:
                lookup.fetch = cache.prefetch(lookup.prefix, end, lookup.limit, may_write=True)
        return lookup

    def plan_load(self, lookup: Lookup) -> Load | None:
        cache = lookup.cache
        if cache.is_closed:
            return None
        start = lookup.start
        self._client.stats.count_asked((lookup.limit - start) * self._page_size, lookup.prefix.tenant)
        end = cache.match(lookup.prefix, start, lookup.limit)
        cache.touch(lookup.prefix, max(start, end), lookup.limit, Demand(start, self._page_size))
        cache.unpin(lookup.prefix)  # Its load starts at once, and SGLang does not say when a request is dropped.
        if end <= start:
            return None
        needed = {each.id: range(max(start, each.group.needed(end).start), end) for each in cache.groups}
        transfers = cache.plan_load(lookup.prefix, _by_place(needed))
        if not transfers:
            self._client.stats.count_load(Outcome(reason=MissReason.UNPLANNED), 0, lookup.prefix.tenant)
            return None
        return Load(Job(next(self._job_ids), lookup.request_id, lookup.prefix.namespace, transfers), start, end)

    def touch(self, request: RequestState, keys: Sequence[str]) -> None:
        """Count as a use a request whose pages SGLang has itself, and does not look up."""
        cache = self._client.model_cache
        if cache and keys:
            prefix = _follow(request, cache, keys)
            cache.touch(prefix, len(keys), len(keys), Demand(len(keys), self._page_size))
            cache.unpin(prefix)

    def plan_save(
        self, request: RequestState, keys: Sequence[str], start: int, held: Mapping[int, range]
    ) -> Job | None:
        """Plan to save a node, which has the pages from `start` on. `held` has all that can be read, by group."""
        cache = self._client.model_cache
        if not cache:
            return None
        prefix = _follow(request, cache, keys)
        end = min(len(keys), len(prefix))
        held = {group_id: range(pages.start, min(pages.stop, end)) for group_id, pages in held.items()}
        plan = cache.plan_save(prefix, _by_place(held), min(start, end), end, request.prompt_end)
        cache.retain(prefix)  # SGLang does not say when a request ends, but that is when it saves last.
        if not plan:
            return None
        job = Job(next(self._job_ids), request.id, prefix.namespace, plan.transfers)
        self._saves[job.id] = cache, plan
        return job

    def end_save(self, job: Job, outcome: Outcome) -> None:
        cache, plan = self._saves.pop(job.id)
        self._client.stats.count_save(outcome, job.num_blocks)
        cache.end_save(plan, has_stored=outcome.num_blocks > 0)


def reason_not_to_share(request: Any, *, has_adapters: bool) -> tuple[str, str] | None:
    """Return a counter's label and a sentence, if the request's tokens and salt do not decide its KV."""
    # SGLang appends an adapter's id to the extra key, so a request with any such key could pass for an adapter's.
    if request.lora_id is not None or (has_adapters and request.extra_key is not None):
        return "adapter", "On SGLang with LoRA, requests with an adapter or an extra_key are not shared."
    inputs = request.multimodal_inputs, request.input_embeds, request.positional_embed_overrides, request.token_type_ids
    if any(each is not None for each in inputs) or request.bidir_prefix_len >= 0:
        return "media", "On SGLang, requests with media, embeddings or bidirectional attention are not shared."
    if request.session is not None and request.session.streaming:
        return "streaming", "A streaming session keeps its KV to itself."
    return None


def _follow(request: RequestState, cache: ModelCache, keys: Sequence[str]) -> Prefix:
    """Return the request's prefix, grown to these keys. One prefix for each request lets eviction count it once."""
    prefix = request.prefix if request.cache is cache else None
    if prefix:
        last = min(len(prefix), len(keys)) - 1
        if prefix.hashes[last] != bytes.fromhex(keys[last]):  # Each key covers all before it.
            prefix = None
    if prefix is None:
        prefix = cache.new_prefix(tenancy=request.tenancy)
    prefix.extend([bytes.fromhex(key) for key in keys[len(prefix) :]])
    request.cache = cache
    request.prefix = prefix
    return prefix


def _by_place(pages: Mapping[int, range]) -> dict[int, dict[int, int]]:
    return {group_id: dict(zip(places, places, strict=True)) for group_id, places in pages.items()}
