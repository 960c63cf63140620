"""Follows SGLang's weight updates. Its keys say nothing of the weights, so old blocks would pass for new ones."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

import xxhash
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS

from mooncake_conn.errors import printable
from mooncake_conn.weights import UnknownWeightsError

from ..common.errors import UnsupportedError, explain
from ..common.weights.live_digest import Snapshot
from .fingerprint import checkpoint_digest
from .membership import Membership

_FROM_DISK = "update_weights_from_disk"
_PLUGINS = "sglang.srt.plugins"
# With a plugin or one of these, a user's code runs beside the model, and can write to it with no call that we see.
_USER_CODE_OPTIONS = ("enable_custom_logit_processor", "custom_weight_loader")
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


class WeightGate:
    """Ends the sharing when the weights change in a way that has no name. Every rank makes the same calls."""

    def __init__(self, tree: Any, runner: Any, membership: Membership, arguments: Mapping[str, Any]) -> None:
        self._tree = tree
        self._runner = runner
        self._membership = membership
        # Under data parallel attention, some weights are on ranks that do not tell us whether their update succeeded.
        self._sees_all_ranks = membership.ranks.size >= arguments["tp_size"]
        has_other_plugins = any(not each.module.startswith("mooncake_conn") for each in entry_points(group=_PLUGINS))
        self._runs_user_code = has_other_plugins or any(arguments[name] for name in _USER_CODE_OPTIONS)
        self._start = self._snapshot()
        self._is_closed = False

    def watch(self, manager_class: Any) -> None:
        """Wrap the methods through which requests change the weights. This must come before SGLang binds them."""
        methods = dict(inspect.getmembers(manager_class, inspect.isfunction))
        for name in _REQUIRED:
            if name not in methods:
                raise UnsupportedError(f"this SGLang has no {name} by which to notice new weights. Use SGLang 1.0")
        for name, method in methods.items():
            if not name.startswith("_") and name not in _HARMLESS:
                setattr(manager_class, name, self._watched(name, method))

    def on_pause(self) -> None:
        self._is_closed = True

    def check(self, *, is_idle: bool) -> None:
        """Before a request's lookup, compare the model with the one that has the name, if it may have changed."""
        if not self._runs_user_code or not (is_idle or self._is_closed):
            return
        self._is_closed = False
        now = self._snapshot()
        start = self._start
        changes = [*now.changed_code(start), *now.changed_values(start)] if now and start else ["an unreadable tensor"]
        first_change = next(filter(None, self._membership.ranks.gather(next(iter(changes), None))), None)
        if first_change:
            self._membership.leave(f"its model may have changed in place, in {printable(first_change)}. {_RESTART}")

    def _snapshot(self) -> Snapshot | None:
        try:
            return Snapshot(self._runner.model, ("sglang.srt.layers.",)) if self._runs_user_code else None
        except Exception:
            return None

    def _watched(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(manager: Any, *arguments: Any, **keywords: Any) -> Any:
            request = next(iter([*arguments, *keywords.values()]), None)
            run = functools.partial(method, manager, *arguments, **keywords)
            if not self._membership.is_sharing:
                return run()
            self._tree.linker.end_copies()  # SGLang would refuse to flush its cache while one is under way.
            if _is_harmless(name, request):
                return run()
            if name != _FROM_DISK or not self._sees_all_ranks:
                self._membership.leave(f"its weights may have changed, through {name}. {_RESTART}")
                return run()
            self.check(is_idle=True)  # A checkpoint that lacks some tensors would leave an earlier edit in place.
            if not self._membership.is_sharing:
                return run()
            result = _update_from_disk(run, request, self._runner, self._membership)
            self._start = self._snapshot()
            return result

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
