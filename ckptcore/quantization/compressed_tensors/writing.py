"""Writes the schemes of compressed-tensors, with the bytes that llm-compressor gives."""

import re
from functools import partial
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.compressed_tensors.groups import Group, readable_groups
from ckptcore.quantization.scheme import Likeness, Recipe, Stored, UnknownVariant, Unquantized
from ckptcore.quantization.settings import read_names, read_table, require_one_of
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import I32, I64, U8
from ckptcore.tensors.encoding import WHOLE, Encoding
from ckptcore.tensors.node import Constant
from ckptcore.tensors.quantized import Parts

_NVFP4 = Encoding("float4", (1, 16), "two-level", "float8_e4m3fn")
_MXFP4 = Encoding("float4", (1, 32), "exponent", "uint8")
_MXFP8 = Encoding("float8_e4m3fn", (1, 32), "exponent", "uint8")
_MISREAD_EXPERTS = {_NVFP4: "gives wrong logits, and no error, for", _MXFP8: "cannot load"}
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}


def _name_parts(name: str, shape: Shape, parts: Parts) -> Stored:
    codes, scales, global_scale = parts
    tensors = {name if codes.shape == shape else f"{name}_packed": codes, f"{name}_scale": scales}
    if codes.dtype is I32:
        tensors[f"{name}_shape"] = Constant(I64, (2,), shape)
    if global_scale:
        tensors[f"{name}_global_scale"] = global_scale
    return tensors


def _settings(
    preset: str, layout: str, activations: Config | None, encoding: Encoding, left: Unquantized
) -> dict[str, Any]:
    group = {"targets": ["Linear"], "format": layout, "weights": _weight_settings(encoding)}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {
            preset: group | ({"input_activations": activations} if activations else {})
        },
        "ignore": [*left.modules, *map(_name_holder, left.holders)],
    }


def _name_holder(name: str) -> str:
    """Engines have other names inside a tower, and ask about `experts.0.gate_proj` in any case."""
    return rf"re:(.*\.)?{re.escape(name)}(\..*)?$"


def _weight_settings(encoding: Encoding) -> dict[str, Any]:
    codes, (_, width), rule, scale_dtype = encoding
    settings: dict[str, Any] = {
        "type": "int" if codes == "int4" else "float",
        "num_bits": 8 if codes == "float8_e4m3fn" else 4,
        "symmetric": True,
        "strategy": "channel",
        "dynamic": False,
    }
    if width != WHOLE:
        settings |= {"strategy": "tensor_group" if rule == "two-level" else "group"}
        settings |= {"group_size": width}
    return settings | ({"scale_dtype": f"torch.{scale_dtype}"} if scale_dtype else {})


def _recipe(
    encoding: Encoding, preset: str = "", layout: str = "", activations: Config | None = None
) -> Recipe:
    settings = partial(_settings, preset, layout, activations)
    words, fault = I32 if encoding.codes == "int4" else U8, _MISREAD_EXPERTS.get(encoding, "")
    needs_bf16 = encoding in (_NVFP4, _MXFP4, _MXFP8)
    return Recipe(
        encoding, _name_parts, settings, words, misread_experts=fault, needs_bf16=needs_bf16
    )


RECIPES = {
    "fp8-channel": _recipe(
        Encoding("float8_e4m3fn", (1, WHOLE), "quotient"),
        "FP8_DYNAMIC",
        "float-quantized",
        _FP8 | {"strategy": "token", "dynamic": True},
    ),
    "int4": _recipe(Encoding("int4", (1, 128), "quotient"), "W4A16", "pack-quantized"),
    "nvfp4": _recipe(_NVFP4, "NVFP4A16", "nvfp4-pack-quantized"),
    "mxfp4": _recipe(_MXFP4, "MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp8": _recipe(_MXFP8, "MXFP8A16", "mxfp8-quantized"),
}


def like(settings: Config) -> Likeness:
    groups, ignored = readable_groups(settings), read_names(settings, "ignore")
    targets = [target for group in groups for target in read_names(group.table, "targets")]
    sides = ("input_activations", "output_activations")
    activations = filter(None, (read_table(g.table, side) for g in groups for side in sides))
    is_static = any(table.get("dynamic") is not True for table in activations)

    def covers(module: str) -> bool:
        return _is_listed(module, targets) and not _is_listed(module, ignored)

    recipes = [_recipe(encoding) for encoding in dict.fromkeys(map(_encoding_of, groups))]
    has_static_scales = is_static or bool(settings.get("kv_cache_scheme"))
    return Likeness(recipes, covers, "ignore", _name_holder, has_static_scales)


def _encoding_of(group: Group) -> Encoding:
    weights = group.table["weights"]
    require_one_of(weights, "symmetric", None, True)
    require_one_of(weights, "actorder", None, False, "weight", "static")
    require_one_of(weights, "strategy", "channel", "group", "tensor_group", "block")
    if group.is_integer:
        return Encoding("int4", group.block, "quotient")
    if group.bits == 8:
        is_mx = group.block == _MXFP8.block and "uint8" in str(weights.get("scale_dtype"))
        return _MXFP8 if is_mx else Encoding("float8_e4m3fn", group.block, "quotient")
    for encoding in (_NVFP4, _MXFP4):
        if group.block == encoding.block:
            return encoding
    raise UnknownVariant(f"fp4 in blocks of {list(group.block)}")


def _is_listed(module: str, entries: list[str]) -> bool:
    try:
        patterns = (entry[3:] for entry in entries if entry.startswith("re:"))
        return (
            "Linear" in entries or module in entries or any(re.match(p, module) for p in patterns)
        )
    except re.error as error:
        raise UnknownVariant(f"a pattern that is no regular expression ({error})") from None
