"""`quant_method: fp8`, the scheme of DeepSeek V3 and of transformers' `FineGrainedFP8Config`.

    X.weight            fp8  [rows, columns]
    X.weight_scale_inv       [ceil(rows / block), ceil(columns / block)]

Despite its name, the scale multiplies the codes. Without `weight_block_size` a weight has one
scale, which may also be called `X.weight_scale`.
"""

from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import FLOAT8, apply_scales, ceil_div, matrix_shape
from ckptcore.quantization.scheme import (
    Misfit,
    PlainWeights,
    QuantizedWeight,
    Recipe,
    Scheme,
    Stored,
    UnknownVariant,
)
from ckptcore.quantization.settings import WHOLE, read_block, require_one_of
from ckptcore.tensors import quantized
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import U8
from ckptcore.tensors.fp8 import BLOCK
from ckptcore.tensors.node import Node

_BLOCK_KEY = "weight_block_size"


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    shape = weight.codes.shape
    if weight.codes.dtype.name not in FLOAT8 or len(shape) < 2:
        raise UnknownVariant(f"codes of {weight.codes.dtype} ({weight.name})")
    if not settings.get(_BLOCK_KEY):
        rows, _ = matrix_shape(weight)
        for part in ("weight_scale", "weight_scale_inv"):
            weight.check_part(part, (), (rows,))
        return shape
    # compressed-tensors has the same codes with this scale. An embedding has one in both schemes.
    if "weight_scale" in weight.parts and "embed" not in weight.name:
        raise Misfit("it has a weight_scale, and the loader reads only a weight_scale_inv")
    (*experts, rows, columns), (height, width) = shape, read_block(settings, _BLOCK_KEY)
    counts = [ceil_div(rows, height)]
    if experts and "gate_up" in weight.name:  # the halves may have been quantized apart
        counts.append(2 * ceil_div(rows // 2, height))
    for part in ("weight_scale_inv", "scale_inv"):
        weight.check_part(part, *((*experts, n, ceil_div(columns, width)) for n in counts))
    return shape


def _read(tensors: Stored, settings: Config) -> PlainWeights:
    require_one_of(settings, "expert_dtype", None, "fp8")
    require_one_of(settings, "scale_fmt", None, "float", "ue8m0")
    has_blocks = bool(settings.get(_BLOCK_KEY))
    block = read_block(settings, _BLOCK_KEY) if has_blocks else (WHOLE, WHOLE)
    endings = ("_scale_inv",) if has_blocks else ("_scale_inv", "_scale")
    for name in [name for name, node in tensors.items() if node.dtype.name in FLOAT8]:
        if key := next((name + end for end in endings if name + end in tensors), None):
            codes, scales = tensors.pop(name), tensors.pop(key)
            if len(codes.shape) == 3 and "gate_up" in name and codes.shape[1] % (2 * block[0]):
                # Gate and up may have been fused before they were quantized, or after.
                raise UnknownVariant(f"fp8 blocks that may span both halves of {name}")
            are_exponents = scales.dtype is U8 and settings.get("scale_fmt") == "ue8m0"
            kind, sides = FLOAT8[codes.dtype.name], (1,) * (len(codes.shape) - 2) + block
            yield name, apply_scales(name, kind, [sides], codes, scales, are_exponents)


def _quantize(name: str, weight: Node) -> Stored:
    codes, scales = quantized.quantize(weight, "block")
    return {name: codes, f"{name}_scale_inv": scales}


def _settings(unquantized: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        _BLOCK_KEY: [BLOCK, BLOCK],
        "modules_to_not_convert": unquantized,
    }


SCHEME = Scheme(
    method="fp8",
    plain_shape=_plain_shape,
    read=_read,
    code_endings=("weight", "proj"),
    recipes={"fp8-block": Recipe(_quantize, _settings, block=(BLOCK, BLOCK))},
)
