"""A caller's block, whatever its form, as arrays to copy to and from a payload."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import kernel
from .mapping import Bytes
from .segment import MAX_BLOCK_BYTES


class Pieces(list[NDArray[Any]]):
    """The arrays of a block that is a buffer, a strided array or a list of them.

    The payload is their bytes in C order, end to end.
    """

    def __init__(self, block: object, *, writable: bool) -> None:
        pieces = block if isinstance(block, list | tuple) else (block,)
        super().__init__(_as_array(piece, writable=writable) for piece in pieces)
        self.num_bytes = sum(array.nbytes for array in self)
        if self.num_bytes > MAX_BLOCK_BYTES:
            raise ValueError(f"A block has {self.num_bytes} bytes, and the limit is {MAX_BLOCK_BYTES}. Split it.")

    def copy_to(self, payload: Bytes) -> None:
        offset = 0
        for array in self:
            np.ndarray(array.shape, array.dtype, payload, offset)[...] = array
            offset += array.nbytes

    def fill_from(self, payload: Bytes) -> None:
        offset = 0
        for array in self:
            array[...] = np.ndarray(array.shape, array.dtype, payload, offset)
            offset += array.nbytes


@dataclass(frozen=True)
class ArrayRows:
    """Blocks that lie in an engine's arrays.

    The pieces of block i are row `block_ids[i]` of each array in turn.
    """

    arrays: Sequence[NDArray[np.uint8]]
    block_ids: Sequence[int]

    def __getitem__(self, span: slice) -> "ArrayRows":
        return ArrayRows(self.arrays, self.block_ids[span])


Blocks = Sequence[object] | ArrayRows
"""Some blocks. Each item of a sequence is a `Pieces`, or a block that `measure` has left as it was."""


def measure(blocks: list[object], *, writable: bool) -> list[int]:
    """Check a caller's blocks, and return their sizes. Those that the kernel cannot take become `Pieces`."""
    sizes = kernel.native.measure(blocks, writable) if kernel.is_native else [-1] * len(blocks)
    for index, size in enumerate(sizes):
        if not 0 <= size <= MAX_BLOCK_BYTES:
            pieces = Pieces(blocks[index], writable=writable)
            blocks[index] = pieces
            sizes[index] = pieces.num_bytes
    return sizes


def pieces_of(blocks: Blocks, index: int) -> Pieces:
    if isinstance(blocks, ArrayRows):
        return Pieces([array[blocks.block_ids[index]] for array in blocks.arrays], writable=False)
    block = blocks[index]
    return block if isinstance(block, Pieces) else Pieces(block, writable=False)


def select(blocks: Blocks, indices: Sequence[int]) -> Blocks:
    if isinstance(blocks, ArrayRows):
        return ArrayRows(blocks.arrays, [blocks.block_ids[index] for index in indices])
    return [blocks[index] for index in indices]


def _as_array(piece: Any, *, writable: bool) -> NDArray[Any]:
    if type(piece) is np.ndarray:
        array = piece
    else:
        try:
            array = np.asarray(piece if isinstance(piece, np.ndarray) else memoryview(piece))
        except TypeError:
            raise TypeError(
                f"A block must be a buffer, a numpy array or a list of them, not {type(piece).__name__}. "
                "For a CPU tensor, pass tensor.view(torch.uint8).numpy()."
            ) from None
    if array.dtype.hasobject:
        raise TypeError("A block cannot hold Python objects. Use an array of numbers.")
    if writable and not array.flags.writeable:
        raise ValueError("A destination is read-only. Use a bytearray or a writable array.")
    # numpy copies a structure field by field, and would leave the slot's old bytes in its padding.
    # It also lends no buffer of dates or times.
    return array.view(f"V{array.itemsize}") if array.dtype.names or array.dtype.kind in "mM" else array
