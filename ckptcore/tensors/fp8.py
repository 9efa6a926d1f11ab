"""The arithmetic of quantising to fp8, with the same bits as the tools whose schemes these are.

`block` is transformers' and DeepSeek's, and `channel` is llm-compressor's FP8_DYNAMIC. The order of
their operations decides the bytes, so none may be simplified.
"""

from typing import Literal, NamedTuple

import numpy as np

from ckptcore.errors import SourceError
from ckptcore.tensors import floats
from ckptcore.tensors.dtypes import BF16, F16, F32, DType
from ckptcore.tensors.scratch import Array, scratch

Scheme = Literal["block", "channel"]

BLOCK = 128
_LARGEST = np.float32(448)
_EPSILON = {BF16: 2.0**-7, F16: 2.0**-10, F32: 2.0**-23}  # the scale of a row of zeros
_LEAST_NORMAL = (127 - 6) << 23  # as the bits of an fp32
_STEP = 2**16  # elements at a time: three fp32 arrays of them stay in the CPU's cache


class Squares(NamedTuple):
    """Sums of squares: of what quantising has changed, and of the weights."""

    error: float = 0
    weight: float = 0

    def plus(self, other: "Squares") -> "Squares":
        return Squares(self.error + other.error, self.weight + other.weight)

    @property
    def relative_error(self) -> float:
        return float(np.nan_to_num((self.error / (self.weight or 1)) ** 0.5))


def largest(raw: Array, dtype: DType, scheme: Scheme) -> Array:
    """The largest magnitude in each block or row of a strip, which has up to `BLOCK` whole rows."""
    axis = 0 if scheme == "block" else 1
    # As unsigned integers the negative numbers come last, and as signed ones the positive.
    maxima = (raw.view(kind).max(axis).view(raw.dtype) for kind in (raw.dtype, f"<i{dtype.size}"))
    bits = np.maximum(*(each & _without_sign(raw) for each in maxima))
    bits = bits.reshape(1, -1, BLOCK).max(2) if scheme == "block" else bits[:, None]
    floats.widen(bits, dtype, numbers := np.empty(bits.shape, np.float32))
    if not np.isfinite(numbers).all():
        raise SourceError("it holds NaN or Inf, and cannot be quantised.")
    return numbers


def scales(maxima: Array, dtype: DType, scheme: Scheme) -> Array:
    """What the codes are to be multiplied by. `dtype` is the weight's."""
    if scheme == "block":
        return np.asarray(1 / _multipliers(maxima))
    found = maxima / _LARGEST
    _round(found, dtype)
    return np.where(found == 0, np.float32(_EPSILON[dtype]), found)


def _multipliers(maxima: Array) -> Array:
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(maxima == 0, np.float32(1), 1 / maxima * _LARGEST)


def quantise(
    raw: Array, dtype: DType, scheme: Scheme, maxima: Array, first: int, out: Array
) -> Squares:
    """Set `out` to the codes of rows of one strip, which begin at the column `first`."""
    factors = back = scales(maxima, dtype, scheme)
    if scheme == "block":
        columns = np.s_[:, first : first + raw.shape[1]]
        factors, back = (each.repeat(BLOCK, 1)[columns] for each in (_multipliers(maxima), back))
    is_tame, squares = np.isfinite(factors).all(), Squares()
    factors, back = (np.broadcast_to(each, raw.shape) for each in (factors, back))
    step = max(1, _STEP // raw.shape[1])
    with scratch((3, step, raw.shape[1]), np.float32) as work, np.errstate(all="ignore"):
        for top in range(0, len(raw), step):
            rows = np.s_[top : top + step]
            weights, scaled, spare = work[:, : len(raw[rows])]
            floats.widen(raw[rows] & _without_sign(raw), dtype, weights)
            if scheme == "block":
                np.multiply(weights, factors[rows], out=scaled)
            else:
                np.minimum(np.divide(weights, factors[rows], out=scaled), _LARGEST, out=scaled)
                _round(scaled, dtype)
            if not is_tame:  # a block so near 0 that its multiplier overflows
                np.minimum(np.nan_to_num(scaled, copy=False), _LARGEST, out=scaled)
            _encode(scaled, spare, out[rows])
            out[rows] |= (raw[rows] > _without_sign(raw)).view(np.uint8) * np.uint8(0x80)
            scaled *= back[rows]
            scaled -= weights
            squares = squares.plus(Squares(_sum_of_squares(scaled), _sum_of_squares(weights)))
    return squares


def _encode(numbers: Array, spare: Array, out: Array) -> None:
    """Round `numbers` from 0 to 448 to fp8's values in place, and set `out` to their codes.

    The CPU does the rounding: a number is added whose last bit is worth as much as the code's.
    """
    magic = spare.view(np.int32)
    np.maximum(numbers.view(np.int32), _LEAST_NORMAL, out=magic)
    magic >>= 23
    # Its exponent is 20 more than the number's, and its low byte is where those codes begin.
    magic *= (1 << 23) + 8
    magic += (20 << 23) - 8 * (_LEAST_NORMAL >> 23)
    numbers += spare
    np.copyto(out, numbers.view(np.int32), casting="unsafe")
    numbers -= spare


def _round(numbers: Array, dtype: DType) -> None:
    """To the nearest value of `dtype`, in place."""
    if dtype is not F32:
        with scratch(numbers.shape, dtype.carrier) as bits:
            floats.narrow(numbers, dtype, bits)
            floats.widen(bits, dtype, numbers)


def _without_sign(raw: Array) -> int:
    return (1 << 8 * raw.itemsize - 1) - 1


def _sum_of_squares(numbers: Array) -> float:
    return float(np.einsum("ij,ij->", numbers, numbers))
