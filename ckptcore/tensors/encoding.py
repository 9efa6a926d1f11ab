"""How weights become codes and scales, with the same bits as the tools whose schemes these are.

A block has a factor: its scale, or under the rule `reciprocal` the inverse of its scale. The order
of the operations decides the bytes, so no expression here may be simplified.
"""

from typing import Literal, NamedTuple

import numpy as np

from ckptcore.tensors import floats
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import BF16, BY_NAME, E4M3, E8M0, F16, F32, U8, DType
from ckptcore.tensors.kernels import Kind, Operation
from ckptcore.tensors.scratch import Array

WHOLE = 2**62  # the side of a block that spans its dim

Rule = Literal[
    "reciprocal",  # transformers' fp8: the weight times (1 / maximum * largest), in fp32
    "quotient",  # compressed-tensors: the scale is maximum / largest, all in the weight's dtype
    "exponent",  # compressed-tensors' MX: a power of two, under which the maximum may be clamped
    "ceiling",  # gpt-oss and DeepSeek's ue8m0: the next power of two from maximum / largest
    "two-level",  # NVFP4: the quotient times a global scale, stored in fp8
]

LARGEST: dict[Kind, float] = {"float8_e4m3fn": 448, "int4": 7.5, "float4": 6}
# A scale still fits its block if the maximum is at most half a step beyond the last code.
REACH: dict[Kind, float] = {"float8_e4m3fn": 464, "int4": 8.5, "float4": 7}
# The scale of a block of zeros.
_LEAST_SCALE = {BF16: 2.0**-7, F16: 2.0**-10, F32: 2.0**-23, E4M3: 0.125}
_F16_NORMAL = 2.0**-14
_EXPONENT_BITS = np.uint32(0x7F800000)


class Encoding(NamedTuple):
    """The arithmetic of a scheme. Without `scale_dtype`, scales have the weight's dtype."""

    codes: Kind
    block: Shape
    rule: Rule
    scale_dtype: str | None = None

    @property
    def has_groups(self) -> bool:
        """Whether each row has several scales, so that the scales are many."""
        return self.block[0] == 1 and self.block[1] != WHOLE

    @property
    def operation(self) -> Operation:
        if self.rule == "ceiling" and self.codes == "float4":
            return Operation.DIVIDE_TIES_AWAY
        if self.rule in ("quotient", "exponent"):
            return Operation.DIVIDE_IN_TYPE
        return Operation.MULTIPLY if self.rule == "reciprocal" else Operation.DIVIDE

    def block_in(self, shape: Shape) -> Shape:
        return self.block[0], min(self.block[1], shape[1])

    def stored_dtype(self, dtype: DType) -> DType:
        return BY_NAME[self.scale_dtype] if self.scale_dtype else dtype

    def factors(self, maxima: Array, dtype: DType, outer: np.float32) -> Array:
        """The factor of each block of a weight of `dtype`. `outer` is its global scale, or 1."""
        largest = np.float32(LARGEST[self.codes])
        with np.errstate(all="ignore"):
            match self.rule:
                case "reciprocal":
                    return np.where(maxima == 0, np.float32(1), 1 / maxima * largest)
                case "exponent":
                    scales = rounded(_power_of_two(maxima, largest, dtype), dtype)
                    return np.where(scales == 0, np.float32(1), scales)
                case "ceiling":
                    bits = (maxima / largest).view(np.uint32) + 0x007FFFFF & _EXPONENT_BITS
                    return np.maximum(bits.view(np.float32), np.float32(2.0**-127))
            stored = self.stored_dtype(dtype)
            scales = rounded(rounded(maxima / largest, dtype) * outer, stored)
            return np.where(scales == 0, np.float32(_LEAST_SCALE[stored]), scales) / outer

    def scales(self, factors: Array) -> Array:
        """The numbers by which the codes are multiplied."""
        with np.errstate(all="ignore"):
            return np.asarray(1 / factors) if self.rule == "reciprocal" else factors


def rounded(numbers: Array, dtype: DType) -> Array:
    if dtype is F32:
        return numbers
    store(numbers, dtype, bits := np.empty(numbers.shape, dtype.carrier))
    return floats.to_float32(bits, E8M0 if dtype is U8 else dtype)


def store(scales: Array, dtype: DType, out: Array) -> None:
    """Set `out` to the bits of fp32 `scales`. A type without a mantissa gets their exponents."""
    if dtype in (U8, E8M0):
        out[...] = scales.view(np.uint32) >> 23
    else:
        floats.narrow(scales, dtype, out)


def global_scale(maximum: float, dtype: DType) -> np.float32:
    """NVFP4's scale for whole weights, which brings the largest block's scale to fp8's largest."""
    product = np.float32(LARGEST["float8_e4m3fn"] * LARGEST["float4"])
    with np.errstate(all="ignore"):
        numbers = 1 / np.array([maximum], np.float32)
        for factor in (np.float32(1), product):  # torch rounds the reciprocal, and then the product
            if not (numbers := numbers * factor)[0] < (65520 if dtype is F16 else 3e38):
                return np.float32(1)
            numbers = rounded(numbers, dtype)
    return np.float32(numbers[0])


def _power_of_two(maxima: Array, largest: np.float32, dtype: DType) -> Array:
    """A maximum's exponent counts as one more from 1.75 times a power of two."""
    if dtype is F16:  # the maker rounds the bits of fp16, where a subnormal has no exponent
        maxima = np.where(maxima < 0.75 * _F16_NORMAL, 0, np.maximum(maxima, _F16_NORMAL))
    exponents = ((maxima.view(np.uint32) + (1 << 21)) >> 23).astype(np.int32)
    return floats.float8_table(E8M0.name)[np.maximum(exponents - int(np.log2(largest)), 0)]
