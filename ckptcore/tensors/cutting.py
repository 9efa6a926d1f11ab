"""Slices, transposes and stacks nodes, as torch does with tensors."""

from collections.abc import Sequence

from ckptcore.tensors.assembly import concatenate
from ckptcore.tensors.boxes import Box, Region, with_item
from ckptcore.tensors.node import Node
from ckptcore.tensors.views import Permute, reshape


def transpose(node: Node, a: int = 0, b: int = 1) -> Node:
    """As `torch.transpose`, for dims from 0."""
    dims = tuple(range(len(node.shape)))
    order = with_item(with_item(dims, a, b), b, a)
    if isinstance(node, Permute) and node.order == order:
        return node.inner
    return Permute(node.dtype, tuple(node.shape[dim] for dim in order), node, order)


def narrow(node: Node, dim: int, start: int, length: int) -> Node:
    """As `torch.narrow`."""
    return node.crop(Box.whole(node.shape).along(dim, start, length))


def cut(node: Node, region: Region) -> Node:
    block = node.crop(region.box)
    return flat_range(block, *region.flat) if region.flat else block


def flat_range(node: Node, start: int, stop: int) -> Node:
    return reshape(node, (node.numel,)).crop(Box.span(start, stop))


def stack(nodes: Sequence[Node]) -> Node:
    return concatenate([reshape(node, (1, *node.shape)) for node in nodes])


def unstack(node: Node) -> list[Node]:
    return [reshape(narrow(node, 0, i, 1), node.shape[1:]) for i in range(node.shape[0])]
