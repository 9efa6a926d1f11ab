"""Nodes that arrange other nodes' elements without changing them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ckptcore.tensors.boxes import (
    Box,
    Shape,
    covering_range,
    range_boxes,
    row_major_strides,
    with_item,
)
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Cast, Decode, Node, View, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, scratch
from ckptcore.tensors.transposing import first_loaded, inverse

Tile = tuple[Shape, Node]  # where it starts, and what is there

_MOST_ABREAST = 8  # tiles at one place of the axis, which a search has to try one by one


@immutable
class Tiled(Node):
    """Disjoint tiles that cover the tensor, sorted along `axis` so that a box finds its own.

    A grid that is cut finely on several axes, such as layers of experts, is nested per axis.
    """

    tiles: tuple[Tile, ...]
    axis: int
    longest: int  # of the tiles, along `axis`

    @staticmethod
    def of(dtype: DType, shape: Shape, tiles: Iterable[Tile]) -> "Tiled":
        listed = list(tiles)
        places = [len({start[axis] for start, _ in listed}) for axis in range(len(shape))]
        axis = places.index(max(places))
        if len(listed) > _MOST_ABREAST * places[axis]:
            leading = next(a for a, count in enumerate(places) if count > 1)
            if layers := _layers(dtype, shape, listed, leading):
                listed, axis = layers, leading
        listed.sort(key=lambda tile: (tile[0][axis], tile[0]))
        longest = max(node.shape[axis] for _, node in listed)
        return Tiled(dtype, shape, tuple(listed), axis, longest)

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(node for _, node in self.tiles)

    def meeting(self, box: Box) -> Iterator[tuple[Node, Box, Box]]:
        """Yield each tile that meets `box`, with the overlap relative to the tile and the box."""
        first, last = (
            bisect_left(self.tiles, at, key=lambda tile: tile[0][self.axis])
            for at in (box.start[self.axis] - self.longest + 1, box.stop[self.axis])
        )
        for start, node in self.tiles[first:last]:
            if common := box.overlap(Box(start, node.shape)):
                yield node, common.seen_from(start), common.seen_from(box.start)

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        for node, in_tile, in_box in self.meeting(box):
            node.read(in_tile, out[in_box.slices], reader)

    def extents(self, box: Box) -> Iterator[Extent]:
        for node, in_tile, _ in self.meeting(box):
            yield from node.extents(in_tile)

    def _crop(self, box: Box) -> Node:
        tiles = [(at.start, tile.crop(part)) for tile, part, at in self.meeting(box)]
        return tiles[0][1] if len(tiles) == 1 else Tiled.of(self.dtype, box.shape, tiles)

    def recast(self, dtype: DType, cast: Cast) -> Node | None:
        if all(node.recast(dtype, cast) is None for _, node in self.tiles):
            return None
        return replace(self, dtype=dtype, tiles=tuple((at, cast(n, dtype)) for at, n in self.tiles))

    def _fields(self) -> tuple[Any, ...]:
        return [(at, tile.encode()) for at, tile in self.tiles], self.axis, self.longest

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        tiles, axis, longest = fields
        return tuple((tuple(at), decode(tile)) for at, tile in tiles), axis, longest


def _layers(dtype: DType, shape: Shape, tiles: list[Tile], axis: int) -> list[Tile]:
    """Nest the tiles that share a range of `axis` in one tile. Empty if the ranges overlap."""
    by_range: dict[tuple[int, int], list[Tile]] = {}
    for start, node in tiles:
        inside = with_item(start, axis, 0), node
        by_range.setdefault((start[axis], node.shape[axis]), []).append(inside)
    if sum(length for _, length in by_range) != shape[axis]:
        return []
    origin = (0,) * len(shape)
    return [
        (with_item(origin, axis, first), Tiled.of(dtype, with_item(shape, axis, length), inside))
        for (first, length), inside in by_range.items()
    ]


@immutable
class Replicated(View):
    """The tensor `inner`, of which other ranks hold `copies`. Only dedup reads the copies."""

    copies: tuple[Node, ...]

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read(box, out, reader)

    def _crop(self, box: Box) -> Node:
        copies = tuple(copy.crop(box) for copy in self.copies)
        return Replicated(self.dtype, box.shape, self.inner.crop(box), copies)

    def recast(self, dtype: DType, cast: Cast) -> None:
        return None

    def encode(self) -> list[Any]:
        """Encode `inner` alone, since dedup compares the copies before any file is written."""
        return self.inner.encode()


@immutable
class Reshape(View):
    """The elements of `inner` in row-major order, under another shape."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        start, stop = covering_range(self.shape, box)
        if inner := self._inner_box(box):
            self.inner.read(inner, out.reshape(inner.shape), reader)  # a view, since no dim moves
        elif stop - start == box.numel and out.flags.c_contiguous:
            self._read_range(start, stop, out.reshape(-1), reader)
        elif (stop - start) * out.itemsize <= reader.slab:
            with scratch((stop - start,), out.dtype) as flat:
                self._read_range(start, stop, flat, reader)
                strides = [step * out.itemsize for step in row_major_strides(self.shape)]
                out[...] = np.ndarray(box.shape, out.dtype, flat, 0, strides)
        else:
            axis = next(a for a, size in enumerate(box.shape) if size > 1)
            for part in box.halves(axis):
                self.read(part, out[part.seen_from(box.start).slices], reader)

    def _read_range(self, start: int, stop: int, flat: Array, reader: Reader) -> None:
        done = 0
        for box in range_boxes(self.inner.shape, start, stop):
            self.inner.read(box, flat[done : done + box.numel].reshape(box.shape), reader)
            done += box.numel

    def extents(self, box: Box) -> Iterator[Extent]:
        inner = self._inner_box(box)
        parts = range_boxes(self.inner.shape, *covering_range(self.shape, box))
        for part in [inner] if inner else parts:
            yield from self.inner.extents(part)

    def _inner_box(self, box: Box) -> Box | None:
        """The same box in `inner`, if the two shapes differ only in leading dims of size 1."""
        extra = len(self.shape) - len(self.inner.shape)
        if extra > 0 and self.shape[extra:] == self.inner.shape:
            return Box(box.start[extra:], box.shape[extra:])
        if extra < 0 and self.inner.shape[-extra:] == self.shape:
            return Box((0,) * -extra + box.start, (1,) * -extra + box.shape)
        return None

    def _crop(self, box: Box) -> Node:
        """Keep only the rows of `inner` that the box reaches, or the box itself if that exists."""
        if inner := self._inner_box(box):
            return reshape(self.inner.crop(inner), box.shape)
        rows = Box.whole(self.shape).along(0, box.start[0], box.shape[0])
        start, stop = covering_range(self.shape, rows)
        width = prod(self.inner.shape[1:])
        first, last = start // width, -(-stop // width)
        kept = self.inner.crop(Box.whole(self.inner.shape).along(0, first, last - first))
        flat = reshape(kept, (kept.numel,)).window(Box((start - first * width,), (stop - start,)))
        return reshape(flat, rows.shape).window(box.seen_from(rows.start))


def without_reshape(node: Node) -> Node:
    return node.inner if isinstance(node, Reshape) else node


def reshape(node: Node, shape: Shape) -> Node:
    node = without_reshape(node)
    return node if node.shape == shape else Reshape(node.dtype, shape, node)


@immutable
class Permute(View):
    """`inner` with its dims reordered, as by `torch.permute(inner, order)`."""

    order: Shape

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        def read_inner(part: Box, into: Array) -> None:
            self.inner.read(part, into, reader)

        reader.transposer.read((reader.tensor, self), read_inner, self.shape, self.order, box, out)

    def extents(self, box: Box) -> Iterator[Extent]:
        if loaded := first_loaded(self.shape, self.order, box):
            yield from self.inner.extents(loaded)

    def _crop(self, box: Box) -> Node:
        inner = self.inner.crop(box.permuted(inverse(self.order)))
        return replace(self, shape=box.shape, inner=inner)

    def _fields(self) -> tuple[Any, ...]:
        return self.inner.encode(), self.order


@immutable
class Shuffle(View):
    """Rows reordered within each group of `len(order)`: row `i` is the inner row `order[i]`."""

    order: tuple[int, ...]

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        group, first, stop = len(self.order), box.start[0], box.stop[0]
        for base in range(first - first % group, stop, group):
            low, high = max(first, base), min(stop, base + group)
            rows = np.array(self.order[low - base : high - base])
            least, count = int(rows.min()), int(rows.max() - rows.min()) + 1
            with scratch(with_item(box.shape, 0, count), out.dtype) as held:
                self.inner.read(box.along(0, base + least, count), held, reader)
                # "clip" only spares numpy a buffer: the indices are in range.
                np.take(held, rows - least, 0, out[low - first : high - first], "clip")

    def extents(self, box: Box) -> Iterator[Extent]:
        return self.inner.extents(self._whole_groups(box))

    def _whole_groups(self, box: Box) -> Box:
        group = len(self.order)
        first, last = box.start[0] // group * group, -(-box.stop[0] // group) * group
        return box.along(0, first, last - first)

    def _crop(self, box: Box) -> Node:
        groups = self._whole_groups(box)
        kept = replace(self, shape=groups.shape, inner=self.inner.crop(groups))
        return kept.window(box.seen_from(groups.start))

    def _fields(self) -> tuple[Any, ...]:
        return self.inner.encode(), self.order


def shuffle(node: Node, order: tuple[int, ...]) -> Node:
    if isinstance(node, Shuffle) and node.order == inverse(order):
        return node.inner
    return Shuffle(node.dtype, node.shape, node, order)
