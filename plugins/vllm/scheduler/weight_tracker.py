"""Learns from the workers what the weights are, and knows which of vLLM's own KV is older than they are."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from mooncake_conn.client import Stats
from mooncake_conn.errors import printable
from mooncake_conn.settings import Settings

from ...common.errors import UnsupportedError
from .. import patches
from ..metadata import STARTING_WEIGHTS, WeightsReport, report_call
from .handshake import Handshake

# What the engine core asks of its workers in every step.
_STEP_CALLS = ("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch")

_STALE_KV = "It may rest on KV from before the weights changed. Reset the prefix cache with each update."
_STALE_MEDIA = (
    "Its media may have been encoded before the weights changed. Reset the encoder cache and the prefix cache with "
    "each update."
)


class WeightTracker:
    def __init__(self, config: Any, settings: Settings, handshake: Handshake, stats: Stats) -> None:
        self._handshake = handshake
        self._stats = stats
        self._report_call = report_call(settings)
        self._executor: Any = None
        self._has_other_connectors = patches.outer_connector() is not None
        self._imports_media = config.ec_transfer_config is not None
        self._report_number = 0
        self._is_behind = False  # The engine's identity does not follow the last change yet.
        self._unshared: set[str] = set()  # The requests that have been counted.
        self._is_due = False
        self._is_suspect = False
        # What vLLM's own caches have taken in since they were last reset.
        self._has_kv = False
        self._has_media = False
        self._has_stale_kv = False
        self._has_stale_media = False
        self._has_kv_of_stale_media = False

    def bind(self, core: Any, scheduler: Any) -> None:
        patches.CALL_WORKERS.wrap(core, self._call_workers)
        patches.EXECUTOR_CALLS_WORKERS.wrap(core.model_executor, self._executor_calls_workers)
        patches.RESET_ENCODER_CACHE.wrap(scheduler, self._reset_encoder_cache)
        self._executor = core.model_executor

    def on_news(self) -> None:
        """A worker has found that its weights changed."""
        self._is_due = True

    def on_reset(self, *, is_done: bool) -> None:
        """People reset vLLM's prefix cache after changing weights. Checking them now spares the next request."""
        if is_done:
            self._has_kv = False
            self._has_stale_kv = False
            self._has_kv_of_stale_media = False
        self._is_suspect = True
        self._is_due = True
        if is_done:
            with contextlib.suppress(Exception):  # The next request asks again.
                self.refresh(is_serving=False)
        self._is_due = True  # Some training loops send the weights after the reset.

    def on_allocated(self) -> None:
        self._has_kv = True

    def on_finished(self, request: Any) -> None:
        self._unshared.discard(request.request_id)

    def on_step(self, output: Any) -> None:
        if not output.num_scheduled_tokens:
            return
        self.refresh()
        self._has_kv = True
        self._has_media |= bool(output.scheduled_encoder_inputs)

    def refresh(self, *, is_serving: bool = True) -> None:
        """Ask the workers for their weights, if those may have changed, and give the engine their identity."""
        if not self._is_due or not self._handshake.may_rejoin:
            return
        self._report_number += 1
        arguments = (self._report_number, self._is_suspect, is_serving)
        reports = self._executor.collective_rpc(self._report_call, args=arguments)
        self._is_suspect = False
        self._is_due = not all(report and report.is_final for report in reports)
        if any(report and report.has_changed for report in reports):
            self._is_behind = True
            self._has_stale_kv |= self._has_kv
            self._has_stale_media |= self._has_media or self._imports_media
        if not self._is_behind or not all(reports):
            return
        try:
            self._handshake.take_weights(self._name(reports))
        except UnsupportedError as error:
            # Between two requests an update may still be under way, so that is no time to warn.
            if not is_serving:
                return
            self._handshake.lose_weights(
                f"its weights have changed, and cannot be identified: {printable(error, limit=1000)}. Restart it on "
                "the new weights' files. If the cause lies in this update and not in the model, it is enough to load "
                "all weights with `reload_weights` or vLLM's weight-update calls"
            )
        self._is_behind = False

    def admits(self, request: Any, *, rests_on_own_cache: bool) -> bool:
        """Return whether all of a request's KV will come from the present weights."""
        if request.mm_features and self._has_stale_media:
            self._has_kv_of_stale_media = True
        if rests_on_own_cache and self._has_stale_kv:
            explanation = _STALE_KV
        elif request.mm_features and (self._has_stale_media or (rests_on_own_cache and self._has_kv_of_stale_media)):
            explanation = _STALE_MEDIA
        else:
            return True
        if self._handshake.is_sharing and request.request_id not in self._unshared:
            self._unshared.add(request.request_id)
            self._stats.count_unshared("weights", explanation)
        return False

    @property
    def report_number(self) -> int:
        return self._report_number

    def _name(self, reports: Sequence[WeightsReport]) -> str:
        """Return the fact "weights" for what the ranks hold together."""
        if self._has_other_connectors:
            raise UnsupportedError("another connector may give it KV of other weights")
        for report in reports:
            if report.weights is None:
                raise UnsupportedError(report.problem)
        ranks = [report.weights for report in reports if report.weights]
        is_whole = all(rank.tensors.is_whole for rank in ranks)
        if len({(rank.tensors.digest, None if is_whole else rank.base) for rank in ranks}) > 1:
            raise UnsupportedError("its ranks did not all get the same ones")
        first = ranks[0]  # Only the first rank reads files.
        written = 0
        for rank in ranks:
            written |= rank.tensors.written
        tensors = "tensors " + xxhash.xxh3_128_hexdigest(f"{first.tensors.digest} {written:x}".encode())
        if is_whole:
            return f"{tensors} with the code and settings {first.code_digest}" if first.code_digest else tensors
        base = self._handshake.starting_weights if first.base == STARTING_WEIGHTS else first.files_name
        if not base or not first.base:
            raise UnsupportedError("an update left some of the unknown weights that it had before")
        return f"{base} and {tensors}" if first.tensors.digest else base

    def _call_workers(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A user's function or worker extension may change any weight, so the next step checks them."""
        self._is_suspect = True
        self._is_due = True
        return call(*args, **kwargs)

    def _executor_calls_workers(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Such a call may update one rank alone, and the others would not know that their KV has changed."""
        method = args[0] if args else kwargs.get("method")
        if method not in _STEP_CALLS and not str(method).startswith("mooncake_conn_"):
            self._is_due = True
        return call(*args, **kwargs)

    def _reset_encoder_cache(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_media = False
        self._has_stale_media &= self._imports_media
        return reset(*args, **kwargs)
