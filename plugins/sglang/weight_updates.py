"""Follows SGLang's weight updates. Its keys say nothing of the weights, so old blocks would pass for new ones."""

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

import xxhash
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS

from mooncake_conn.weights import UnknownWeightsError

from ..common.errors import UnsupportedError, explain
from .fingerprint import checkpoint_digest
from .membership import Membership

_FROM_DISK = "update_weights_from_disk"
_RESTART = "Restart it on the new weights' files"

# Any other public method of SGLang's manager counts as a change of the weights, also one that a later release adds.
_HARMLESS = frozenset(
    {
        "init_weights_update_group",
        "destroy_weights_update_group",
        "get_weights_by_name",
        "resume_memory_occupation",
        "save_remote_model",
        "save_sharded_model",
        # Only an update calls these.
        "flush_cache_after_weight_update",
        "record_weight_version_after_update",
    }
)
_READING_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")
_REQUIRED = (_FROM_DISK, "begin_weight_update", "update_weights_from_ipc", "release_memory_occupation")


def watch(manager_class: Any, tree: Any, runner: Any, membership: Membership, *, sees_all_ranks: bool) -> None:
    """Wrap the methods through which requests change the weights. This must come before SGLang binds them.

    Under data parallel attention, some weights are on ranks that do not tell us whether their update succeeded.
    """
    methods = dict(inspect.getmembers(manager_class, inspect.isfunction))
    for name in _REQUIRED:
        if name not in methods:
            raise UnsupportedError(f"this SGLang has no {name} by which to notice new weights. Use SGLang 1.0")
    for name, method in methods.items():
        if not name.startswith("_") and name not in _HARMLESS:
            may_rejoin = name == _FROM_DISK and sees_all_ranks
            setattr(manager_class, name, _watched(name, method, tree, runner, membership, may_rejoin=may_rejoin))


def _watched(
    name: str, method: Callable[..., Any], tree: Any, runner: Any, membership: Membership, *, may_rejoin: bool
) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(manager: Any, *arguments: Any, **keywords: Any) -> Any:
        request = next(iter([*arguments, *keywords.values()]), None)
        run = functools.partial(method, manager, *arguments, **keywords)
        if not membership.is_sharing:
            return run()
        tree.linker.end_copies()  # SGLang would refuse to flush its cache while one is under way.
        if _is_harmless(name, request):
            return run()
        if may_rejoin:
            return _update_from_disk(run, request, runner, membership)
        membership.leave(f"its weights may have changed, through {name}. {_RESTART}")
        return run()

    return call


def _is_harmless(name: str, request: Any) -> bool:
    if name == "release_memory_occupation":
        return bool(request.tags) and GPU_MEMORY_TYPE_WEIGHTS not in request.tags
    return name == "check_weights" and request.action in _READING_CHECKS


def _update_from_disk(run: Callable[[], Any], request: Any, runner: Any, membership: Membership) -> Any:
    """Rejoin if every rank has loaded the files and flushed its cache, which leaves no KV of the old weights."""
    start_ns = time.time_ns()
    membership.is_sharing = False
    result = run()
    is_flushed = all(membership.ranks.gather(bool(result.success and request.flush_cache)))
    problem = None
    if not is_flushed:
        problem = f"an update of its weights failed, or did not flush its cache. {_RESTART}"
    elif membership.ranks.is_leader:
        try:
            # A checkpoint may lack tensors, so the weights before it stay a part of the identity.
            history = f"{membership.facts['weights']} {checkpoint_digest(runner, start_ns)}"
            membership.facts = membership.facts | {"weights": f"updated {xxhash.xxh3_128_hexdigest(history.encode())}"}
        except UnknownWeightsError as error:
            problem = f"its new weights cannot be identified: {error}. {_RESTART}"
        except Exception as error:
            problem = explain(error)
    problem = membership.ranks.from_leader(problem)
    if problem:
        membership.leave(problem)
    else:
        membership.join(is_update=True)
    return result
