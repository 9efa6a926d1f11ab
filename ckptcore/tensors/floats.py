"""Floating-point formats as bit patterns, rounded exactly as torch rounds them.

Plain numpy casts as fast as ml_dtypes, whose import takes longer than a whole small export.
"""

from functools import cache

import numpy as np

from ckptcore.errors import OptionError
from ckptcore.tensors.dtypes import BF16, E8M0, F16, F32, DType
from ckptcore.tensors.scratch import Array, scratch

# The least magnitude that rounds to infinity.
_OVERFLOW = {BF16: (2 - 2.0**-8) * 2.0**127, F16: 65520.0, F32: (2 - 2.0**-24) * 2.0**127}
_BF16_NAN = 0xFFFF  # what torch's vectorised cast makes of any NaN
# The bits of the least magnitude that is Inf or NaN.
_LEAST_NOT_FINITE = {
    "float64": 0x7FF << 52,
    "float32": 0xFF << 23,
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float8_e5m2": 0x7C,
    "float8_e4m3fn": 0x7F,
}
_SAMPLE = 1024  # elements
# Mantissa bits and exponent bias.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7),
    "float8_e5m2": (2, 15),
    "float8_e4m3fnuz": (3, 8),
    "float8_e5m2fnuz": (2, 16),
}


def widen(raw: Array, dtype: DType, out: Array) -> None:
    """Set the float32 or float64 array `out` to the numbers that the bits `raw` stand for."""
    if dtype is BF16 and out.itemsize == 4:
        np.copyto(bits := out.view(np.uint32), raw)
        bits <<= 16
    elif dtype is BF16:
        out[...] = (raw.astype(np.uint32) << 16).view(np.float32)
    elif dtype.size == 1:
        out[...] = float8_table(dtype.name)[raw]
    else:
        numbers = raw.view(f"<f{dtype.size}")
        if dtype.size > out.itemsize:
            _refuse_overflow(numbers, F32)
        out[...] = numbers


def narrow(numbers: Array, dtype: DType, out: Array) -> None:
    """Set the bits `out` to `numbers`, rounded to nearest even. An overflow is an error."""
    needs_no_nan_fix = dtype.size >= numbers.itemsize or _refuse_overflow(numbers, dtype)
    if dtype is not BF16:
        out.view(f"<f{dtype.size}")[...] = numbers
        return
    bits = numbers.view(np.uint32)
    with scratch(bits.shape, np.uint32) as rounded:
        np.right_shift(bits, 16, out=rounded)
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        np.right_shift(rounded, 16, out=out, casting="unsafe")
    if not needs_no_nan_fix:
        out[np.isnan(numbers)] = _BF16_NAN


def all_finite(raw: Array, dtype: DType) -> bool:
    """Whether the 1-d array of bits `raw` holds neither NaN nor Inf. No temporary array is made."""
    signed, sign = raw.view(f"<i{dtype.size}"), 1 << 8 * dtype.size - 1
    if dtype is E8M0:
        return int(raw.max()) != 0xFF
    if dtype.name.endswith("fnuz"):  # the only NaN is in the place of minus zero
        return int(signed.min()) != -sign
    limit = _LEAST_NOT_FINITE[dtype.name]
    # NaN and Inf have all bits of `limit` set, and no number below 2 has the highest of them. So
    # one pass clears most weights. A sample spares that pass where it would decide nothing.
    if _lacks_a_bit(raw[:_SAMPLE], limit) and _lacks_a_bit(raw, limit):
        return True
    # The signed maximum is the largest positive number, and the unsigned one the largest negative.
    return int(signed.max()) < limit and int(raw.max()) < sign | limit


def _lacks_a_bit(raw: Array, bits: int) -> bool:
    """Whether one of `bits` is set in no element."""
    return int(np.bitwise_or.reduce(raw)) & bits != bits


def has_nan(raw: Array, dtype: DType) -> bool:
    numbers = np.empty(raw.shape, np.float64)
    with np.errstate(invalid="ignore"):
        widen(raw, dtype, numbers)
    return bool(np.isnan(numbers).any())


def _refuse_overflow(numbers: Array, dtype: DType) -> bool:
    """Raise if a finite number is too large for `dtype`. Return whether all numbers are finite."""
    limit = _OVERFLOW[dtype]
    if -limit < float(numbers.min()) and float(numbers.max()) < limit:
        return True
    largest = float(np.abs(numbers[np.isfinite(numbers)]).max(initial=0))
    if largest >= limit:
        raise OptionError(
            f"the value {largest:.6g} overflows {dtype}.",
            "Choose a --dtype with a wider range, or spare the tensor with --keep-dtype.",
        )
    return False


@cache
def float8_table(name: str) -> Array:
    """The value of each of the 256 bit patterns."""
    bits = np.arange(256)
    if name == "float8_e8m0fnu":
        return np.where(bits == 255, np.nan, 2.0 ** (bits - 127)).astype(np.float32)
    mantissa_bits, bias = _FLOAT8[name]
    magnitude = bits & 0x7F
    exponent, fraction = magnitude >> mantissa_bits, magnitude / 2**mantissa_bits % 1
    table = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if name.endswith("uz"):
        table[0x80] = np.nan
    elif name.endswith("fn"):
        table[magnitude == 0x7F] = np.nan
    else:
        table[exponent == 31] = np.where(fraction[exponent == 31] == 0, np.inf, np.nan)
    return np.asarray(np.where(bits > 0x7F, -table, table), np.float32)
