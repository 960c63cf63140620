"""Starts the cache in one rank's scheduler. An engine that cannot share keeps SGLang's own tree, untouched."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash
from sglang.srt.runtime_context import get_context, get_parallel

from ..common import staging
from ..common.errors import UnsupportedError, explain
from . import BACKEND_NAME, fingerprint, kv_pools, launch
from .copies import Copies
from .linker import Linker
from .membership import Membership
from .metrics import Metrics
from .ranks import Ranks
from .tree_link import TreeLink
from .weight_updates import WeightGate


def start(context: Any, load_start_ns: int, scheduler: Any) -> None:
    arguments = get_context().resolved_server_args_dict() | {"dp_rank": get_parallel().dp_rank}
    settings = launch.read_settings(arguments["unified_cache_external_linker_config"])
    ranks = Ranks(context.params.attn_tp_cache_group)
    metrics = None
    if arguments["enable_metrics"] and ranks.is_leader:
        labels = {"model_name": arguments["served_model_name"], "dp_rank": str(arguments["dp_rank"] or 0)}
        metrics = Metrics(settings, labels)
    membership = Membership(settings, arguments, ranks, metrics)
    scheduler.mooncake_conn = membership  # An engine that stays out keeps its record, for `doctor`.
    runner = context.tp_worker.model_runner
    if attach(scheduler.tree_cache, runner, SchedulerWeightUpdaterManager, arguments, membership, load_start_ns):
        # Only now does the scheduler call a linker. Set earlier, this would also change engines that do not share.
        get_context().override(BACKEND_NAME, enable_unified_cache_external_linker=True)
        connect(scheduler)


def connect(scheduler: Any) -> None:
    """Make the scheduler call its tree's linker."""
    scheduler.enable_unified_cache_external_linker = True
    # While paused, SGLang ends only saves. A retracted request's load would then make it refuse every flush.
    scheduler.process_paused_linker_io = scheduler.tree_cache.linker.step_while_paused


def attach(
    tree: Any, runner: Any, updater_class: Any, arguments: Mapping[str, Any], membership: Membership, load_start_ns: int
) -> bool:
    """Link the tree to the pool on every rank, or on none. Return whether it was linked."""
    linker = None
    problem = None
    try:
        _check(tree, runner, arguments)
        gate = WeightGate(tree, runner, membership, arguments)
        gate.watch(updater_class)
        linker = _make_linker(tree, runner, arguments, membership, load_start_ns)
    except Exception as error:
        problem = explain(error)
    problem = next(filter(None, membership.ranks.gather(problem)), None)
    if len(set(membership.ranks.gather(membership.client.shm_id()))) > 1:
        problem = "its ranks do not all see the same shared memory. Keep each replica on one host, with one /dev/shm"
    if problem or not linker:
        membership.leave(str(problem))
        return False
    TreeLink(tree, linker, membership, gate, has_adapters=bool(arguments["enable_lora"])).attach()
    membership.join()
    return True


def _check(tree: Any, runner: Any, arguments: Mapping[str, Any]) -> None:
    flag = launch.find_conflict(arguments.__getitem__)
    if flag:
        raise UnsupportedError(f"it runs with {flag}. Leave that out to share")
    if tree.disable:
        raise UnsupportedError("SGLang has turned its radix cache off for this model")
    fingerprint.check_model(runner)
    TreeLink.check_hooks()


def _make_linker(
    tree: Any, runner: Any, arguments: Mapping[str, Any], membership: Membership, load_start_ns: int
) -> Linker:
    groups = kv_pools.cache_groups(tree, runner.model, membership.ranks)
    try:
        ensure_native_hash()  # SGLang would compile it while the first request waits.
    except RuntimeError:
        raise UnsupportedError(
            "SGLang cannot compile its block hash. Install g++, ninja and OpenSSL's headers (libssl-dev)"
        ) from None
    if membership.ranks.is_leader:
        weights = fingerprint.loaded_weights(runner, membership.client.settings, load_start_ns)
        membership.facts = fingerprint.model_facts(runner, arguments, groups, weights)
        membership.groups = [group.stored for group in groups.values()]
    copier = staging.make_copier(membership.client, {group_id: group.tensors for group_id, group in groups.items()})
    if copier.memory.pinned_bytes:
        membership.add_remark(copier.memory.describe())
    if tree.page_size < launch.PAGE_SIZE:
        membership.add_remark(f"Pages this small are slow to share: use --page-size {launch.PAGE_SIZE}.")
    is_on_gpu = groups[kv_pools.FULL].tensors.device.type == "cuda"
    copies = Copies(copier, tree.page_size, runner.forward_stream if is_on_gpu else None)
    return Linker(tree, membership, groups, copies)
