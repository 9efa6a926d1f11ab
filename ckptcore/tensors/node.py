"""The interface of every recipe."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ckptcore.boxes import Box, Shape
from ckptcore.dtypes import DType
from ckptcore.tensors.reader import Array, Reader


@dataclass(frozen=True, slots=True)
class Node(ABC):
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
        yield self
        for child in self.children:
            yield from child.walk()
