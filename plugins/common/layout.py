"""One rank's KV tensors, as blocks of bytes.

A block's payload is its layers end to end. Each is [kernel blocks, heads, tokens, content], with heads and tokens
swapped if they are in the tensor's memory.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mooncake_conn.client import ArrayRows

from .chunks import ChunkTable
from .errors import UnsupportedError


class Layer(NamedTuple):
    tensor: torch.Tensor  # [kernel blocks, heads, tokens, content]
    num_heads: int  # These two are what the engine says of it.
    block_bytes: int


@dataclass(frozen=True)
class KVLayout:
    """The blocks of one cache group, of which this rank has one of `num_shards` equal ranges of heads."""

    bundles: Sequence[torch.Tensor]  # Bytes as [blocks, layers, kernel blocks, ...]: one copy moves many layers.
    head_axis: int  # Of a bundle's block.
    shard: int = 0
    num_shards: int = 1
    is_replica: bool = False  # An earlier rank holds the same bytes, and saves them.
    payloads: torch.Tensor | None = None  # The same bytes as [blocks, bytes], if each block lies as its payload.

    @classmethod
    def of(
        cls,
        layers: Mapping[str, Layer],
        *,
        tokens_first: bool = False,
        rank: int = 0,
        num_ranks: int = 1,
        num_shards: int = 1,
        token_shards: int = 1,
    ) -> "KVLayout":
        views = [_by_block(name, layer) for name, layer in layers.items()]
        if tokens_first:
            views = [view.transpose(2, 3) for view in views]
        shard, replica = shard_of(rank, num_ranks, num_shards, token_shards)
        head_axis = 3 if tokens_first else 2
        return cls(list(_bundled(views)), head_axis, shard, num_shards, is_replica=replica > 0)

    @property
    def device(self) -> torch.device:
        return self.bundles[0].device

    @cached_property
    def block_bytes(self) -> int:
        return sum(math.prod(bundle.shape[1:]) for bundle in self.bundles)

    def over(self, buffer: torch.Tensor) -> "KVLayout":
        """Blocks of the same shape in a buffer of bytes, each laid out as its payload."""
        count = len(buffer) // self.block_bytes
        rows = buffer[: count * self.block_bytes].view(count, self.block_bytes)
        columns = torch.split(rows, [math.prod(bundle.shape[1:]) for bundle in self.bundles], dim=1)
        bundles = [
            torch.unflatten(part, 1, bundle.shape[1:]) for part, bundle in zip(columns, self.bundles, strict=True)
        ]
        return replace(self, bundles=bundles, payloads=rows)

    # On the host, with numpy, which starts no threads of its own.

    def rows(self, block_ids: Sequence[int]) -> ArrayRows:
        """Return these blocks in the form that the pool copies to and from."""
        return ArrayRows(self._pieces, block_ids)

    def overlapping_shards(self, num_shards: int) -> range:
        """Return which of so many shards have some of our heads."""
        first = self.shard * num_shards // self.num_shards
        stop = -(-(self.shard + 1) * num_shards // self.num_shards)
        return range(first, stop)

    def take_heads(self, block_id: int, payload: NDArray[np.uint8], shard: int, num_shards: int) -> None:
        """Copy our heads out of a payload that an engine of another tensor parallel size has written."""
        offset = 0
        for array in self._arrays:
            target = array[block_id]
            our_heads = target.shape[self.head_axis]
            their_heads = our_heads * self.num_shards // num_shards
            shape = list(target.shape)
            shape[self.head_axis] = their_heads
            source = np.ndarray(shape, np.uint8, payload, offset)
            offset += source.size
            lead = shard * their_heads - self.shard * our_heads  # Their first head, counted from our first.
            outer_axes = (slice(None),) * self.head_axis
            ours = slice(max(lead, 0), lead + their_heads)
            theirs = slice(max(-lead, 0), our_heads - lead)
            target[(*outer_axes, ours)] = source[(*outer_axes, theirs)]

    @cached_property
    def _arrays(self) -> list[NDArray[Any]]:
        return [bundle.numpy() for bundle in self.bundles]

    @cached_property
    def _pieces(self) -> list[NDArray[Any]]:
        return self._arrays if self.payloads is None else [self.payloads.numpy()]


def shard_of(rank: int, num_ranks: int, num_shards: int, token_shards: int = 1) -> tuple[int, int]:
    """Return a rank's shard, and how many earlier ranks hold the same bytes.

    Neighbouring ranks have the same heads. Under context parallelism they take turns at the `token_shards` of those.
    """
    heads, place = divmod(rank, num_ranks * token_shards // num_shards)
    replica, tokens = divmod(place, token_shards)
    return heads * token_shards + tokens, replica


@torch.inference_mode()
def check_round_trip(layout: KVLayout, layers: Mapping[str, Layer], *, as_on_a_gpu: bool = False) -> None:
    """Move a block through a payload, and see in the engine's tensors that all of it arrived and nothing else moved."""
    if min(len(bundle) for bundle in layout.bundles) < 3:
        raise UnsupportedError("the KV cache has fewer than 3 blocks, or an unknown layout")
    views = [layer.tensor.view(torch.uint8) for layer in layers.values()]
    views = [
        view[: 3 * layer.block_bytes // view[0].numel()] for view, layer in zip(views, layers.values(), strict=True)
    ]
    originals = [view.to("cpu", copy=True) for view in views]  # A GPU has no memory to spare.
    generator = torch.Generator().manual_seed(0)  # The global one belongs to the engine's sampler.
    patterns = [torch.randint(256, view.shape, dtype=torch.uint8, generator=generator) for view in views]
    try:
        for view, pattern in zip(views, patterns, strict=True):
            view.copy_(pattern)
        _copy_first_block_to_second(layout, is_staged=as_on_a_gpu or layout.device.type != "cpu")
        for name, view, pattern in zip(layers, views, patterns, strict=True):
            first, _, third = pattern.chunk(3)
            if not torch.equal(view.cpu(), torch.cat([first, first, third])):
                raise UnsupportedError(f"a block of {name} did not survive a round trip. Upgrade mooncake-conn")
    finally:
        for view, original in zip(views, originals, strict=True):
            view.copy_(original)


def _copy_first_block_to_second(layout: KVLayout, *, is_staged: bool) -> None:
    """Go through a payload, by the views that the copier uses."""
    payload = torch.empty(layout.block_bytes, dtype=torch.uint8, device=layout.device)
    if not is_staged:
        for bundle, part in zip(layout.bundles, layout.over(payload).bundles, strict=True):
            part[0] = bundle[0]
            bundle[1] = part[0]
    else:
        table = ChunkTable(layout.bundles)
        table.gather(torch.from_numpy(table.locate([0])).to(layout.device), payload)
        table.scatter(torch.from_numpy(table.locate([1])).to(layout.device), payload)


def _by_block(name: str, layer: Layer) -> torch.Tensor:
    tensor = layer.tensor
    if isinstance(tensor, torch.Tensor) and tensor.ndim == 4 and tensor.numel() and tensor.stride(3) == 1:
        view = tensor.detach().view(torch.uint8)
        kernel_blocks, rest = divmod(layer.block_bytes, view[0].numel())
        if kernel_blocks and not rest and not len(view) % kernel_blocks and view.shape[1] == layer.num_heads:
            return torch.unflatten(view, 0, (-1, kernel_blocks))
    found = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
    raise UnsupportedError(f"the KV of {name} has an unknown layout ({found}). Upgrade mooncake-conn")


def _bundled(views: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Join the runs of layers that are alike and evenly spaced in one allocation."""
    start = 0
    while start < len(views):
        first, count, spacing = views[start], 1, 0
        for view in views[start + 1 :]:
            spacing = spacing or view.data_ptr() - first.data_ptr()
            is_alike = (view.shape, view.stride(), _allocation(view)) == (
                first.shape,
                first.stride(),
                _allocation(first),
            )
            if not is_alike or spacing <= 0 or view.data_ptr() != first.data_ptr() + count * spacing:
                break
            count += 1
        strides = (first.stride(0), spacing if count > 1 else first.stride(0), *first.stride()[1:])
        yield first.as_strided((len(first), count, *first.shape[1:]), strides)
        start += count


def _allocation(view: torch.Tensor) -> int:
    return view.untyped_storage().data_ptr()
