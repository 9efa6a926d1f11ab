"""Assembles a whole tensor from the pieces that ranks saved, and lists a tensor's pieces."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from ckptcore.errors import IncompleteError, SourceError, some
from ckptcore.tensors.boxes import Box, Region, Shape, first_miscovered, with_item
from ckptcore.tensors.deferred import Deferred
from ckptcore.tensors.node import Fill, Node
from ckptcore.tensors.stored import Leaf, Leaves, files_of
from ckptcore.tensors.views import Replicated, Reshape, Tile, Tiled, reshape


def replicated(copies: Sequence[Node]) -> Node:
    first, *others = copies
    for other in others:
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            raise SourceError(f"its replicas disagree: {_describe(first)}, {_describe(other)}.")
    return Replicated(first.dtype, first.shape, first, tuple(others)) if others else first


def assemble(shape: Shape, pieces: Sequence[Tile]) -> Node:
    """Make the tensor that `pieces` cover exactly once. Pieces with the same box are replicas."""
    by_box: dict[tuple[Shape, Shape], list[Node]] = {}
    for start, node in pieces:
        if 0 not in node.shape:
            by_box.setdefault((start, node.shape), []).append(node)
    tiles = [(box[0], c[0] if len(c) == 1 else replicated(c)) for box, c in by_box.items()]
    for _, node in tiles:
        if node.dtype is not tiles[0][1].dtype:
            raise SourceError(f"its pieces disagree: {_describe(tiles[0][1])}, {_describe(node)}.")
    if not is_exact_cover(shape, tuple(by_box)):
        raise _coverage_error(shape, tiles)
    if len(tiles) == 1:
        return tiles[0][1]
    return Tiled.of(tiles[0][1].dtype, shape, tiles) if tiles else Fill(pieces[0][1].dtype, shape)


@lru_cache(32)  # a model's layers are all cut alike
def is_exact_cover(shape: Shape, pairs: tuple[tuple[Shape, Shape], ...]) -> bool:
    boxes = [Box(*pair) for pair in pairs]
    return all(box.fits(shape) for box in boxes) and not first_miscovered(shape, boxes)


def concatenate(nodes: Sequence[Node], axis: int = 0) -> Node:
    pieces, length, origin = [], 0, (0,) * len(nodes[0].shape)
    for node in nodes:
        pieces.append((with_item(origin, axis, length), node))
        length += node.shape[axis]
    return assemble(with_item(nodes[0].shape, axis, length), pieces)


def unflatten(pieces: Sequence[Node], shape: Shape) -> Node:
    """Make the tensor whose row-major elements the 1-d `pieces` hold, in order."""
    flat = concatenate(pieces)
    if flat.shape != (Box.whole(shape).numel,):
        raise SourceError(
            f"its flat pieces in {some(files_of(flat), 4)} have {flat.numel} elements, "
            f"which do not make the shape {list(shape)}."
        )
    return reshape(flat, shape)


def parts(node: Node, origin: Shape | None = None) -> Iterator[tuple[Region, Leaf]]:
    """Yield each stored, non-empty piece of a tensor with its region, replicas included."""
    origin = origin or (0,) * len(node.shape)
    match node:
        case Leaf() if node.numel:
            yield Region(Box(origin, node.shape)), node
        case Tiled():
            for start, tile in node.tiles:
                yield from parts(tile, Box(start, tile.shape).moved(origin).start)
        case Replicated():
            for copy in (node.inner, *node.copies):
                yield from parts(copy, origin)
        case Deferred():
            yield from parts(node.inner, origin)
        case Leaves():
            yield from parts(node.as_nodes(), origin)
        case Reshape():
            for (box, _), leaf in parts(node.inner):
                yield Region(Box(origin, node.shape), (box.start[0], box.stop[0])), leaf


def _describe(node: Node) -> str:
    return f"{node.dtype} {list(node.shape)} in {some(files_of(node), 2)}"


def _coverage_error(shape: Shape, tiles: Sequence[Tile]) -> SourceError:
    for start, node in tiles:
        if not Box(start, node.shape).fits(shape):
            return SourceError(f"{_describe(node)} at {list(start)} lies outside {list(shape)}.")
    fault = first_miscovered(shape, (Box(start, node.shape) for start, node in tiles))
    assert fault is not None
    point, count = fault
    spot = Box(point, (1,) * len(point))
    files = {
        url: None
        for start, node in tiles
        if not count or spot.overlap(Box(start, node.shape))
        for url in files_of(node)
    }
    if count:
        return SourceError(f"its shards in {some(files, 4)} overlap at index {list(point)}.")
    return IncompleteError(
        f"its shards leave a hole at index {list(point)} of {list(shape)}. The others are in "
        f"{some(files, 4) or 'no file'}; a rank's file is probably missing."
    )
