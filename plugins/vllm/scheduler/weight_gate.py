"""The gate closes whenever the weights may have changed. Before the next job the workers digest them again.

It also knows which of vLLM's own KV is older than the weights.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from mooncake_conn.client import Stats
from mooncake_conn.errors import printable

from .. import patches
from ..metadata import CALL_PREFIX, WeightsReport, WorkerHandshake, report_call
from .handshake import Handshake

RETRY_SECONDS = 5.0

_STEP_CALLS = ("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch", "probe_forward")
# vLLM's other calls that leave the weights as they are. So does a sleep of level 1.
_HARMLESS_CALLS = (
    *("synchronize_device", "reset_mm_cache", "reset_encoder_cache", "set_kv_cache_reclaimable", "discard", "wake_up"),
    *("add_lora", "remove_lora", "pin_lora", "list_loras", "flush_aux_output", "profile", "check_health", "shutdown"),
    *("get_supported_tasks", "get_kv_connector_handshake_metadata", "get_model_inspection", "save_sharded_state"),
    *("compute_weight_checksums", "has_incomplete_weight_update", "supports_draft_weight_updates"),
    *("checkpoint_prepare", "checkpoint_restore", "release_late_interaction_query_cache"),
)

_STALE_KV = "It may rest on KV from before the weights changed. Reset the prefix cache with each update."
_STALE_MEDIA = (
    "Its media may have been encoded before the weights changed. Reset the encoder cache and the prefix cache with "
    "each update."
)


class WeightGate:
    def __init__(self, config: Any, handshake: Handshake, stats: Stats) -> None:
        self._handshake = handshake
        self._stats = stats
        self._report_call = report_call(config.kv_transfer_config.kv_connector_extra_config)
        self._parallel = config.parallel_config
        self._has_other_connectors = patches.outer_connector() is not None
        self._imports_media = config.ec_transfer_config is not None
        self._executor: Any = None
        self._check_after = math.inf  # Infinite while the gate is open.
        self._runs_user_code = False  # Then the weights can change with no call.
        self._had_unknown_call = False
        self._code_digest: str | None = None
        self._last_digests: list[str | None] | None = None  # None while the weights are those of the start.
        self._problem = ""
        self._requests: set[str] = set()  # The unfinished ones that have been looked up.
        self._unshared: set[str] = set()  # Those of them that have been counted.
        # What vLLM's own caches have taken in since they were last reset.
        self._has_kv = False
        self._has_media = False
        self._has_stale_kv = False
        self._has_stale_media = False
        self._has_kv_of_stale_media = False

    def bind(self, core: Any) -> None:
        patches.CALL_WORKERS.wrap(core.model_executor, self._call_workers)
        self._executor = core.model_executor

    def on_handshake(self, workers: Sequence[WorkerHandshake]) -> None:
        workers = sorted(workers, key=lambda worker: (worker.stage, worker.rank))
        self._code_digest = workers[0].code_digest
        self._runs_user_code |= any(worker.runs_user_code for worker in workers)
        self._close_if_user_code_can_run()
        digests = [worker.live_digest for worker in workers]
        self._handshake.starting_live_digest = self._join(digests) if all(digests) else None

    def on_reset(self, *, is_done: bool) -> None:
        if is_done:
            self._has_kv = False
            self._has_stale_kv = False
            self._has_kv_of_stale_media = False
        self._close_if_user_code_can_run()

    def on_allocated(self) -> None:
        self._has_kv = True

    def on_finished(self, request: Any) -> None:
        self._unshared.discard(request.request_id)
        self._requests.discard(request.request_id)
        if not self._requests:
            self._close_if_user_code_can_run()

    def on_step(self, output: Any) -> None:
        if output.num_scheduled_tokens:
            self.refresh()
            self._has_kv = True
            self._has_media |= bool(output.scheduled_encoder_inputs)

    def refresh(self) -> None:
        """Open the gate, and give the engine the identity of the weights that it has now. Call this before any job.

        Workers run their calls in order, so a job that was sent before a call still meets the weights of its name.
        """
        if time.monotonic() < self._check_after or not self._handshake.may_rejoin:
            return
        if "weights" in self._executor.sleeping_tags:
            reports = [WeightsReport(problem="they are asleep", may_succeed_later=True)]
        else:
            reports = self._executor.collective_rpc(self._report_call)
        may_succeed_later = any(report.may_succeed_later for report in reports)
        self._check_after = time.monotonic() + RETRY_SECONDS if may_succeed_later else math.inf
        first_change = next(filter(None, (report.first_change for report in reports)), None)
        digests = [report.digest for report in reports] if first_change else None
        problem = self._find_problem(reports, has_changed=bool(first_change))
        if problem or self._problem or digests != self._last_digests:
            self._has_stale_kv |= self._has_kv
            self._has_stale_media |= self._has_media or self._imports_media
        if problem and problem != self._problem:
            self._handshake.invalidate_weights(
                f"its weights may have changed, and cannot be identified: {printable(problem, limit=1000)}. "
                "Restart it on the files of the weights that it should serve"
            )
        elif not problem and (self._problem or digests != self._last_digests):
            self._handshake.take_weights(self._join(digests) if digests else None, first_change)
        self._problem = problem
        self._last_digests = digests

    def admits(self, request: Any, *, has_local_prefix_hit: bool) -> bool:
        """Return whether all of a request's KV will come from the present weights."""
        self._requests.add(request.request_id)
        if request.mm_features and self._has_stale_media:
            self._has_kv_of_stale_media = True
        if has_local_prefix_hit and self._has_stale_kv:
            explanation = _STALE_KV
        elif request.mm_features and (self._has_stale_media or (has_local_prefix_hit and self._has_kv_of_stale_media)):
            explanation = _STALE_MEDIA
        else:
            return True
        if self._handshake.is_sharing and request.request_id not in self._unshared:
            self._unshared.add(request.request_id)
            self._stats.count_unshared("weights", explanation)
        return False

    def _find_problem(self, reports: Sequence[WeightsReport], *, has_changed: bool) -> str:
        """Return why the weights get no name, if they get none."""
        if self._parallel.data_parallel_size > 1 and (has_changed or self._had_unknown_call):
            return "other data parallel ranks hold some of its experts"
        if has_changed and self._has_other_connectors:
            return "another connector may give it KV of other weights"
        return next(filter(None, (report.problem for report in reports)), "")

    def _join(self, digests: Sequence[str | None]) -> str:
        parallel = self._parallel
        layout = parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.enable_expert_parallel
        return xxhash.xxh3_128_hexdigest(repr((layout, self._code_digest, digests)).encode())

    def _close_if_user_code_can_run(self) -> None:
        if self._runs_user_code:
            self._check_after = 0

    def _call_workers(self, call: Callable[..., Any], method: Any, *args: Any, **options: Any) -> Any:
        if method not in _STEP_CALLS and not str(method).startswith(CALL_PREFIX):
            self._note_call(method, options)
        return call(method, *args, **options)

    def _note_call(self, method: Any, options: dict[str, Any]) -> None:
        self._runs_user_code |= not isinstance(method, str) or method == "apply_model"
        if method == "reset_encoder_cache":
            self._has_media = False
            self._has_stale_media &= self._imports_media
        if method in _HARMLESS_CALLS or (method == "sleep" and options.get("kwargs") == {"level": 1}):
            self._close_if_user_code_can_run()  # A pause makes such a call.
        else:
            self._had_unknown_call = True
            self._check_after = 0
