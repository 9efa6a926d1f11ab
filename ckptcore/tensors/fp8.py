"""The arithmetic of quantizing to fp8, with the same bits as the tools whose schemes these are.

The scheme `block` is transformers' and DeepSeek's, and `channel` is llm-compressor's FP8_DYNAMIC.
The order of the operations decides the bytes, so no expression here may be simplified.
"""

from typing import Literal

import numpy as np

from ckptcore.tensors import floats, kernels
from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.dtypes import BF16, F16, F32, DType
from ckptcore.tensors.kernels import Squares
from ckptcore.tensors.scratch import Array

Scheme = Literal["block", "channel"]

BLOCK = 128
_LARGEST = np.float32(448)
_EPSILON = {BF16: 2.0**-7, F16: 2.0**-10, F32: 2.0**-23}  # the scale of a row of zeros


def block_of(scheme: Scheme, shape: Shape) -> Shape:
    """The elements of a matrix that share a scale."""
    return (BLOCK, BLOCK) if scheme == "block" else (1, shape[1])


def scales(maxima: Array, dtype: DType, scheme: Scheme) -> Array:
    """Compute the scales by which the codes are multiplied. `dtype` is the weight's dtype."""
    if scheme == "block":
        return np.asarray(1 / _multipliers(maxima))
    floats.narrow(maxima / _LARGEST, dtype, bits := np.empty(maxima.shape, dtype.carrier))
    found = floats.to_float32(bits, dtype)
    return np.where(found == 0, np.float32(_EPSILON[dtype]), found)


def _multipliers(maxima: Array) -> Array:
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(maxima == 0, np.float32(1), 1 / maxima * _LARGEST)


def quantize(
    box: Box, block: Shape, raw: Array, dtype: DType, scheme: Scheme, maxima: Array, out: Array
) -> Squares:
    """Set `out` to the codes of a box of a matrix. `maxima` are of the blocks that it meets."""
    multiplies = scheme == "block"
    factors = _multipliers(maxima) if multiplies else scales(maxima, dtype, scheme)
    return kernels.quantize(box, block, raw, dtype, factors, multiplies, out)
