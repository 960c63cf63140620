"""A caller's block, whatever its form, as arrays to copy to and from a payload."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from .mapping import Bytes
from .segment import MAX_BLOCK_BYTES


class Pieces:
    """A buffer, a strided array or a list of them.

    The payload is their bytes in C order, end to end.
    """

    def __init__(self, block: object, *, writable: bool) -> None:
        pieces = block if isinstance(block, list | tuple) else (block,)
        self._arrays = [_as_array(piece, writable=writable) for piece in pieces]
        self.num_bytes = sum(array.nbytes for array in self._arrays)
        if self.num_bytes > MAX_BLOCK_BYTES:
            raise ValueError(f"A block has {self.num_bytes} bytes, and the limit is {MAX_BLOCK_BYTES}. Split it.")

    def copy_to(self, payload: Bytes) -> None:
        offset = 0
        for array in self._arrays:
            np.ndarray(array.shape, array.dtype, payload, offset)[...] = array
            offset += array.nbytes

    def fill_from(self, payload: Bytes) -> None:
        offset = 0
        for array in self._arrays:
            array[...] = np.ndarray(array.shape, array.dtype, payload, offset)
            offset += array.nbytes


@dataclass(frozen=True)
class ArrayRows:
    """Blocks that lie in an engine's arrays.

    The pieces of block i are row `block_ids[i]` of each array in turn.
    """

    arrays: Sequence[NDArray[np.uint8]]
    block_ids: Sequence[int]

    @overload
    def __getitem__(self, index: int) -> Pieces: ...

    @overload
    def __getitem__(self, index: slice) -> "ArrayRows": ...

    def __getitem__(self, index: int | slice) -> "Pieces | ArrayRows":
        if isinstance(index, slice):
            return ArrayRows(self.arrays, self.block_ids[index])
        return Pieces([array[self.block_ids[index]] for array in self.arrays], writable=False)


Blocks = Sequence[Pieces] | ArrayRows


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
    return array.view(f"V{array.itemsize}") if array.dtype.names else array
