"""Sees which parts of which tensors a piece of code writes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_REPLACING_OPERATORS = (_aten.copy_.default, _aten.fill_.Scalar, _aten.fill_.Tensor, _aten.zero_.default)


class Region(NamedTuple):
    """Some bytes of a tensor. A region is dense unless there are other bytes between its own."""

    start: int
    stop: int
    num_bytes: int

    @classmethod
    def of(cls, view: torch.Tensor, origin: int) -> "Region":
        """Return where a view lies in its storage, less `origin` bytes."""
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start = offset_bytes(view) - origin
        return cls(start, start + (last + 1) * view.element_size(), view.numel() * view.element_size())

    @property
    def is_dense(self) -> bool:
        return self.stop - self.start == self.num_bytes


class Write(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor | None  # What a copy reads.
    replaces: bool  # False if the result may depend on what the target held.


class WriteWatcher(TorchDispatchMode):
    """While it is entered, this thread calls `on_write` before each write, and what that returns after the write."""

    supports_higher_order_operators = True

    def __init__(self, on_write: Callable[[Write], Callable[[], None] | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_write = on_write

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code, such as a quantizer, runs as it would without us.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        callbacks = []
        for index, name in _written_arguments(operator):
            value = args[index] if index < len(args) else kwargs.get(name)
            source = args[1] if operator is _aten.copy_.default else None
            for target in value if isinstance(value, list | tuple) else [value]:
                if isinstance(target, torch.Tensor) and target.numel():
                    callbacks.append(self._on_write(Write(target, source, operator in _REPLACING_OPERATORS)))
        result = operator(*args, **kwargs)
        for callback in filter(None, callbacks):
            callback()
        return result


def offset_bytes(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else []
    return [(index, each.name) for index, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]
