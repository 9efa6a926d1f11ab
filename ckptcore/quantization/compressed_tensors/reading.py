"""Turns the weights of compressed-tensors into plain weights. The tensors show a weight's group."""

from dataclasses import replace

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import skeleton
from ckptcore.quantization.blocks import (
    FLOAT8,
    apply_scales,
    by_group_index,
    in_two_levels,
    matrix_shape,
)
from ckptcore.quantization.compressed_tensors.groups import REORDERED, Group, readable_groups
from ckptcore.quantization.compressed_tensors.layout import stated_shape
from ckptcore.quantization.scheme import (
    Misfit,
    PlainWeights,
    QuantizedWeight,
    Stored,
    take_weights,
)
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dequantized import Codes, Scaled, block_counts
from ckptcore.tensors.dtypes import E4M3, I32, U8
from ckptcore.tensors.node import Node
from ckptcore.tensors.unpacked import unpack

_PARTS = tuple(
    f"weight_{part}" for part in ("scale", "zero_point", "shape", "global_scale", "g_idx")
)
_MX_BLOCK = (1, 32)

_Shapes = dict[tuple[str, Shape], Shape]


def read(tensors: Stored, settings: Config) -> PlainWeights:
    groups, shapes = readable_groups(settings), _Shapes()
    for weight in take_weights(tensors, "weight_packed", _PARTS):
        is_integer = weight.codes.dtype is not U8
        own = [group for group in groups if (group.is_integer, group.bits) == (is_integer, 4)]
        kind: Codes = "int4" if is_integer else "float4"
        yield (
            weight.name.removesuffix("_packed"),
            _scaled(weight, kind, _codes(weight, shapes), own),
        )
    for weight in take_weights(tensors, "weight", _PARTS):
        if weight.codes.dtype.name not in FLOAT8:
            raise Misfit(f"{weight.name} is {weight.codes.dtype}, and yet has a weight_scale")
        own, kind = [group for group in groups if group.bits == 8], FLOAT8[weight.codes.dtype.name]
        yield weight.name, _scaled(weight, kind, weight.codes, own)


def _codes(weight: QuantizedWeight, shapes: _Shapes) -> Node:
    if weight.codes.dtype is U8:
        return unpack(weight.codes, 1, 2 * matrix_shape(weight)[1])
    if "weight_shape" not in weight.parts:
        raise Misfit(f"{weight.name} lacks its weight_shape")
    # One shape is read for all weights that are alike, since a model may have 70,000.
    if (alike := (skeleton(weight.name), weight.codes.shape)) not in shapes:
        shapes[alike] = stated_shape(weight.parts["weight_shape"])
    return _unpack_integers(weight.name, weight.codes, 1, shapes[alike])


def _scaled(weight: QuantizedWeight, kind: Codes, codes: Node, groups: list[Group]) -> Scaled:
    name, scales = weight.name.removesuffix("_packed"), weight.parts["weight_scale"]
    points, outer = weight.parts.get("weight_zero_point"), weight.parts.get("weight_global_scale")
    if scales.dtype is E4M3 and not outer:
        raise Misfit(f"{name} has fp8 scales, and lacks its weight_global_scale")
    scales = in_two_levels(name, scales, outer, divides=True) if outer else scales
    possible = [group for group in groups if group.is_symmetric or points]
    blocks = [group.block for group in possible]
    are_exponents = scales.dtype is U8 and kind != "int4" and _MX_BLOCK in blocks
    node = apply_scales(name, kind, blocks, codes, scales, are_exponents)
    if points and not all(group.is_symmetric for group in possible):
        node = replace(
            node, zeros=_unpack_integers(f"{name}_zero_point", points, 0, node.scales.shape)
        )
    if indices := weight.parts.get("weight_g_idx"):
        return by_group_index(name, node, indices, 1)
    if all(group.table["weights"].get("actorder") in REORDERED for group in possible):
        raise Misfit(f"{name} has reordered groups, and lacks its weight_g_idx")
    return node


def _unpack_integers(name: str, words: Node, axis: int, shape: Shape) -> Node:
    if words.shape != block_counts(shape, (1, 8) if axis else (8, 1)) or words.dtype is not I32:
        raise Misfit(
            f"{name} is {words.dtype} {list(words.shape)}, which is not {list(shape)} packed in "
            "4 bits"
        )
    return unpack(words, axis, shape[axis])
