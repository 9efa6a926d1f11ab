"""What several schemes share: codes in blocks with one scale each, and codes packed into words."""

from dataclasses import replace

import numpy as np

from ckptcore.errors import some
from ckptcore.quantization.scheme import Misfit, QuantizedWeight, UnknownVariant, squeeze
from ckptcore.tensors.boxes import Box, Shape, with_item
from ckptcore.tensors.compute import can_compute
from ckptcore.tensors.dequantized import Codes, Scaled, TwoLevel, block_counts
from ckptcore.tensors.dtypes import BF16, E4M3, E8M0, F32, I32, I64
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.scratch import Array
from ckptcore.tensors.unpacked import gather
from ckptcore.tensors.views import reshape

FLOAT8: dict[str, Codes] = {"float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2"}


def apply_scales(
    name: str,
    kind: Codes,
    blocks: list[Shape],
    codes: Node,
    scales: Node,
    are_exponents: bool = False,
) -> Scaled:
    """The plain weight. Exactly one of the config's `blocks` must give the scales' shape."""
    if not (can_compute(scales) or are_exponents or scales.dtype is E8M0):
        raise UnknownVariant(f"scales of {scales.dtype} ({name})")
    shape = codes.shape
    possible = {tuple(map(min, b, shape)) for b in blocks if len(b) == len(shape) and codes.numel}
    fitting = [b for b in possible if squeeze(block_counts(shape, b)) == squeeze(scales.shape)]
    if len(fitting) != 1:
        raise Misfit(
            f"{name} is {list(shape)} and has {list(scales.shape)} scales, but config.json gives "
            f"it blocks of {some(str(list(b)) for b in possible) or 'no size'}, or zero points "
            "that it lacks"
        )
    scales = reshape(scales, block_counts(shape, fitting[0]))
    return Scaled(BF16, shape, kind, fitting[0], codes, scales)


def in_two_levels(name: str, scales: Node, outer: Node, divides: bool) -> Node:
    """NVFP4's scales: one in fp8 for each block, and one number for the whole weight."""
    if scales.dtype is not E4M3 or outer.numel != 1 or not can_compute(outer):
        raise Misfit(f"{name} does not have fp8 scales and one global scale")
    return TwoLevel(F32, scales.shape, scales, reshape(outer, (1,)), divides)


def by_group_index(name: str, node: Scaled, indices: Node, axis: int) -> Scaled:
    """The weight in which `indices` says to which group each element along `axis` belongs."""
    if indices.shape != (node.shape[axis],) or indices.dtype not in (I32, I64):
        raise Misfit(f"the g_idx of {name} does not have an integer for each input")
    zeros = node.zeros and gather(node.zeros, indices, axis)
    block = with_item(node.block, axis, 1)
    return replace(node, block=block, scales=gather(node.scales, indices, axis), zeros=zeros)


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def word_count(codes: int, bits: int, words: Node) -> int:
    """How many elements of the tensor `words` hold this many codes of `bits` bits."""
    return ceil_div(codes * bits, 8 * words.dtype.size)


def matrix_shape(weight: QuantizedWeight) -> tuple[int, int]:
    """The shape of the stored codes, for a layout that is known only for matrices."""
    if len(shape := weight.codes.shape) != 2:
        raise UnknownVariant(f"codes of {len(shape)} dims ({weight.name})")
    return shape[0], shape[1]


def read_small(node: Node) -> Array:
    """The values of a tensor that only describes a weight, such as the weight's shape."""
    if node.nbytes > 2**16:
        raise Misfit(f"its description has {node.nbytes} bytes")
    node.read(Box.whole(node.shape), out := np.empty(node.shape, node.dtype.carrier), Reader())
    return out
