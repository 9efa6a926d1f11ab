"""`quant_method: fp8`, the scheme of DeepSeek V3 and of transformers' `FineGrainedFP8Config`.

    X.weight            fp8  [rows, columns]
    X.weight_scale_inv       [ceil(rows / block), ceil(columns / block)]

Despite its name, the scale multiplies the codes. Without `weight_block_size` a weight has one
scale, which may also be called `X.weight_scale`.
"""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import FLOAT8, apply_scales, ceil_div, matrix_shape
from ckptcore.quantization.scheme import (
    Likeness,
    Misfit,
    PlainWeights,
    QuantizedWeight,
    Recipe,
    Scheme,
    Stored,
    UnknownVariant,
    Unquantized,
)
from ckptcore.quantization.settings import is_outside, read_block, read_names, require_one_of
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import U8
from ckptcore.tensors.encoding import WHOLE, Encoding, Rule
from ckptcore.tensors.quantized import Parts
from ckptcore.tensors.views import reshape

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


def _name_parts(name: str, shape: Shape, parts: Parts) -> Stored:
    experts, (rows, columns) = shape[:-2], parts.scales.shape
    scales = reshape(parts.scales, (*experts, rows // prod(experts), columns))
    return {name: reshape(parts.codes, shape), f"{name}_scale_inv": scales}


def _settings(encoding: Encoding, unquantized: Unquantized) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        _BLOCK_KEY: list(encoding.block),
        "modules_to_not_convert": [*unquantized.modules, *unquantized.holders],
    }


def _recipe(block: Shape, rule: Rule) -> Recipe:
    return Recipe(Encoding("float8_e4m3fn", block, rule, "float32"), _name_parts, _settings)


def _like(settings: Config) -> Likeness:
    require_one_of(settings, "fmt", None, "e4m3")
    require_one_of(settings, "expert_dtype", None, "fp8")
    rule: Rule = "ceiling" if settings.get("scale_fmt") == "ue8m0" else "reciprocal"
    key = "ignored_layers" if settings.get("ignored_layers") else "modules_to_not_convert"
    is_static = settings.get("activation_scheme") == "static"
    # On a CPU, transformers ignores the scales of stacked experts. So only a base can ask for them.
    recipe = replace(_recipe(read_block(settings, _BLOCK_KEY), rule), dims=(2, 3))
    return Likeness([recipe], partial(is_outside, read_names(settings, key)), key, str, is_static)


SCHEME = Scheme(
    method="fp8",
    plain_shape=_plain_shape,
    read=_read,
    code_endings=("weight", "proj"),
    recipes={"fp8-block": _recipe((128, 128), "reciprocal")},
    like=_like,
)
