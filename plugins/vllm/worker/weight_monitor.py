"""Notices that a worker's weights have changed, of which vLLM never tells a connector."""

import contextlib
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...common.tensor_digest import as_words, tensor_digest
from .. import patches

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)

# Other buffers may be scratch space.
_LASTING_BUFFERS = ("cos_sin_cache", "_q_scale", "_k_scale", "_v_scale")

SAMPLE_SECONDS = 1.0
NUM_SAMPLED_PARAMETERS = 48
NUM_SAMPLED_WORDS = 64


class WeightMonitor:
    """Hooks the calls that load weights, checksums all of them after a suspect call, and samples some in between."""

    def __init__(self, worker: Any, config: Any) -> None:
        self._model: torch.nn.Module = worker.get_model()
        self._config = config
        self._change: str | None = None
        self._is_suspect = False
        self._has_slept = False
        self._sample_after = 0.0
        self._param_refs: list[tuple[torch.nn.Module, str]] | None = None
        self._stream: Any = None
        # Some platforms repack weights out of sight of any checksum, so a call that loads weights counts as a change.
        patches.WORKER_LOADS_WEIGHTS.wrap(worker, self._while_loading)
        patches.RUNNER_LOADS_WEIGHTS.wrap(worker.model_runner, self._while_loading)
        patches.MODEL_LOADS_WEIGHTS.wrap(self._model, self._while_loading)
        patches.WORKER_MAY_CHANGE_WEIGHTS.wrap(worker, self._while_suspect)
        patches.WORKER_SLEEPS.wrap(worker, self._while_falling_asleep)
        setattr(worker, patches.CHECK_WEIGHTS_CALL, self._check_now)

    def start(self) -> None:
        """Remember the weights as they are now, after vLLM's warm-up."""
        if self._param_refs is not None:
            return
        self._param_refs = list(self._lasting_parameters())
        self._sampled = random.Random(0).sample(self._param_refs, min(NUM_SAMPLED_PARAMETERS, len(self._param_refs)))
        if any(getattr(module, name).is_cuda for module, name in self._param_refs):
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._checksums, self._samples = self._checksum(), self._sample()

    def suspect(self) -> None:
        self._is_suspect = True

    def sample_soon(self) -> None:
        self._sample_after = 0

    def change(self) -> str | None:
        """Say how the weights have changed, if they have. There is no way back.

        Raise one of OUT_OF_MEMORY if the check could not run. It then stays due.
        """
        if self._change is None and (self._is_suspect or time.monotonic() >= self._sample_after):
            try:
                is_same = self._sample() == self._samples and (
                    not self._is_suspect or self._checksum() == self._checksums
                )
            except OUT_OF_MEMORY:
                raise
            except (AttributeError, RuntimeError):  # A parameter is gone, or has become another kind of tensor.
                is_same = False
            self._change = None if is_same else "its model is not as it was loaded"
            self._is_suspect, self._sample_after = False, time.monotonic() + SAMPLE_SECONDS
        return self._change

    def _check_now(self) -> None:
        self.suspect()
        if not self._has_slept:  # Otherwise the weights may be unmapped, so wait for a step that needs them.
            with contextlib.suppress(*OUT_OF_MEMORY):
                self.change()

    def _while_falling_asleep(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_slept = True
        return method(*args, **kwargs)

    def _while_loading(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._change = "it has loaded weights again"
        return method(*args, **kwargs)

    def _while_suspect(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.suspect()
        return method(*args, **kwargs)

    def _lasting_parameters(self) -> Iterable[tuple[torch.nn.Module, str]]:
        """By owner and name, so that we see a replaced parameter and do not keep its memory."""
        prefetch = getattr(getattr(self._config, "offload_config", None), "prefetch", None)
        if getattr(prefetch, "offload_group_size", 0):
            return  # Layers take turns in the same buffers.
        for path, module in self._model.named_modules():
            if "experts" in path and self._config.parallel_config.enable_eplb:
                continue  # They move between ranks.
            for name, parameter in module.named_parameters(recurse=False):
                with contextlib.suppress(Exception):  # Not every subclass of a tensor has plain bytes.
                    if not parameter.is_meta and len(as_words(parameter)):
                        yield module, name

    def _checksum(self) -> list[object]:
        """Of the parameters, and of what else decides a forward pass: constants, the modules' code and their hooks."""
        modules = list(self._model.modules())
        tensors = [getattr(module, name) for module, name in self._param_refs or ()]
        tensors += [
            each for module in modules for name in _LASTING_BUFFERS if (each := module._buffers.get(name)) is not None
        ]
        code = [
            (type(each), vars(each).get("forward"), *each._forward_pre_hooks, *each._forward_hooks) for each in modules
        ]
        return [*_to_host(tensor_digest(each) for each in tensors if not each.is_meta), *code]

    def _sample(self) -> list[int]:
        # On a stream of its own, so that reading the result does not wait for the model.
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            words = (as_words(getattr(module, name)) for module, name in self._sampled)
            return _to_host(each[:: len(each) // NUM_SAMPLED_WORDS | 1] for each in words)


def _to_host(tensors: Iterable[torch.Tensor]) -> list[int]:
    """With one transfer for each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(tensor)
    return [word for group in by_device.values() for word in torch.cat(group).tolist()]
