"""`quant_method: modelopt`, the scheme of NVIDIA's Model Optimizer, which is read in fp8 and NVFP4.

X.weight          fp8    [rows, columns], with
X.weight_scale           one, or one per row; or else
X.weight          uint8  [rows, columns / 2], with
X.weight_scale    fp8    [rows, columns / 16], and
X.weight_scale_2         one number, which multiplies those
"""

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import apply_scales, in_two_levels, matrix_shape
from ckptcore.quantization.scheme import (
    PlainWeights,
    QuantizedWeight,
    Scheme,
    Stored,
    UnknownVariant,
    take_weights,
)
from ckptcore.quantization.settings import require_one_of
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import E4M3, U8
from ckptcore.tensors.encoding import WHOLE
from ckptcore.tensors.unpacked import unpack

_GROUP = 16
# Under MIXED_PRECISION, each weight's tensors show which of the others it has.
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    require_one_of(settings, "quant_algo", *_ALGORITHMS)
    (rows, columns), scales = matrix_shape(weight), weight.require("weight_scale")
    if weight.codes.dtype is E4M3 and scales.dtype.size > 1 and len(scales.shape) < 3:
        weight.check_part("weight_scale", (), (rows,))
        return rows, columns
    if weight.codes.dtype is not U8 or scales.dtype is not E4M3:
        raise UnknownVariant(f"codes of {weight.codes.dtype} with such scales ({weight.name})")
    weight.require("weight_scale_2")
    weight.check_part("weight_scale", (rows, 2 * columns // _GROUP))
    return rows, 2 * columns


def _read(tensors: Stored, settings: Config) -> PlainWeights:
    require_one_of(settings, "quant_algo", *_ALGORITHMS)
    for weight in take_weights(tensors, "weight", ("weight_scale", "weight_scale_2")):
        with weight.named_in_errors():
            _, columns = _plain_shape(weight, settings)
        name, codes, parts = weight
        scales = parts["weight_scale"]
        if codes.dtype is E4M3:
            block = (WHOLE if scales.numel == 1 else 1, WHOLE)
            yield name, apply_scales(name, "float8_e4m3fn", [block], codes, scales)
        else:
            scales = in_two_levels(name, scales, parts["weight_scale_2"], divides=False)
            yield (
                name,
                apply_scales(name, "float4", [(1, _GROUP)], unpack(codes, 1, columns), scales),
            )


SCHEME = Scheme(method="modelopt", plain_shape=_plain_shape, read=_read)
