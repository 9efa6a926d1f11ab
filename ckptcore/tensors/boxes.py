"""Index arithmetic: boxes in a tensor, and how they cut and cover it. No IO."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from operator import add, floordiv, sub
from types import EllipsisType
from typing import Any, NamedTuple

from ckptcore.errors import Unsupported

Shape = tuple[int, ...]

MAX_DIMS = 16  # real tensors have at most 6, and a coverage check costs 2^dims per box


def as_shape(sizes: Any) -> Shape:
    """Validate sizes, offsets or strides that come from a file."""
    if len(sizes) > MAX_DIMS:
        raise Unsupported(f"{len(sizes)} dimensions are past the limit of {MAX_DIMS}")
    shape = tuple(sizes)
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**62:
            raise ValueError("sizes and offsets must be whole numbers from 0")
    return shape


def with_item(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


@lru_cache(1024)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @staticmethod
    def span(start: int, stop: int) -> "Box":
        return Box((start,), (stop - start,))

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def stop(self) -> Shape:
        return tuple(map(add, self.start, self.shape))

    @property
    def slices(self) -> tuple[slice | EllipsisType, ...]:
        """An index that gives a view, also of a 0-d array."""
        return (*map(slice, self.start, self.stop), ...)

    def along(self, axis: int, start: int, length: int) -> "Box":
        return Box(with_item(self.start, axis, start), with_item(self.shape, axis, length))

    def halves(self, axis: int) -> tuple["Box", "Box"]:
        start, half = self.start[axis], self.shape[axis] // 2
        return self.along(axis, start, half), self.along(
            axis, start + half, self.shape[axis] - half
        )

    def moved(self, by: Shape) -> "Box":
        return Box(tuple(map(add, self.start, by)), self.shape)

    def seen_from(self, origin: Shape) -> "Box":
        return Box(tuple(map(sub, self.start, origin)), self.shape)

    def permuted(self, order: Shape) -> "Box":
        return Box(tuple(self.start[a] for a in order), tuple(self.shape[a] for a in order))

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        shape = tuple(map(sub, map(min, self.stop, other.stop), start))
        return Box(start, shape) if not shape or min(shape) > 0 else None

    def fits(self, shape: Shape) -> bool:
        return len(self.start) == len(self.shape) == len(shape) and all(
            stop <= size for stop, size in zip(self.stop, shape, strict=True)
        )


class Region(NamedTuple):
    """What one rank holds of a tensor: a box, or a row-major range of that box (ZeRO)."""

    box: Box
    flat: tuple[int, int] | None = None

    @property
    def shape(self) -> Shape:
        return (self.flat[1] - self.flat[0],) if self.flat else self.box.shape


def chunk(length: int, count: int, index: int) -> tuple[int, int]:
    """The start and length of a piece as `torch.chunk` cuts it. The last pieces may be short."""
    size = -(-length // count)
    start = min(index * size, length)
    return start, min(size, length - start)


def grid(shape: Shape, dims: Sequence[int], parts: Sequence[int]) -> list[Box]:
    """The blocks of `shape` cut into `parts` along `dims`, the last dim counting fastest."""
    boxes = [Box.whole(shape)]
    for dim, count in zip(dims, parts, strict=True):
        boxes = [b.along(dim, *chunk(shape[dim], count, i)) for b in boxes for i in range(count)]
    return boxes


def range_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up the row-major elements `start` to `stop`, in order."""
    if not shape and start < stop:
        yield Box((), ())
        return
    strides = row_major_strides(shape)
    while start < stop:
        index = tuple([start // step % shape[axis] for axis, step in enumerate(strides)])
        axis = 0  # the outermost one along which whole rows can be taken
        while start % strides[axis] or strides[axis] > stop - start:
            axis += 1
        count = min(shape[axis] - index[axis], (stop - start) // strides[axis])
        yield Box(index, (1,) * axis + (count,) + shape[axis + 1 :])
        start += count * strides[axis]


def slab_boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """All of `shape` in row-major order, as boxes of at most `limit` elements."""
    total = prod(shape)
    row = next((step for step in row_major_strides(shape) if 0 < step <= limit), 1)
    step = limit // row * row  # whole rows where they fit, which makes fewer boxes
    for start in range(0, total, step):
        yield from range_boxes(shape, start, min(start + step, total))


def blocks_of(box: Box, block: Shape) -> Box:
    """The blocks of a grid that a box meets."""
    first = tuple(map(floordiv, box.start, block))
    stop = [-(-at // size) for at, size in zip(box.stop, block, strict=True)]
    return Box(first, tuple(map(sub, stop, first)))


def elements_of(blocks: Box, block: Shape, shape: Shape) -> Box:
    """The elements of a tensor of `shape` that lie in some blocks of a grid."""
    first = tuple(at * size for at, size in zip(blocks.start, block, strict=True))
    stop = (min(at * size, end) for at, size, end in zip(blocks.stop, block, shape, strict=True))
    return Box(first, tuple(map(sub, stop, first)))


def covering_range(shape: Shape, box: Box) -> tuple[int, int]:
    """The row-major elements from the first of a non-empty box to just past its last."""
    return reach(box, row_major_strides(shape))


def reach(box: Box, strides: Shape) -> tuple[int, int]:
    """The offset of a non-empty box's first element, and the offset just past its last one."""
    first = span = 0
    for at, size, step in zip(box.start, box.shape, strides, strict=True):
        first += at * step
        span += (size - 1) * step
    return first, first + span + 1


def first_miscovered(shape: Shape, boxes: Iterable[Box]) -> tuple[Shape, int] | None:
    """The first element that non-empty `boxes` do not cover exactly once, and its coverage.

    Each box adds +1 and -1 at alternate corners, like a summed-area table in reverse. An exact
    tiling cancels everywhere but at the origin, so the check is linear in the number of boxes.
    """
    if 0 in shape:
        return None
    corners = Counter({(0,) * len(shape): -1})
    for box in boxes:
        edges = [
            ((a, 1),) if a + n == size else ((a, 1), (a + n, -1))
            for a, n, size in zip(box.start, box.shape, shape, strict=True)
        ]
        for corner in product(*edges):
            corners[tuple(at for at, _ in corner)] += prod(sign for _, sign in corner)
    point = min((corner for corner, count in corners.items() if count), default=None)
    return None if point is None else (point, 1 + corners[point])
