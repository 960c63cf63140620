"""Checksums of a model's parameters, which show a write that nobody saw."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import torch

from .tensor_digest import CHUNK_BYTES, as_bytes, chunk_digests, to_host


class TensorRef(NamedTuple):
    """A tensor by its owner and name, so that we see a replacement and do not keep its memory."""

    module: torch.nn.Module
    name: str

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.module, self.name)
        return tensor


class Checksums:
    """What each chunk of each parameter should hold. The checksums stay on the parameters' devices."""

    def __init__(self, list_modules: Callable[[], Iterable[torch.nn.Module]]) -> None:
        self._list_modules = list_modules
        self._expected: dict[TensorRef, torch.Tensor] = {}
        self._mismatches: list[torch.Tensor] = []

    def parameters(self, modules: Iterable[torch.nn.Module] | None = None) -> Iterator[TensorRef]:
        """Yield the parameters that have plain bytes. Of several names for one, only the first counts."""
        seen = set()
        for module in self._list_modules() if modules is None else modules:
            for name, parameter in module.named_parameters(recurse=False):
                with contextlib.suppress(Exception):  # Not every subclass of a tensor has plain bytes.
                    if id(parameter) not in seen and not parameter.is_meta and len(as_bytes(parameter)):
                        seen.add(id(parameter))
                        yield TensorRef(module, name)

    def adopt(self, modules: Iterable[torch.nn.Module] | None = None) -> None:
        """Take as they are now the parameters that have no checksum, in some modules or in all."""
        for ref in self.parameters(modules):
            if ref not in self._expected:
                self._expected[ref] = chunk_digests(as_bytes(ref.tensor))

    def forget(self, ref: TensorRef) -> None:
        self._expected.pop(ref, None)

    def clear(self, *, keep: Container[torch.nn.Module] = ()) -> None:
        self._expected = {ref: known for ref, known in self._expected.items() if ref.module in keep}
        self._mismatches.clear()

    def hold(self) -> bool:
        """Return whether the parameters are as expected. This reads them all."""
        try:
            changes = [(chunk_digests(as_bytes(ref.tensor)) != known).any() for ref, known in self._expected.items()]
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, RuntimeError, TypeError):  # One is gone, or has become another kind of tensor.
            return False
        if any(map(any, to_host(changes + self._mismatches))):
            return False
        self._mismatches.clear()
        return True

    def before_write(self, ref: TensorRef, span: range, *, is_dense: bool) -> None:
        """Check the bytes that share a chunk with a write to `span`, since `after_write` will take them on trust."""
        data = as_bytes(ref.tensor)
        if is_dense and len(span) == len(data):
            self.forget(ref)
            return
        if ref not in self._expected:
            self._expected[ref] = chunk_digests(data)
            return
        for chunk in _chunks(span, len(data)):
            start = chunk * CHUNK_BYTES
            stop = min(start + CHUNK_BYTES, len(data))
            if not is_dense or start < span.start or stop > span.stop:
                self._mismatches.append((chunk_digests(data[start:stop]) != self._expected[ref][chunk]).any())

    def after_write(self, ref: TensorRef, span: range) -> None:
        data = as_bytes(ref.tensor)
        if ref not in self._expected:
            self._expected[ref] = chunk_digests(data)
            return
        chunks = _chunks(span, len(data))
        digests = chunk_digests(data[chunks.start * CHUNK_BYTES : chunks.stop * CHUNK_BYTES])
        with torch.inference_mode():  # The checksums may have been made in that mode.
            self._expected[ref][chunks.start : chunks.stop] = digests


def _chunks(span: range, num_bytes: int) -> range:
    return range(span.start // CHUNK_BYTES, -(-min(span.stop, num_bytes) // CHUNK_BYTES))
