"""Calls the compiled kernels for tensors that have one scale in each block.

Each function takes the elements of a `box` of a tensor, and the numbers of the blocks that the box
meets.
"""

from enum import IntEnum
from operator import add
from typing import Literal, NamedTuple, get_args

import numpy as np

from ckptcore.errors import SourceError
from ckptcore.native.library import call
from ckptcore.tensors import floats
from ckptcore.tensors.boxes import Box, Shape, blocks_of
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.scratch import Array, contiguous

_NO_NUMBERS = np.empty(0, np.float32)


Kind = Literal["float8_e4m3fn", "int4", "float4"]
_KINDS = get_args(Kind)  # as `native/core.h` counts them


class Operation(IntEnum):
    """How a weight and its block's factor give the number that is rounded to a code."""

    MULTIPLY = 0
    DIVIDE = 1
    DIVIDE_IN_TYPE = 2  # the quotient is first rounded to the weight's dtype
    DIVIDE_TIES_AWAY = 3  # a tie is rounded away from zero, and not to even


class Sums(NamedTuple):
    """Sums over the elements of a quantized weight.

    Attributes:
        error: Of the squares of what quantizing has changed.
        weight: Of the squares of the weights.
        kept: Of a fine-tune's change, times what the codes have of that change.
        change: Of the squares of the fine-tune's change.
        nearest_error: What `error` would be if rounding were not stochastic.
    """

    error: float = 0
    weight: float = 0
    kept: float = 0
    change: float = 0
    nearest_error: float = 0

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(add, self, other))

    @property
    def relative_error(self) -> float:
        return float(np.nan_to_num((self.error / (self.weight or 1)) ** 0.5))


class Weights(NamedTuple):
    """A box of a weight with its elements, and a factor for each of the blocks that it meets."""

    box: Box
    block: Shape
    raw: Array
    dtype: DType
    factors: Array


def find_maxima(box: Box, block: Shape, raw: Array, dtype: DType) -> Array:
    """The largest magnitude in each block of a matrix."""
    maxima = np.empty(blocks_of(box, block).shape, np.float32)
    call("find_maxima", _grid(box, block), raw, floats.KERNEL_TYPES[dtype], maxima)
    if not np.isfinite(maxima).all():
        raise SourceError("it holds NaN or Inf, and cannot be quantized.")
    return maxima


def quantize(weights: Weights, kind: Kind, operation: Operation, out: Array) -> Sums:
    """Set the bytes `out` to the nearest codes."""
    return _encode("quantize", weights, kind, (operation,), out)


def quantize_stochastically(
    weights: Weights, kind: Kind, before: Array | None, seed: int, width: int, out: Array
) -> Sums:
    """Set the bytes `out` to codes that are rounded up or down by chance. Factors are scales.

    `before` has the weights' earlier values in fp32, and `width` is that of the whole matrix.
    """
    top, left = weights.box.start
    dither = np.array([seed, top * width + left, width], np.int64)
    earlier = _NO_NUMBERS if before is None else before
    return _encode("quantize_stochastically", weights, kind, (earlier, dither), out)


def _encode(
    kernel: str, weights: Weights, kind: Kind, how: tuple[Array | int, ...], out: Array
) -> Sums:
    box, block, raw, dtype, factors = weights
    numbers = np.ascontiguousarray(raw), floats.KERNEL_TYPES[dtype], np.ascontiguousarray(factors)
    sums = np.zeros(len(Sums._fields), np.float64)
    with contiguous(out) as codes:
        call(kernel, _grid(box, block), *numbers, _KINDS.index(kind), *how, codes, sums)
    return Sums(*sums.tolist())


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
