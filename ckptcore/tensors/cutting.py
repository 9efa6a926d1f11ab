"""Parts of recipes. A part keeps only the pieces it needs, so plans stay small."""

from dataclasses import replace
from math import prod

from ckptcore.tensors.boxes import Box, Region, Shape, covering_range
from ckptcore.tensors.compute import Compute
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.views import Replicated, Reshape, Shuffle, Tiled, Transpose, Window


def empty(node: Node, shape: Shape) -> Node:
    return Tiled(node.dtype, shape, (), 0, 0)


def reshape(node: Node, shape: Shape) -> Node:
    if isinstance(node, Reshape):
        node = node.inner
    return node if node.shape == shape else Reshape(node.dtype, shape, node)


def transpose(node: Node) -> Node:
    return Transpose(node.dtype, node.shape[::-1], node)


def cut(node: Node, region: Region) -> Node:
    block = crop(node, region.box)
    return flat_range(block, *region.flat) if region.flat else block


def flat_range(node: Node, start: int, stop: int) -> Node:
    return crop(reshape(node, (node.numel,)), Box.span(start, stop))


def crop(node: Node, box: Box) -> Node:
    if box.shape == node.shape:
        return node
    if not box.numel:
        return empty(node, box.shape)
    match node:
        case Stored():
            return node.view(box)
        case Tiled():
            tiles = [(at.start, crop(tile, part)) for tile, part, at in node.meeting(box)]
            return tiles[0][1] if len(tiles) == 1 else Tiled.of(node.dtype, box.shape, tiles)
        case Replicated():
            copies = tuple(crop(copy, box) for copy in node.copies)
            return Replicated(node.dtype, box.shape, crop(node.inner, box), copies)
        case Window():
            return crop(node.inner, box.moved(node.start))
        case Compute():
            terms = tuple((weight, crop(term, box)) for weight, term in node.terms)
            return replace(node, shape=box.shape, terms=terms)
        case Reshape():
            return _crop_reshape(node, box)
        case Shuffle():
            return _crop_shuffle(node, box)
    return _window(node, box)


def _window(node: Node, box: Box) -> Node:
    return node if box.shape == node.shape else Window(node.dtype, box.shape, node, box.start)


def _crop_reshape(node: Reshape, box: Box) -> Node:
    """Keep the inner rows that the box's own rows reach."""
    rows = Box.whole(node.shape).along(0, box.start[0], box.shape[0])
    start, stop = covering_range(node.shape, rows)
    width = prod(node.inner.shape[1:])
    first, last = start // width, -(-stop // width)
    kept = crop(node.inner, Box.whole(node.inner.shape).along(0, first, last - first))
    flat = _window(reshape(kept, (kept.numel,)), Box((start - first * width,), (stop - start,)))
    return _window(reshape(flat, rows.shape), box.seen_from(rows.start))


def _crop_shuffle(node: Shuffle, box: Box) -> Node:
    """Keep whole groups of rows."""
    group = len(node.order)
    first, last = box.start[0] // group * group, -(-box.stop[0] // group) * group
    groups = box.along(0, first, last - first)
    kept = replace(node, shape=groups.shape, inner=crop(node.inner, groups))
    return _window(kept, box.seen_from(groups.start))
