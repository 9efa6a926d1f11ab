"""`quant_method: mxfp4`, the scheme of gpt-oss's experts.

    X_blocks  uint8  [experts, outputs, inputs / 32, 16], two 4-bit floats in each byte
    X_scales  uint8  [experts, outputs, inputs / 32], each the exponent of a power of two

The plain weight `X` is transposed: [experts, inputs, outputs].
"""

import re
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import apply_scales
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
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.dtypes import U8
from ckptcore.tensors.encoding import Encoding
from ckptcore.tensors.quantized import Parts
from ckptcore.tensors.unpacked import unpack
from ckptcore.tensors.views import reshape

_BLOCKS = re.compile(r"(.*experts\.(gate_up|down)_proj)_blocks")


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    if not _BLOCKS.fullmatch(weight.name):
        raise UnknownVariant(f"MXFP4 outside the experts ({weight.name})")
    if weight.codes.shape[3:] != (16,):
        raise Misfit("its blocks do not have 16 bytes each")
    experts, outputs, groups, _ = weight.codes.shape
    weight.check_part("scales", (experts, outputs, groups))
    return experts, groups * 32, outputs


def _read(tensors: Stored, settings: Config) -> PlainWeights:
    for found in filter(None, map(_BLOCKS.fullmatch, list(tensors))):
        name, blocks = found[1], tensors[found[0]]
        if f"{name}_scales" in tensors and blocks.dtype is U8 and blocks.shape[3:] == (16,):
            experts, outputs, groups, _ = tensors.pop(found[0]).shape
            codes = unpack(reshape(blocks, (experts, outputs, groups * 16)), 2, groups * 32)
            scales = tensors.pop(f"{name}_scales")
            node = apply_scales(name, "float4", [(1, 1, 32)], codes, scales, scales.dtype is U8)
            yield name, transpose(node, 1, 2)


def _name_parts(name: str, shape: Shape, parts: Parts) -> Stored:
    experts, outputs, inputs = shape
    return {
        f"{name}_blocks": reshape(parts.codes, (experts, outputs, inputs // 32, 16)),
        f"{name}_scales": reshape(parts.scales, (experts, outputs, inputs // 32)),
    }


def _settings(encoding: Encoding, unquantized: Unquantized) -> dict[str, Any]:
    """The list is that of the release. Loaders quantize nothing but the experts in any case."""
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return {"quant_method": "mxfp4", "modules_to_not_convert": left}


def _like(settings: Config) -> Likeness:
    return Likeness([_RECIPE], lambda module: module.endswith(".experts"), "modules_to_not_convert")


_ENCODING = Encoding("float4", (1, 32), "ceiling", "uint8")
_RECIPE = Recipe(_ENCODING, _name_parts, _settings, dims=(3,), transposes=True)

SCHEME = Scheme(
    method="mxfp4",
    plain_shape=_plain_shape,
    read=_read,
    code_endings=("_blocks", "weight"),
    recipes={"mxfp4-experts": _RECIPE},
    like=_like,
)
