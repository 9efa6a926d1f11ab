"""Floating-point formats as bit patterns, rounded exactly as torch rounds them."""

from functools import cache

import numpy as np

from ckptcore.errors import OptionError
from ckptcore.native.library import call
from ckptcore.tensors.dtypes import BF16, E4M3, F16, F32, F64, DType
from ckptcore.tensors.scratch import Array, contiguous

KERNEL_TYPES = {F64: 0, F32: 1, F16: 2, BF16: 3, E4M3: 4}  # as in `native/core.h`

# An element is NaN or Inf if, under the first number as a mask, it equals the second.
NOT_FINITE = {
    "float64": (0x7FF << 52, 0x7FF << 52),
    "float32": (0xFF << 23, 0xFF << 23),
    "bfloat16": (0x7F80, 0x7F80),
    "float16": (0x7C00, 0x7C00),
    "float8_e5m2": (0x7C, 0x7C),
    "float8_e4m3fn": (0x7F, 0x7F),
    "float8_e4m3fnuz": (0xFF, 0x80),
    "float8_e5m2fnuz": (0xFF, 0x80),
    "float8_e8m0fnu": (0xFF, 0xFF),
}
# Mantissa bits and exponent bias.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7),
    "float8_e5m2": (2, 15),
    "float8_e4m3fnuz": (3, 8),
    "float8_e5m2fnuz": (2, 16),
}


def cast(raw: Array, source: DType, dtype: DType, out: Array) -> None:
    """Set the bits `out` to the bits `raw`, rounded to nearest even. An overflow is an error."""
    if source is dtype:
        out.view(raw.dtype)[...] = raw
        return
    if source not in KERNEL_TYPES:
        raw, source = float8_table(source.name)[raw], F32
    raw = np.ascontiguousarray(raw)
    with contiguous(out) as target:
        overflows = call("cast", raw, KERNEL_TYPES[source], target, KERNEL_TYPES[dtype])
    if overflows:
        widen(raw, source, numbers := np.empty(raw.shape, np.float64))
        raise overflow(f"the value {np.abs(numbers[np.isfinite(numbers)]).max():.6g}", dtype)


def widen(raw: Array, dtype: DType, out: Array) -> None:
    """Set the float32 or float64 array `out` to the numbers that the bits `raw` stand for."""
    cast(raw, dtype, _type_of(out), out)


def narrow(numbers: Array, dtype: DType, out: Array) -> None:
    """Set the bits `out` to the float32 or float64 `numbers`."""
    cast(numbers, _type_of(numbers), dtype, out)


def to_float32(raw: Array, dtype: DType) -> Array:
    widen(raw, dtype, numbers := np.empty(raw.shape, np.float32))
    return numbers


def _type_of(numbers: Array) -> DType:
    return F64 if numbers.itemsize == 8 else F32


def overflow(what: str, dtype: DType) -> OptionError:
    return OptionError(
        f"{what} overflows {dtype}.",
        "Choose a --dtype with a wider range, or spare the tensor with --keep-dtype.",
    )


def has_nan(raw: Array, dtype: DType) -> bool:
    widen(raw, dtype, numbers := np.empty(raw.shape, np.float64))
    return bool(np.isnan(numbers).any())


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
