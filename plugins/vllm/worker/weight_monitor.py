"""Follows a worker's weights, of whose changes vLLM never tells a connector."""

import contextlib
import inspect
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from mooncake_conn.weights import UnknownWeightsError

from ...common.checksums import Checksums, TensorRef
from ...common.errors import UnsupportedError
from ...common.tensor_digest import as_bytes, chunk_digests, to_host
from ...common.weight_ledger import WeightLedger
from .. import patches
from ..log import explain
from ..metadata import STARTING_WEIGHTS, RankWeights, WeightsReport
from . import checkpoints
from .loading import KV_SCALES, VllmLoading, offloads_by_prefetching, transfer_doubt

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)

# Other buffers may be scratch space.
_LASTING_BUFFERS = ("cos_sin_cache", *KV_SCALES)

SAMPLE_SECONDS = 1.0
NUM_SAMPLED_PARAMETERS = 48
NUM_SAMPLED_BYTES = 256

_UNSEEN_CHANGE = "its model is not as it was loaded"


class WeightMonitor:
    """Hooks the calls that load weights, checksums all of them after a suspect call, and samples some in between.

    The scheduler asks for reports, and numbers them. A job may run if it was planned after a report of the weights
    as they are now.
    """

    def __init__(self, worker: Any, config: Any, report_call: str, *, digests_files: bool) -> None:
        self._worker = worker
        self._model: torch.nn.Module = worker.get_model()
        self._config = config
        self._digests_files = digests_files
        self._loading = VllmLoading(self._model, config)
        self._checksums = Checksums(self._lasting_modules)
        self._ledger = WeightLedger(self._loading, self._checksums, STARTING_WEIGHTS)
        self._code_digest: str | None = None
        if digests_files:
            self._code_digest = checkpoints.companions_digest(config.model_config, config.load_config)
        self._files_name: str | None = None
        self._weights: RankWeights | None = RankWeights(STARTING_WEIGHTS)
        self._problem = ""  # Why `_weights` is None.
        self._lasting_problem: str | None = None
        self._first_report: float = 0  # The first that told of the present weights. Infinite if none has.
        self._is_settled = True
        self._is_suspect = False
        self._has_slept = False
        self._sample_after = 0.0
        self._constants: list[object] | None = None
        self._sampled: list[TensorRef] = []
        self._samples: list[bytes] = []
        self._stream: Any = None
        patches.WORKER_REPLACES_MODEL.wrap(worker, self._while_replacing_model)
        patches.RUNNER_REPLACES_MODEL.wrap(worker.model_runner, self._while_replacing_model)
        patches.RUNNER_RELOADS_WEIGHTS.wrap(worker.model_runner, self._while_reloading)
        patches.MODEL_LOADS_WEIGHTS.wrap(self._model, self._while_loading)
        patches.WORKER_STARTS_UPDATE.wrap(worker, self._while_starting_update)
        patches.WORKER_UPDATES_WEIGHTS.wrap(worker, self._while_updating)
        patches.WORKER_FINISHES_UPDATE.wrap(worker, self._while_finishing_update)
        patches.WORKER_SPOILS_WEIGHTS.wrap(worker, self._while_spoiling)
        patches.WORKER_MAY_CHANGE_WEIGHTS.wrap(worker, self._while_suspect)
        patches.WORKER_SLEEPS.wrap(worker, self._while_falling_asleep)
        if hasattr(worker, report_call):
            raise UnsupportedError("it has two connectors for one pool. Remove one")
        setattr(worker, report_call, self._report)

    def start(self) -> None:
        """Remember the weights as they are now, after vLLM's warm-up."""
        if self._constants is not None:
            return
        if any(parameter.is_cuda for parameter in self._model.parameters()):
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._constants = self._read_constants()
        self._checksums.adopt()
        self._choose_samples()

    def sample_soon(self) -> None:
        self._sample_after = 0

    @property
    def has_news(self) -> bool:
        """Whether the weights have changed since the last report."""
        return self._first_report == math.inf

    def allows(self, report_number: int) -> bool:
        """Return whether a job may run that was planned after this report."""
        return self._weights is not None and report_number >= self._first_report

    def check(self) -> None:
        """Look for a change that no hook saw. Raise one of OUT_OF_MEMORY if that could not run. It then stays due."""
        if self._weights is None or not self._is_settled:
            return
        if self._is_suspect or time.monotonic() >= self._sample_after:
            if not self._samples_hold() or (self._is_suspect and not self._checksums_hold()):
                self._note_change()
                self._ledger.lose(_UNSEEN_CHANGE)
            self._is_suspect = False
            self._sample_after = time.monotonic() + SAMPLE_SECONDS

    # What the scheduler calls.

    def _report(self, number: int, is_suspect: bool, is_awake: bool) -> WeightsReport | None:
        """Say what the weights are. Return None if they may be unmapped, since they cannot be read then."""
        self._is_suspect |= is_suspect
        if self._has_slept and not is_awake:
            return None
        try:
            with contextlib.suppress(*OUT_OF_MEMORY):  # The steps try again, and run no job until they succeed.
                self.check()
            if not self._is_settled:
                self._settle()
        except OUT_OF_MEMORY:
            return WeightsReport(None, "there was no memory to check them", has_changed=True, is_final=False)
        except Exception as error:
            self._note_change()
            self._lasting_problem = explain(error)
            self._settle()
        has_changed = self.has_news
        if has_changed:
            self._first_report = number
        return WeightsReport(self._weights, self._problem, has_changed)

    def _settle(self) -> None:
        self._weights = None
        self._problem = self._lasting_problem or self._loading.obstacle() or self._name_weights()
        self._is_settled = True
        self._is_suspect = False

    def _name_weights(self) -> str:
        """Set `_weights`, or return why they have no name."""
        ledger = self._ledger
        if ledger.is_in_session or self._loading.is_rebuilding():
            return "an update is not finished"
        tensors = ledger.settle()
        if tensors is None:
            return ledger.why_lost
        if self._read_constants() != self._constants:
            return "its model's code, hooks, scales or constants are not as they were at the start"
        if not self._checksums.hold():
            ledger.lose(_UNSEEN_CHANGE)
            return _UNSEEN_CHANGE
        self._checksums.adopt()
        self._choose_samples()
        self._weights = RankWeights(ledger.base, tensors, self._files_name, self._code_digest)
        return ""

    def _note_change(self) -> None:
        self._first_report = math.inf
        self._is_settled = False

    # The wrapped methods.

    def _while_loading(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_change()
        if args:
            return self._ledger.load(lambda weights: method(weights, *args[1:], **kwargs), args[0])
        if list(kwargs) == ["weights"]:
            return self._ledger.load(lambda weights: method(weights=weights), kwargs["weights"])
        self._ledger.lose("`load_weights` was called in an unknown way")
        return method(**kwargs)

    def _while_reloading(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _arguments(method, args, kwargs)
        reads_files = given.get("weights_iterator") is None
        start_ns = time.time_ns()
        # At its start vLLM ties a head that equals the embeddings. Only digests show that new files still allow that.
        may_be_retied = self._config.model_config.word_embeddings_untied_by_checkpoint
        self._ledger.begin_session(wants_digests=may_be_retied or not reads_files)
        if not given.get("is_checkpoint_format", True):
            self._ledger.doubt("it loaded weights in a kernel's format")
        with self._updating():
            result = method(*args, **kwargs)
        if reads_files:
            self._end_reload_of_files(start_ns)
        else:
            self._ledger.end_session()
        return result

    def _end_reload_of_files(self, start_ns: int) -> None:
        ledger = self._ledger
        ledger.why_lost = ""
        if not ledger.end_session() or ledger.settle() is None:
            ledger.lose(ledger.why_lost or "the checkpoint that it reloaded lacks some weights")
            return
        try:
            files = checkpoints.reloaded_files(self._config, self._model, start_ns, digests=self._digests_files)
        except Exception as error:
            reason = str(error) if isinstance(error, UnknownWeightsError) else explain(error)
            ledger.lose(f"the files that it reloaded cannot be identified: {reason}")
            return
        ledger.reset(files.signature)
        self._files_name = files.digest
        if files.digest and files.companions != self._code_digest:  # A reload reads only the weights.
            self._files_name = f"{files.digest} with the code and settings {self._code_digest}"

    def _while_starting_update(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ledger.begin_session()
        return self._while_updating(method, *args, **kwargs)

    def _while_updating(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._updating():
            result = method(*args, **kwargs)
        doubt = transfer_doubt(self._worker)
        if doubt or not self._ledger.is_in_session:
            self._ledger.lose(doubt or "an update went on after a fault, or was for its drafter")
        return result

    def _while_finishing_update(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._while_updating(method, *args, **kwargs)
        self._ledger.end_session()
        return result

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        self._note_change()
        try:
            yield
        except BaseException:
            self._ledger.doubt("an update failed halfway")
            self._ledger.end_session()
            raise

    def _while_spoiling(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_change()
        self._ledger.lose("they were set to zero")
        return method(*args, **kwargs)

    def _while_replacing_model(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_change()
        self._lasting_problem = "it has built its model again"
        return method(*args, **kwargs)

    def _while_falling_asleep(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_slept = True
        if _arguments(method, args, kwargs).get("level", 1) != 1:
            self._note_change()
            self._ledger.lose("a level 2 sleep discarded them")
        return method(*args, **kwargs)

    def _while_suspect(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_suspect = True
        return method(*args, **kwargs)

    # Changes that no hook sees.

    def _lasting_modules(self) -> Iterable[torch.nn.Module]:
        if offloads_by_prefetching(self._config):
            return  # Layers take turns in the same buffers.
        for path, module in self._model.named_modules():
            if "experts" not in path or not self._config.parallel_config.enable_eplb:  # Then they move between ranks.
                yield module

    def _checksums_hold(self) -> bool:
        return self._checksums.hold() and self._read_constants() == self._constants

    def _read_constants(self) -> list[object]:
        """Return what decides a forward pass besides the parameters: constants, the modules' code and their hooks."""
        modules = list(self._model.modules())
        buffers = [module._buffers.get(name) for module in modules for name in _LASTING_BUFFERS]
        digests = [chunk_digests(as_bytes(each)) for each in buffers if each is not None and not each.is_meta]
        code = [
            (type(each), vars(each).get("forward"), *each._forward_pre_hooks, *each._forward_hooks) for each in modules
        ]
        return [*to_host(digests), *code]

    def _choose_samples(self) -> None:
        refs = list(self._checksums.parameters())
        self._sampled = random.Random(0).sample(refs, min(NUM_SAMPLED_PARAMETERS, len(refs)))
        self._samples = self._sample()

    def _samples_hold(self) -> bool:
        try:
            return self._sample() == self._samples
        except OUT_OF_MEMORY:
            raise
        except (AttributeError, RuntimeError, TypeError):  # A parameter is gone, or has become another kind of tensor.
            return False

    def _sample(self) -> list[bytes]:
        # On a stream of its own, so that reading the result does not wait for the model.
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            contents = (as_bytes(ref.tensor) for ref in self._sampled)
            return to_host([each[:: len(each) // NUM_SAMPLED_BYTES | 1] for each in contents])


def _arguments(method: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name. A wrong call fails here as it would in the method."""
    return dict(inspect.signature(method).bind(*args, **kwargs).arguments)
