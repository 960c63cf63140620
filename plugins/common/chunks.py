"""Blocks as rows of one tensor, so that one kernel moves any blocks, whatever the number and places of their layers."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

MAX_CHUNK_BYTES = 1 << 16
INDEX_BYTES = 8

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ChunkTable:
    """Cuts the addresses from a cache's first byte to its last into equal chunks, and knows which make up a block.

    Layers may each have a storage of their own, with other tensors or unmapped memory between them. Only the rows that
    `locate` returns may be touched.
    """

    def __init__(self, bundles: Sequence[torch.Tensor]) -> None:
        """Take tensors of bytes whose first axis counts blocks. A payload is a block of each in turn."""
        self._bundles = bundles  # They own the memory.
        self._num_blocks = min(len(bundle) for bundle in bundles)
        base = min(bundle.data_ptr() for bundle in bundles)
        runs = [_contiguous_runs(bundle) for bundle in bundles]
        self.chunk_bytes = MAX_CHUNK_BYTES
        for bundle, (offsets, run_bytes) in zip(bundles, runs, strict=True):
            distances = [bundle.data_ptr() - base, bundle.stride(0), int(np.gcd.reduce(offsets))]
            self.chunk_bytes = math.gcd(self.chunk_bytes, run_bytes, *distances)

        first_rows = []
        strides = []
        for bundle, (offsets, run_bytes) in zip(bundles, runs, strict=True):
            starts = np.add.outer(offsets, np.arange(0, run_bytes, self.chunk_bytes)).ravel()
            first_rows.append((bundle.data_ptr() - base + starts) // self.chunk_bytes)
            strides.append(np.full(len(starts), bundle.stride(0) // self.chunk_bytes))
        self._first_rows = np.concatenate(first_rows)  # Those of block 0.
        self._strides = np.concatenate(strides)
        self.chunks_per_block = len(self._first_rows)

        num_rows = int(self.locate([self._num_blocks - 1]).max()) + 1
        span = _tensor_at(base, num_rows * self.chunk_bytes, bundles[0].device)
        # A kernel moves one element with each thread, so wide elements are faster.
        self._word = _WORDS[math.gcd(self.chunk_bytes, base, 8)]
        self._rows = span.view(self._word).view(num_rows, -1)

    def locate(self, block_ids: Sequence[int]) -> NDArray[np.int64]:
        """Return the rows that hold these blocks' payloads, in order."""
        ids = np.asarray(block_ids, np.int64)
        if ids.min() < 0 or ids.max() >= self._num_blocks:
            raise IndexError(f"A block's id is outside the KV cache of {self._num_blocks} blocks.")
        rows: NDArray[np.int64] = (np.multiply.outer(ids, self._strides) + self._first_rows).ravel()
        return rows

    def gather(self, rows: torch.Tensor, target: torch.Tensor) -> None:
        """Copy the chunks at these rows, end to end, to a tensor of bytes."""
        torch.index_select(self._rows, 0, rows, out=target.view(self._word).view(len(rows), -1))

    def scatter(self, rows: torch.Tensor, source: torch.Tensor) -> None:
        self._rows.index_copy_(0, rows, source.view(self._word).view(len(rows), -1))


def _contiguous_runs(bundle: torch.Tensor) -> tuple[NDArray[np.int64], int]:
    """Return the offset of each unbroken run of bytes in a block, in the payload's order, and their common length."""
    axes = [(size, stride) for size, stride in zip(bundle.shape[1:], bundle.stride()[1:], strict=True) if size > 1]
    run_bytes = 1
    while axes and axes[-1][1] == run_bytes:
        size, _ = axes.pop()
        run_bytes *= size
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets, run_bytes


def _tensor_at(address: int, num_bytes: int, device: torch.device) -> torch.Tensor:
    """Return a tensor over memory that it does not own, as torch does for the outputs of its CUDA graphs."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, num_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (num_bytes,), (1,))
