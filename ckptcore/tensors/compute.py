"""Nodes that do arithmetic on other nodes. They compute in fp32, and round once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckptcore.tensors import floats
from ckptcore.tensors.boxes import Box, slab_boxes
from ckptcore.tensors.dtypes import F32, F64, DType
from ckptcore.tensors.node import Cast, Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, scratch

Term = tuple[float, Node]


@immutable
class Compute(Node):
    """The weighted sum of `terms` over `divisor`, plus `offset`, rounded to `dtype`.

    One term makes a cast.
    """

    terms: tuple[Term, ...]
    divisor: float = 1.0
    offset: float = 0.0

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(node for _, node in self.terms)

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        if self._is_cast:
            self._read_cast(box, out, reader)
            return
        working = np.float64 if self.dtype is F64 else np.float32
        # Several fp32 arrays of a part's size are alive at once, and should fit the CPU's cache.
        for part in slab_boxes(box.shape, reader.slab // 16):
            with scratch(part.shape, working) as total, np.errstate(all="ignore"):
                self._sum(part.moved(box.start), total, reader)
                floats.narrow(total, self.dtype, out[part.slices])

    @property
    def _is_cast(self) -> bool:
        return len(self.terms) == 1 and (self.terms[0][0], self.divisor, self.offset) == (1, 1, 0)

    def _read_cast(self, box: Box, out: Array, reader: Reader) -> None:
        source = self.terms[0][1]
        for part in slab_boxes(box.shape, reader.slab // source.dtype.size):
            with scratch(part.shape, source.dtype.carrier) as raw:
                source.read(part.moved(box.start), raw, reader)
                floats.cast(raw, source.dtype, self.dtype, out[part.slices])

    def _crop(self, box: Box) -> Node:
        terms = tuple((weight, term.crop(box)) for weight, term in self.terms)
        return replace(self, shape=box.shape, terms=terms)

    def recast(self, dtype: DType, cast: Cast) -> Node:
        return replace(self, dtype=dtype)

    def _fields(self) -> tuple[Any, ...]:
        return [(weight, term.encode()) for weight, term in self.terms], self.divisor, self.offset

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        terms, *numbers = fields
        return tuple((weight, decode(term)) for weight, term in terms), *numbers

    def _sum(self, box: Box, total: Array, reader: Reader) -> None:
        (weight, node), *others = self.terms
        read_numbers(node, box, total, reader)
        if weight != 1:
            total *= weight
        for weight, node in others:
            with scratch(box.shape, total.dtype) as term:
                read_numbers(node, box, term, reader)
                if weight != 1:
                    term *= weight
                total += term
        if self.divisor != 1:
            total /= self.divisor
        if self.offset:
            total += self.offset


@immutable
class Product(Node):
    """The fp32 matrix product of a tall `left` and a wide `right`, as in LoRA."""

    left: Node
    right: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return self.left, self.right

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        rank = self.left.shape[1]
        rows, columns = box.along(1, 0, rank), box.along(0, 0, rank)
        with scratch(rows.shape, np.float32) as left, scratch(columns.shape, np.float32) as right:
            read_numbers(self.left, rows, left, reader)
            read_numbers(self.right, columns, right, reader)
            # BLAS sums in an order that depends on the box. In fp64 that does not reach fp32's
            # last bit in practice, so the output does not depend on the buffer size.
            out.view(np.float32)[...] = left.astype(np.float64) @ right.astype(np.float64)

    def extents(self, box: Box) -> Iterator[Extent]:
        rank = self.left.shape[1]
        yield from self.left.extents(box.along(1, 0, rank))
        yield from self.right.extents(box.along(0, 0, rank))


@immutable
class Rescaled(Node):
    """The fp32 matrix `rows` with each row scaled to its length in `lengths`, as in DoRA."""

    rows: Node
    lengths: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return self.rows, self.lengths

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        width = self.shape[1]
        step = max(1, reader.slab // 16 // width)
        for first in range(0, box.shape[0], step):
            count, top = min(step, box.shape[0] - first), box.start[0] + first
            with (
                scratch((count, width), np.float64) as rows,
                scratch((count,), np.float64) as wanted,
            ):
                read_numbers(self.rows, Box((top, 0), rows.shape), rows, reader)
                read_numbers(self.lengths, Box((top,), (count,)), wanted, reader)
                factors = wanted / np.sqrt(np.square(rows).sum(axis=1))
                part = rows[:, box.slices[1]] * factors[:, None]
                out.view(np.float32)[first : first + count] = part

    def extents(self, box: Box) -> Iterator[Extent]:
        yield from self.rows.extents(box.along(1, 0, self.shape[1]))
        yield from self.lengths.extents(Box(box.start[:1], box.shape[:1]))


def read_numbers(node: Node, box: Box, out: Array, reader: Reader) -> None:
    """Read a box of a floating tensor into a float32 or float64 array."""
    if node.dtype.size == out.itemsize:
        node.read(box, out.view(node.dtype.carrier), reader)
        return
    with scratch(box.shape, node.dtype.carrier) as raw:
        node.read(box, raw, reader)
        floats.widen(raw, node.dtype, out)


def read_scalar(node: Node) -> Any:
    """The value of a tensor of one element."""
    box = Box.whole(node.shape)
    if can_compute(node):
        read_numbers(node, box, out := np.empty(node.shape, np.float64), Reader())
    else:
        node.read(box, out := np.empty(node.shape, node.dtype.carrier), Reader())
    return out.item()


def can_compute(node: Node) -> bool:
    """Whether arithmetic on a node is allowed. It is not for fp8, which needs its scale."""
    return node.dtype.floating and node.dtype.size > 1


def cast(node: Node, dtype: DType) -> Node:
    """Cast `node` to `dtype`. A computed node is rounded straight to `dtype`, and never twice."""
    if node.dtype is dtype:
        return node
    return node.recast(dtype, cast) or Compute(dtype, node.shape, ((1.0, node),))


def weighted_sum(terms: Iterable[Term], divisor: float = 1.0) -> Node:
    """Add `terms`, in the dtype of the first. A term that is itself a sum is not rounded first."""
    listed = list(terms)
    first = listed[0][1]
    working = F64 if first.dtype is F64 else F32
    exact = tuple((weight, node.recast(working, cast) or node) for weight, node in listed)
    return Compute(first.dtype, first.shape, exact, divisor)
