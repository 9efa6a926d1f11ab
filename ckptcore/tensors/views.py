"""Nodes that arrange other nodes' elements without changing them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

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
from ckptcore.tensors.node import Node, immutable
from ckptcore.tensors.reader import Array, Reader, scratch

Tile = tuple[Shape, Node]  # where it starts, and what is there


@immutable
class Tiled(Node):
    """Disjoint tiles that cover the tensor, sorted along `axis` so that a box finds its own."""

    tiles: tuple[Tile, ...]
    axis: int
    longest: int  # of the tiles, along `axis`

    @staticmethod
    def of(dtype: DType, shape: Shape, tiles: Iterable[Tile]) -> "Tiled":
        listed = list(tiles)
        axis = max(range(len(shape)), key=lambda a: len({start[a] for start, _ in listed}))
        listed.sort(key=lambda tile: (tile[0][axis], tile[0]))
        longest = max((node.shape[axis] for _, node in listed), default=0)
        return Tiled(dtype, shape, tuple(listed), axis, longest)

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(node for _, node in self.tiles)

    def meeting(self, box: Box) -> Iterator[tuple[Node, Box, Box]]:
        """Each tile that meets `box`, with their overlap as the tile and as the box see it."""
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


@immutable
class View(Node):
    inner: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner,)


@immutable
class Replicated(View):
    """`inner`, of which other ranks hold `copies`. Only dedup reads those."""

    copies: tuple[Node, ...]

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read(box, out, reader)


@immutable
class Window(View):
    """The box of `inner` that begins at `start`."""

    start: Shape

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read(box.moved(self.start), out, reader)


@immutable
class Reshape(View):
    """The elements of `inner` in row-major order, under another shape."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        start, stop = covering_range(self.shape, box)
        if stop - start == box.numel and out.flags.c_contiguous:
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


@immutable
class Transpose(View):
    """`inner` with its dims reversed."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read(Box(box.start[::-1], box.shape[::-1]), out.T, reader)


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
