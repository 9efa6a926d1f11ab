"""Which boxes of a DTensor a rank holds, from its placements on a device mesh. No IO."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from ckptcore.errors import SourceError
from ckptcore.tensors.boxes import Box, Shape, chunk

Runs = list[tuple[int, int]]  # the indices that a rank holds along one dim: starts and lengths


class MeshPlacement(NamedTuple):
    """A placement, by the name of its class."""

    kind: str
    dim: int = 0
    split_factor: int = 1


class Local(NamedTuple):
    shape: Shape
    boxes: list[tuple[Box, Shape]]  # each box of the local tensor, and its start in the whole one


def local_part(
    shape: Shape,
    placements: Sequence[MeshPlacement],
    mesh: Shape,
    coordinate: Shape,
    orders: Sequence[tuple[int, Shape]] = (),
) -> Local:
    """Find what the rank at `coordinate` holds of a tensor of `shape`.

    Mesh axes cut a dim from left to right, unless `orders` gives that dim another order.
    """
    cuts: list[list[tuple[int, int]]] = [[] for _ in shape]  # per dim: mesh axis, split factor
    for axis, (kind, dim, factor) in enumerate(placements):
        if kind in ("Shard", "_StridedShard"):
            cuts[dim].append((axis, factor))
        elif kind != "Replicate":
            raise SourceError(f"it is {kind} over its mesh, so no rank holds its values.")
    for dim, axes in orders:
        if all(factor == 1 for _, factor in cuts[dim]):
            cuts[dim] = [(axis, 1) for axis in axes]
    held = []
    for length, dim_cuts in zip(shape, cuts, strict=True):
        runs: Runs = [(0, length)] if length else []
        for axis, factor in _as_plain_order(dim_cuts, mesh) or dim_cuts:
            runs = _shard(runs, factor, mesh[axis], coordinate[axis])
        held.append(runs)
    return _as_boxes(held)


def _as_boxes(held: list[Runs]) -> Local:
    shape = tuple(sum(length for _, length in runs) for runs in held)
    boxes: list[tuple[Box, Shape]] = [(Box.whole(shape), ())]
    for axis, runs in enumerate(held):
        positions = list(accumulate((length for _, length in runs), initial=0))
        boxes = [
            (box.along(axis, position, length), (*start, first))
            for box, start in boxes
            for position, (first, length) in zip(positions, runs, strict=False)
        ]
    return Local(shape, boxes)


def _as_plain_order(cuts: list[tuple[int, int]], mesh: Shape) -> list[tuple[int, int]] | None:
    """Rewrite strided cuts as plain cuts in another order, or return None if there is none.

    A split factor that equals the size of later axes means only that those axes cut first.
    """
    order: list[int] = []
    for axis, factor in reversed(cuts):
        before = [prod(mesh[a] for a in order[:count]) for count in range(len(order) + 1)]
        if factor not in before:
            return None
        order.insert(before.index(factor), axis)
    return [(axis, 1) for axis in order]


def _shard(runs: Runs, factor: int, count: int, index: int) -> Runs:
    """Cut into `factor` parts, and keep piece `index` of `count` of each."""
    total, kept = sum(length for _, length in runs), []
    if not 1 <= factor <= 2**16:
        raise ValueError(f"the split factor {factor} cannot be")
    for part in range(factor):
        part_start, part_length = chunk(total, factor, part)
        low, size = chunk(part_length, count, index)
        position, wanted = 0, Box((part_start + low,), (size,))
        for start, length in runs:
            if common := wanted.overlap(Box((position,), (length,))):
                kept.append((start + common.start[0] - position, common.shape[0]))
            position += length
    return kept
