"""`quant_method: compressed-tensors`, the scheme that llm-compressor writes.

X.weight             fp8 or int8  [rows, columns], or else
X.weight_packed      int32        [rows, ceil(columns * bits / 32)], with
X.weight_shape       int64        [2], or for fp4
X.weight_packed      uint8        [rows, columns / 2]
X.weight_scale                    one per tensor, row, group of columns or block
X.weight_zero_point               one per scale, packed along the rows if the weight is packed
"""

import re
from typing import Any, NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import skeleton
from ckptcore.quantization.blocks import (
    FLOAT8,
    apply_scales,
    ceil_div,
    matrix_shape,
    read_small,
    word_count,
)
from ckptcore.quantization.scheme import (
    Misfit,
    PlainWeights,
    QuantizedWeight,
    Recipe,
    Scheme,
    Stored,
    UnknownVariant,
)
from ckptcore.quantization.settings import (
    WHOLE,
    read_block,
    read_count,
    read_group_size,
    read_table,
    require_one_of,
)
from ckptcore.tensors import quantized
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dequantized import Scaled, block_counts, nibbles
from ckptcore.tensors.dtypes import BF16, U8
from ckptcore.tensors.node import Node

_READ_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized")
_OTHER_FORMATS = (
    "int-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


class _Group(NamedTuple):
    """How one of the `config_groups` quantizes its weights."""

    is_integer: bool
    is_symmetric: bool
    bits: int
    block: Shape


def _weight_settings(settings: Config, formats: tuple[str, ...]) -> list[Config]:
    """The `weights` table of each group. Every group must have one of `formats`."""
    require_one_of(settings, "format", *formats, "mixed-precision")
    require_one_of(read_table(settings, "sparsity_config"), "format", None, "dense")
    listed = read_table(settings, "config_groups")
    groups = [read_table(listed, name) for name in listed]
    for group in groups:
        require_one_of(group, "format", None, "dense", *formats)
    return [weights for group in groups if (weights := read_table(group, "weights"))]


def _parse_group(weights: Config) -> _Group:
    require_one_of(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    match weights["strategy"]:
        case "tensor":
            block: Shape = (WHOLE, WHOLE)
        case "channel":
            block = (1, WHOLE)
        case "block":
            block = read_block(weights, "block_structure")
        case _:
            block = (1, read_group_size(weights))
    is_integer, is_symmetric = weights.get("type", "int") == "int", weights.get("symmetric")
    return _Group(is_integer, is_symmetric is not False, read_count(weights, "num_bits"), block)


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    if "weight_scale_inv" in weight.parts:  # `quant_method: fp8` has the same codes
        raise Misfit("it has a weight_scale_inv, and the loader reads only a weight_scale")
    tables = _weight_settings(settings, _READ_FORMATS + _OTHER_FORMATS)
    groups, shape = list(map(_parse_group, tables)), _unpacked_shape(weight)
    weight.check_part("weight_g_idx", shape[1:])
    misfits = []
    for group in groups:  # the tensors show which group a weight is in
        try:
            _check_against_group(weight, shape, group)
            return shape
        except Misfit as misfit:
            misfits.append(misfit)
    if misfits:
        raise misfits[0]
    return shape


def _unpacked_shape(weight: QuantizedWeight) -> Shape:
    rows, columns = matrix_shape(weight)
    if not weight.name.endswith("_packed"):
        return rows, columns
    if weight.codes.dtype is U8:
        return rows, 2 * columns
    return _stated_shape(weight.require("weight_shape"))


def _stated_shape(node: Node) -> Shape:
    if node.shape != (2,) or node.dtype.floating:
        raise Misfit(f"a weight_shape is {node.dtype} {list(node.shape)}, and not two integers")
    return tuple(read_small(node).tolist())


def _check_against_group(weight: QuantizedWeight, shape: Shape, group: _Group) -> None:
    codes, (rows, columns) = weight.codes, shape
    scales = (ceil_div(rows, group.block[0]), ceil_div(columns, group.block[1]))
    weight.check_part("weight_scale", scales)
    if codes.dtype.name != "int32":
        weight.check_part("weight_zero_point", scales)
        return
    if codes.shape not in [(rows, n) for n in _packed_lengths(columns, group.bits, codes)]:
        raise Misfit(f"it is not {list(shape)} packed in {group.bits} bits")
    packed = [(n, scales[1]) for n in _packed_lengths(scales[0], group.bits, codes)]
    weight.check_part("weight_zero_point", *packed, scales)
    if not group.is_symmetric:
        weight.require("weight_zero_point")


def _packed_lengths(count: int, bits: int, words: Node) -> tuple[int, int]:
    """Where `bits` does not divide 32, a writer may or may not let a code span two words."""
    return word_count(count, bits, words), ceil_div(count, max(32 // bits, 1))


def _readable_groups(settings: Config) -> list[_Group]:
    require_one_of(settings, "transform_config", None, {})
    tables = _weight_settings(settings, _READ_FORMATS)
    for weights in tables:
        is_integer = weights.get("type", "int") == "int"
        require_one_of(weights, "num_bits", 4 if is_integer else 8)
        require_one_of(weights, "symmetric", None, True, *([False] if is_integer else []))
        require_one_of(weights, "actorder", None, False, "weight", "static")
        require_one_of(weights, "strategy", "tensor", "channel", "group", "block")
    return list(map(_parse_group, tables))


def _read(tensors: Stored, settings: Config) -> PlainWeights:
    groups = _readable_groups(settings)
    shapes: dict[tuple[str, Shape], Shape] = {}
    for key in [name for name in tensors if name.endswith(".weight_scale")]:
        name = key.removesuffix("_scale")
        if f"{name}_g_idx" in tensors:
            raise UnknownVariant(f"reordered groups ({name}_g_idx)")
        if is_packed := {f"{name}_packed", f"{name}_shape"} <= tensors.keys():
            words, stated = tensors.pop(f"{name}_packed"), tensors.pop(f"{name}_shape")
            # One shape is read for all weights that are alike, since a model may have 70,000.
            if (alike := (skeleton(name), words.shape)) not in shapes:
                shapes[alike] = _stated_shape(stated)
            codes = _unpack(f"{name}_packed", words, 1, shapes[alike])
        elif name in tensors and tensors[name].dtype.name in FLOAT8:
            codes = tensors.pop(name)
        else:
            continue
        scales, points = tensors.pop(key), tensors.pop(f"{name}_zero_point", None)
        possible = [g for g in groups if g.is_integer == is_packed and (g.is_symmetric or points)]
        kind = "int4" if is_packed else FLOAT8[codes.dtype.name]
        node = apply_scales(name, kind, [group.block for group in possible], codes, scales)
        if points and not all(group.is_symmetric for group in possible):
            zeros = _unpack(f"{name}_zero_point", points, 0, node.scales.shape)
            node = Scaled(BF16, node.shape, kind, node.block, codes, node.scales, zeros)
        yield name, node


def _unpack(name: str, words: Node, axis: int, shape: Shape) -> Node:
    fits = words.shape == block_counts(shape, (1, 8) if axis else (8, 1))
    if not fits or words.dtype.name != "int32":
        raise Misfit(
            f"{name} is {words.dtype} {list(words.shape)}, which is not {list(shape)} packed in "
            "4 bits"
        )
    return nibbles(words, axis, shape[axis])


def _quantize(name: str, weight: Node) -> Stored:
    codes, scales = quantized.quantize(weight, "channel")
    return {name: codes, f"{name}_scale": scales}


def _settings(unquantized: list[str]) -> dict[str, Any]:
    numbers = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "format": "float-quantized",
        "weights": numbers | {"strategy": "channel", "dynamic": False},
        "input_activations": numbers | {"strategy": "token", "dynamic": True},
    }
    # Engines ask about `experts.0.gate_proj`, even where the experts are one stacked tensor.
    experts = [rf"re:{re.escape(name)}\..*" for name in unquantized if name.endswith(".experts")]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"FP8_DYNAMIC": group},
        "ignore": unquantized + experts,
    }


SCHEME = Scheme(
    method="compressed-tensors",
    plain_shape=_plain_shape,
    read=_read,
    recipes={"fp8-channel": Recipe(_quantize, _settings)},
)
