"""The scheduler's side: answers lookups, and decides what each step loads and saves."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from mooncake_conn.errors import REPEAT_AFTER_SECONDS, logger
from mooncake_conn.pool.slots import Slots
from mooncake_conn.pool.store import Store
from mooncake_conn.settings import Settings

from . import compat, patches
from .admission import Admission
from .catalog import Catalog, Tracked
from .events import Announcer
from .ledger import Flight, Ledger
from .membership import Membership
from .messages import Hello, Report, Step
from .metrics import Counts
from .planner import Blocks, Planner, held_blocks
from .remote import Remote
from .states import BoundaryStates
from .watch import CHECK_CALL

MAX_STEPS_WITHOUT_HELLO = 100


class SchedulerSide:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._config = config
        self._store = Store(settings)
        self.membership = Membership(self._store, config, cache_config)
        self._counts = Counts()
        self._admission = Admission(config, self.membership, self._counts)
        self._ledger = Ledger(config, self._store, self._counts)
        self._remote = Remote(settings, self._counts, self._ledger, self.membership)
        self._announcer = Announcer(config, self._store)
        self._states = BoundaryStates()
        self._tracked: dict[str, Tracked] = {}
        self._admitted: list[Tracked] = []  # In this step.
        self._step = Step(number=1, follows_idle=True)
        self._reset_step = 0
        self._doubt_until: float = 0  # The last step in which a hit in vLLM's own cache may be garbage.
        self._core: Any = None
        self._explain_reset_after = 0.0
        self._planner: Planner

    def bind(self, cache_manager: Any) -> None:
        self._states.block_pool = cache_manager.block_pool
        patches.RESET_PREFIX_CACHE.wrap(cache_manager, self._while_resetting)
        self._core = patches.ENGINE_CORE.require()
        patches.CALL_WORKERS.wrap(self._core, self._while_calling_workers)
        self._announcer.bind(cache_manager)

    def meet_workers(self, hellos: Sequence[Hello]) -> None:
        if not self.membership.has_met_workers:  # vLLM shakes hands again after a sleep.
            self.membership.meet_workers(hellos)
            if catalog := self.membership.catalog:
                self._planner = Planner(catalog)
                self._announcer.start(catalog)
                self._remote.set_identity(self.membership.facts)

    def stop(self, reason: str) -> None:
        self.membership.leave(reason)
        self._remote.set_identity(None)
        self._announcer.withdraw()

    def explain_reset(self) -> None:
        if self.membership.catalog and time.monotonic() >= self._explain_reset_after:
            self._explain_reset_after = time.monotonic() + REPEAT_AFTER_SECONDS
            logger.info(
                "A reset leaves pool %r as it is, since other engines use it. To drop its blocks, run %s.",
                self._store.settings.pool,
                self._store.settings.command("clear"),
            )

    # Loading.

    def lookup(self, request: Any, num_local_tokens: int) -> int | None:
        """How many more tokens the pool has, or None to be asked again."""
        membership = self.membership
        if not membership.has_met_workers:
            return None
        if membership.confirm_seed():
            self._remote.set_identity(membership.facts if membership.catalog else None)
        if not (catalog := membership.catalog):
            return 0
        tracked, size = self._track(request, num_local_tokens, catalog), catalog.hash_block_size
        if tracked.has_loaded or compat.refuses_hits(request) or not self._config.kv_transfer_config.is_kv_consumer:
            return 0
        if self._remote.is_fetching(tracked):
            return None
        # vLLM steps back one token from a whole hit. A recurrent state or a window cannot follow it.
        num_spare_tokens = any(group.window for group in catalog.groups)
        max_hit_tokens = min(request.num_tokens - num_spare_tokens, num_local_tokens + tracked.max_load_tokens)
        limit = min(len(tracked.names()), max_hit_tokens // size)
        start, limit = num_local_tokens // size, limit - limit % catalog.alignment
        end = start
        with self._store.attempt() as slots:
            if slots and limit > start:
                end = max(start, catalog.longest_hit(slots.table, tracked, start, limit))
        may_write = self._config.kv_transfer_config.is_kv_producer
        if end < limit and self._remote.fetch(tracked, catalog, start, limit, may_write=may_write):
            return None
        return (end - start) * size

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        if not (tracked := self._tracked.get(request.request_id)):
            return
        job = self._ledger.new_job(tracked)
        if num_tokens:
            # Queued at once: the request now waits for it, and a job without transfers fails cleanly.
            tracked.has_loaded = True
            self._step.loads.append(job)
            self._ledger.open(Flight(job, tracked, is_load=True, num_tokens=num_tokens))
        if not (catalog := self.membership.catalog) or tracked.is_admitted:
            return
        tracked.is_admitted = True
        self._admitted.append(tracked)
        self._ledger.count_asked(request.num_tokens - tracked.num_local_tokens)
        size = catalog.hash_block_size
        start, end = tracked.num_local_tokens // size, (tracked.num_local_tokens + num_tokens) // size
        with self._store.attempt() as slots:
            if slots and tracked.names():
                tracked.chain.use(slots.table)
                catalog.refresh(slots.table, tracked, min(end, tracked.length))
                if num_tokens and num_tokens % (size * catalog.alignment) == 0:
                    wanted = [
                        held_blocks(table, range(start // group.stride, end // group.stride))
                        for table, group in zip(blocks.get_block_ids(), catalog.groups, strict=True)
                    ]
                    job.may_keep_head = [parts.kind for parts in catalog.parts] == [compat.FULL]
                    job.transfers = self._planner.plan_load(slots.table, tracked, wanted)

    def finished(self, request: Any) -> None:
        if tracked := self._tracked.pop(request.request_id, None):
            self._remote.cancel(tracked)
            self._states.forget(tracked)
            self._step.follows_idle |= not self._tracked

    # Saving.

    def plan_saves(self, output: Any) -> None:
        """A save names only blocks that its request holds in this step, and the workers copy them within the step."""
        admitted, self._admitted = self._admitted, []
        if not (catalog := self.membership.catalog) or not self._config.kv_transfer_config.is_kv_producer:
            return
        self._bar_saves_on_foreign_loads(output, admitted)
        block_state, lookahead = output.kv_connector_block_state, self._config.num_prefill_lookahead_tokens
        states = self._states.take_ready(output, self._tracked, catalog)
        for request_id in {**output.num_scheduled_tokens, **states}:
            if (tracked := self._tracked.get(request_id)) and tracked.adapter:
                self._step.adapters.add(tracked.adapter)
            if not tracked or not tracked.may_save:
                continue
            end, request = tracked.num_planned, tracked.request
            if num_scheduled := output.num_scheduled_tokens.get(request_id):
                # Beyond `num_tokens` are drafts and placeholders. A drafter's KV needs the tokens after it.
                num_ready = min(request.num_computed_tokens + num_scheduled, request.num_tokens - bool(lookahead))
                end = max(end, min((num_ready - max(lookahead - 1, 0)) // catalog.hash_block_size, tracked.length))
                end = min(end, tracked.max_save_tokens // catalog.hash_block_size)
            if end > tracked.num_planned or request_id in states:
                with self._store.attempt() as slots:
                    if slots:
                        tables = block_state.get_block_ids(request_id) if end > tracked.num_planned else None
                        self._plan_save(slots, catalog, tracked, end, tables, states.get(request_id, {}))
                    else:
                        self._ledger.count_skipped(catalog.num_blocks(tracked.num_planned, end), "error")
                        tracked.num_planned = end

    def _bar_saves_on_foreign_loads(self, output: Any, admitted: Sequence[Tracked]) -> None:
        """Another connector's synchronous load enters vLLM's own cache before anyone knows whether it failed."""
        number = self._step.number
        if output.has_sync_kv_loads:
            self._doubt_until = max(self._doubt_until, number + self._config.max_concurrent_batches)
        for tracked in admitted if number <= self._doubt_until else ():
            if output.has_sync_kv_loads or tracked.oldest_step < number:
                tracked.may_save = False

    def note_bad_blocks(self) -> None:
        if self._step.number <= self._doubt_until:
            self._doubt_until = math.inf  # Until a reset, vLLM's own cache may hold KV that was computed on them.

    def _plan_save(
        self, slots: Slots, catalog: Catalog, tracked: Tracked, end: int, tables: Any, states: dict[int, Blocks]
    ) -> None:
        start, num_known = tracked.num_planned, len(tracked.chain.keys)
        # Chunks that are under way together get one stamp, or a later one could evict an earlier one.
        if len(tracked.names()) > num_known or not tracked.num_saving:
            tracked.chain.use(slots.table)
        catalog.refresh(slots.table, tracked, end)
        stop, offered = self._planner.longest_save(slots, start, end), []
        for index, parts in enumerate(catalog.parts):
            stride = parts.group.stride
            if parts.kind == compat.RECURRENT or not tables:
                blocks = states.get(index, [])
            else:
                blocks = held_blocks(tables[index], range(start // stride, end // stride))
            offered.append([block for block in blocks if block[0] < stop // stride])
            self._ledger.count_skipped(len(blocks) - len(offered[-1]), "full")
        job = self._ledger.new_job(tracked)
        job.transfers = self._planner.plan_save(slots.table, tracked, offered)
        if job.transfers:
            tracked.num_saving += 1
            self._step.saves.append(job)
            self._ledger.open(Flight(job, tracked, is_load=False, start=start, end=end))
        elif not tracked.num_saving:
            self._announcer.announce(tracked, end)
        tracked.num_planned = end

    # Each step.

    def take_step(self) -> Step:
        step = self._step
        self._step = Step(step.number + 1, follows_idle=not self._tracked)
        step.wants_hello = not self.membership.has_met_workers
        if step.wants_hello and step.number > MAX_STEPS_WITHOUT_HELLO:
            self.stop("its workers did not answer. Use a tested release of vLLM")
        return step

    def absorb(self, report: Report) -> None:
        if report.hellos:
            self.meet_workers(report.hellos)
        if report.problem:
            self.stop(report.problem)
        for flight in self._ledger.close(report.results):
            if not flight.is_load:
                self._end_save(flight)

    def _end_save(self, flight: Flight) -> None:
        job, tracked, catalog = flight.job, flight.tracked, self.membership.catalog
        self._planner.end_save(job)
        tracked.num_saving -= 1
        if flight.fault == "staging":  # Try again in a later step, with the blocks that the request then holds.
            tracked.num_planned = min(tracked.num_planned, flight.start)
        if catalog and flight.num_blocks:
            self._remote.offer(job, catalog)
            self._announcer.announce(tracked, flight.end)

    def has_work(self) -> bool:
        """Whether the engine should take a step even with no request."""
        return not self.membership.has_met_workers or self._ledger.awaits_saves()

    def take_stats(self) -> dict[str, Any] | None:
        self._remote.collect_counts()
        if not self._counts.is_due():
            return None
        membership = self.membership
        gauges = {"sharing": 0, "unreproducible": int(not membership.is_reproducible)}
        with self._store.attempt() as slots:
            if slots:
                gauges["sharing"] = int(bool(membership.catalog))
                gauges |= {"pool_used_bytes": slots.table.used_bytes, "pool_capacity_bytes": slots.table.capacity}
        return self._counts.take(gauges)

    def take_events(self) -> list[Any]:
        return self._announcer.take_events()

    def close(self) -> None:
        self._announcer.close()
        self._remote.close()
        self._store.close()

    def _track(self, request: Any, num_local_tokens: int, catalog: Catalog) -> Tracked:
        if not (tracked := self._tracked.get(request.request_id)):
            tracked = self._tracked[request.request_id] = self._admission.track(request, catalog.hash_block_size)
        if tracked.epoch != request.num_preemptions:
            tracked.epoch, tracked.num_planned = request.num_preemptions, 0
            tracked.is_admitted = tracked.has_loaded = tracked.has_fetched = False
        tracked.num_local_tokens = num_local_tokens
        # With blocks of several hashes, vLLM does not tell us of a hit that ends inside the first.
        rests_on_own_cache = num_local_tokens > 0 or catalog.alignment > 1
        tracked.oldest_step = self._reset_step if rests_on_own_cache else self._step.number
        return tracked

    def _while_calling_workers(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        """A user's function or worker extension may change any weight, so it is as suspect as a reset."""
        self._step.suspects_weights = True
        return call(*args, **kwargs)

    def _while_resetting(self, reset: Any, *args: Any, **kwargs: Any) -> Any:
        """People reset vLLM's prefix cache after changing weights. Checking them now spares the next request."""
        if is_done := reset(*args, **kwargs):
            self._reset_step, self._doubt_until = self._step.number, 0
            self._announcer.forget()
        if is_done and self.membership.catalog:
            with contextlib.suppress(Exception):
                self._core.model_executor.collective_rpc(CHECK_CALL)
                return is_done
        self._step.suspects_weights = True
        return is_done
