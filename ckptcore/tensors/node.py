"""The interface of every recipe."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import TypeVar, dataclass_transform

from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.reader import Array, Reader

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def immutable(cls: type[T]) -> type[T]:
    """A dataclass that mypy keeps frozen. A plan may have millions, and `frozen=True` is slow."""
    return dataclass(slots=True, unsafe_hash=True)(cls)


@immutable
class Node:  # no ABC, whose isinstance is several times slower
    dtype: DType
    shape: Shape

    @abstractmethod
    def read(self, box: Box, out: Array, reader: Reader) -> None:
        """Fill `out` with a non-empty `box` of the tensor, in memory that is bound by the box.

        `out` has the box's shape and the dtype's carrier type, and need not be contiguous.
        """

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
        """This node and all that it reads, parents first."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.children[::-1]
