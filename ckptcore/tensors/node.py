"""The interface of every recipe, and the few nodes that need no other."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeVar, dataclass_transform

from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array

T = TypeVar("T")
Decode = Callable[[list[Any]], "Node"]
Cast = Callable[["Node", DType], "Node"]


@dataclass_transform(frozen_default=True)
def immutable(cls: type[T]) -> type[T]:
    """Make a dataclass that only mypy freezes. `frozen=True` is too slow for a million nodes."""
    return dataclass(slots=True, unsafe_hash=True)(cls)


@immutable
class Node:  # no ABC, whose isinstance is several times slower
    """A tensor that is not loaded: it knows how to read any box of itself."""

    dtype: DType
    shape: Shape

    @abstractmethod
    def read(self, box: Box, out: Array, reader: Reader) -> None:
        """Fill `out` with a non-empty `box` of the tensor, in memory that is bound by the box.

        `out` has the box's shape and the dtype's carrier type, and need not be contiguous.
        """

    def extents(self, box: Box) -> Iterator[Extent]:
        """Predict the bytes that `read` of a non-empty box needs. A wrong guess only costs time."""
        for child in self.children:
            yield from child.extents(box)

    def crop(self, box: Box) -> "Node":
        """Cut out a box as a node that keeps only the pieces it needs, so plans stay small."""
        if box.shape == self.shape:
            return self
        return self._crop(box) if box.numel else Fill(self.dtype, box.shape)

    def _crop(self, box: Box) -> "Node":
        return self.window(box)

    def window(self, box: Box) -> "Node":
        """Cut out a box as a node that still refers to this whole node."""
        return self if box.shape == self.shape else Window(self.dtype, box.shape, self, box.start)

    def recast(self, dtype: DType, cast: Cast) -> "Node | None":
        """Round this node's arithmetic straight to `dtype`. Return None if it has no arithmetic.

        `cast` converts the parts of the node that hold stored values.
        """
        return None

    def encode(self) -> list[Any]:
        """The node as JSON data, for the plan."""
        return [type(self).__name__, self.dtype.name, self.shape, *self._fields()]

    def _fields(self) -> tuple[Any, ...]:
        return tuple(child.encode() for child in self.children)

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        """The constructor's arguments after dtype and shape, from what `_fields` gave."""
        return tuple(map(decode, fields))

    @property
    def children(self) -> tuple["Node", ...]:
        """The nodes that `read` reads."""
        return ()

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    def walk(self) -> Iterator["Node"]:
        """Yield this node and every node that it reads, parents first."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.children[::-1]


@immutable
class Fill(Node):
    """Zeros: padding, a buffer that starts at zero, or a tensor without elements."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = 0

    def _crop(self, box: Box) -> Node:
        return Fill(self.dtype, box.shape)


@immutable
class Constant(Node):
    """A few integers that the export itself states, such as the shape of a packed weight."""

    values: tuple[int, ...]

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        out.view(self.dtype.name)[...] = self.values[box.start[0] : box.stop[0]]

    def _fields(self) -> tuple[Any, ...]:
        return (self.values,)

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        return (tuple(fields[0]),)


@immutable
class View(Node):
    """The elements of `inner`, or some of them, unchanged but in other places."""

    inner: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner,)

    def recast(self, dtype: DType, cast: Cast) -> Node | None:
        inner = self.inner.recast(dtype, cast)
        return None if inner is None else replace(self, dtype=dtype, inner=inner)

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        inner, *numbers = fields
        return decode(inner), *map(tuple, numbers)


@immutable
class Window(View):
    """The box of `inner` that begins at `start`."""

    start: Shape

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read(box.moved(self.start), out, reader)

    def extents(self, box: Box) -> Iterator[Extent]:
        return self.inner.extents(box.moved(self.start))

    def _crop(self, box: Box) -> Node:
        return self.inner.crop(box.moved(self.start))

    def _fields(self) -> tuple[Any, ...]:
        return self.inner.encode(), self.start


Tensors = Mapping[str, Node]
