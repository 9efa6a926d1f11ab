"""Checks the shapes of a weight's tensors against the groups of compressed-tensors."""

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import ceil_div, matrix_shape, read_small, word_count
from ckptcore.quantization.compressed_tensors.groups import Group, read_groups
from ckptcore.quantization.scheme import Misfit, QuantizedWeight
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import U8
from ckptcore.tensors.node import Node


def plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    if "weight_scale_inv" in weight.parts:  # `quant_method: fp8` has the same codes
        raise Misfit("it has a weight_scale_inv, and the loader reads only a weight_scale")
    groups, shape = read_groups(settings), _unpacked_shape(weight)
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
    return stated_shape(weight.require("weight_shape"))


def stated_shape(node: Node) -> Shape:
    if node.shape != (2,) or node.dtype.floating:
        raise Misfit(f"a weight_shape is {node.dtype} {list(node.shape)}, and not two integers")
    return tuple(read_small(node).tolist())


def _check_against_group(weight: QuantizedWeight, shape: Shape, group: Group) -> None:
    codes, (rows, columns) = weight.codes, shape
    scales = (ceil_div(rows, group.block[0]), ceil_div(columns, group.block[1]))
    weight.check_part("weight_scale", scales)
    if group.table["weights"]["strategy"] == "tensor_group":
        weight.require("weight_global_scale")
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
