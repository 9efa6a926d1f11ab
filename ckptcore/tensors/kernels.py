"""Calls the compiled kernels for tensors that have one scale in each block.

Each function takes the elements of a `box` of a tensor, and the numbers of the blocks that the box
meets.
"""

from typing import NamedTuple

import numpy as np

from ckptcore.errors import SourceError
from ckptcore.native.library import call
from ckptcore.tensors import floats
from ckptcore.tensors.boxes import Box, Shape, blocks_of
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.scratch import Array, contiguous

_NO_NUMBERS = np.empty(0, np.float32)


class Squares(NamedTuple):
    """Sums of squares: of what quantizing has changed, and of the weights."""

    error: float = 0
    weight: float = 0

    def plus(self, other: "Squares") -> "Squares":
        return Squares(self.error + other.error, self.weight + other.weight)

    @property
    def relative_error(self) -> float:
        return float(np.nan_to_num((self.error / (self.weight or 1)) ** 0.5))


def find_maxima(box: Box, block: Shape, raw: Array, dtype: DType) -> Array:
    """The largest magnitude in each block of a matrix."""
    maxima = np.empty(blocks_of(box, block).shape, np.float32)
    call("find_maxima", _grid(box, block), raw, floats.KERNEL_TYPES[dtype], maxima)
    if not np.isfinite(maxima).all():
        raise SourceError("it holds NaN or Inf, and cannot be quantized.")
    return maxima


def quantize(
    box: Box, block: Shape, raw: Array, dtype: DType, factors: Array, multiplies: bool, out: Array
) -> Squares:
    """Set `out` to the codes of a matrix over its `factors`, or times them if `multiplies`."""
    weights = np.ascontiguousarray(raw), floats.KERNEL_TYPES[dtype]
    squares = np.zeros(2, np.float64)
    with contiguous(out) as codes:
        call("quantize", _grid(box, block), *weights, factors, multiplies, codes, squares)
    return Squares(*squares.tolist())


def dequantize(
    box: Box,
    block: Shape,
    codes: Array,
    meanings: Array,
    scales: Array,
    zeros: Array | None,
    dtype: DType,
    out: Array,
) -> None:
    """Set `out` to each code's meaning, less its block's zero, times its block's scale."""
    grid, kind = _grid(box, block), floats.KERNEL_TYPES[dtype]
    for matrix in np.ndindex(box.shape[:-2]):
        places = zip(matrix, box.start, block, strict=False)
        own = tuple((start % size + at) // size for at, start, size in places)
        numbers = meanings, scales[own], _NO_NUMBERS if zeros is None else zeros[own]
        if call("dequantize", grid, codes[matrix], *numbers, out[matrix], kind):
            raise floats.overflow("a dequantized value", dtype)


def _grid(box: Box, block: Shape) -> Array:
    """The `Grid` of `native/core.h` for the last two dims. A vector is one row."""
    start, shape, sides = (0, *box.start)[-2:], (1, *box.shape)[-2:], (1, *block)[-2:]
    return np.array([*shape, *sides, start[0] % sides[0], start[1] % sides[1]], np.int64)
