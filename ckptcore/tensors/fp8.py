"""The arithmetic of quantizing to fp8, with the same bits as the tools whose schemes these are.

The scheme `block` is transformers' and DeepSeek's, and `channel` is llm-compressor's FP8_DYNAMIC.
The order of the operations decides the bytes, so no expression here may be simplified.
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
_ROUNDS_DOWN = 460  # to 448, even by way of bf16
_EPSILON = {BF16: 2.0**-7, F16: 2.0**-10, F32: 2.0**-23}  # the scale of a row of zeros
_LEAST_NORMAL = (127 - 6) << 23  # as the bits of an fp32
_STEP = 2**17  # elements at a time: more leave the CPU's cache, and fewer fight over the GIL


class Squares(NamedTuple):
    """Sums of squares: of what quantizing has changed, and of the weights."""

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
        raise SourceError("it holds NaN or Inf, and cannot be quantized.")
    return numbers


def scales(maxima: Array, dtype: DType, scheme: Scheme) -> Array:
    """Compute the scales by which the codes are multiplied. `dtype` is the weight's dtype."""
    if scheme == "block":
        return np.asarray(1 / _multipliers(maxima))
    found, bits = maxima / _LARGEST, np.empty(maxima.shape, dtype.carrier)
    floats.narrow(found, dtype, bits)
    floats.widen(bits, dtype, found)
    return np.where(found == 0, np.float32(_EPSILON[dtype]), found)


def _multipliers(maxima: Array) -> Array:
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(maxima == 0, np.float32(1), 1 / maxima * _LARGEST)


def quantize(
    raw: Array, dtype: DType, scheme: Scheme, maxima: Array, first: int, out: Array
) -> Squares:
    """Set `out` to the codes of rows of one strip, which begin at the column `first`."""
    if scheme == "block" and (first % BLOCK or raw.shape[1] % BLOCK):
        return _in_whole_blocks(raw, dtype, maxima, first, out)
    width = raw.shape[1]
    if scheme == "block":
        maxima = maxima[:, first // BLOCK : (first + width) // BLOCK]
    found = scales(maxima, dtype, scheme)
    operate: np.ufunc = np.divide
    factors = found
    if scheme == "block":
        operate, factors = np.multiply, _multipliers(maxima).repeat(BLOCK, 1)
    factors = np.broadcast_to(factors, raw.shape)
    sums = np.empty((2, len(raw), maxima.shape[1]), np.float32)
    step = min(max(1, _STEP // width), len(raw))
    with scratch((3, step, width), np.float32) as work, np.errstate(all="ignore"):
        np.setbufsize(256)  # or numpy copies what it broadcasts; `errstate` puts it back
        is_tame = (maxima / found < _ROUNDS_DOWN).all()  # unless a scale is next to 0
        for top in range(0, len(raw), step):
            rows = np.s_[top : top + step]
            exact, rounded, spare = work[:, : len(raw[rows])]
            floats.widen(raw[rows] & _without_sign(raw), dtype, exact)
            operate(exact, factors[rows], out=exact)
            numbers = exact if scheme == "block" else _rounded_quotients(exact, dtype, rounded)
            if not is_tame:
                numbers = np.minimum(np.nan_to_num(numbers), _LARGEST)
            _encode(numbers, spare, rounded, out[rows])
            out[rows] |= (raw[rows] > _without_sign(raw)).view(np.uint8) * np.uint8(0x80)
            rounded -= exact
            both = work[:2, : len(exact)].reshape(2, len(exact), maxima.shape[1], -1)
            np.vecdot(both, both, out=sums[:, rows])
        weight, error = (np.nan_to_num(sums) * np.square(found, dtype=np.float64)).sum((1, 2))
    return Squares(float(error), float(weight))


def _in_whole_blocks(raw: Array, dtype: DType, maxima: Array, first: int, out: Array) -> Squares:
    """Quantize columns that begin or end inside a block, padded with zeros that change no sum."""
    before = first % BLOCK
    padded = np.pad(raw, ((0, 0), (before, -(first + raw.shape[1]) % BLOCK)))
    codes = np.empty(padded.shape, np.uint8)
    squares = quantize(padded, dtype, "block", maxima, first - before, codes)
    out[...] = codes[:, before : before + raw.shape[1]]
    return squares


def _rounded_quotients(quotients: Array, dtype: DType, out: Array) -> Array:
    """Round fp32 `quotients` as if the division had been done in `dtype`."""
    if dtype is BF16:  # no quotient of two bf16 numbers lies halfway between two bf16 values
        bits = np.add(quotients.view(np.uint32), 0x8000, out=out.view(np.uint32))
        bits &= 0xFFFF0000
    else:
        out[...] = quotients.astype(dtype.name)
    return out


def _encode(numbers: Array, spare: Array, rounded: Array, out: Array) -> None:
    """Set `rounded` to fp8's values nearest to `numbers` from 0 to 448, and `out` to their codes.

    The CPU does the rounding: a number is added whose last bit is worth as much as the code's.
    """
    magic = spare.view(np.int32)
    least = np.full(numbers.shape[1], _LEAST_NORMAL, np.int32)  # faster than a scalar
    np.maximum(numbers.view(np.int32), least, out=magic)
    magic >>= 23
    # The exponent of `magic` is 20 more than the number's. Its low byte is the first code that
    # has the number's exponent.
    magic *= (1 << 23) + 8
    magic += (20 << 23) - 8 * (_LEAST_NORMAL >> 23)
    np.add(numbers, spare, out=rounded)
    np.copyto(out, rounded.view(np.int32), casting="unsafe")
    rounded -= spare


def _without_sign(raw: Array) -> int:
    return (1 << 8 * raw.itemsize - 1) - 1
