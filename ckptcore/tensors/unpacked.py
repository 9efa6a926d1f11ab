"""Nodes that take codes out of words, and that look a scale up for each row or column."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckptcore.errors import SourceError
from ckptcore.tensors.boxes import Box, Shape, blocks_of, elements_of, with_item
from ckptcore.tensors.dtypes import U8
from ckptcore.tensors.node import Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, scratch


@immutable
class Unpacked(Node):
    """The fields of 4 or 8 bits in `words`, as bytes along `axis`.

    Attributes:
        order: For each element of a word, the number of its field from the lowest.
        addend: What is added to each word first.
    """

    words: Node
    axis: int
    order: tuple[int, ...]
    addend: int

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.words,)

    @property
    def _block(self) -> Shape:
        return with_item((1,) * len(self.shape), self.axis, len(self.order))

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        held = blocks_of(box, self._block)
        with scratch(held.shape, self.words.dtype.carrier) as words:
            self.words.read(held, words, reader)
            if self.addend:
                words += self.addend
            fields = self._fields_of(np.ascontiguousarray(words.swapaxes(self.axis, -1)))
            within = box.seen_from(elements_of(held, self._block, self.shape).start)
            out[...] = fields.swapaxes(self.axis, -1)[within.slices]

    def _fields_of(self, words: Array) -> Array:
        fields = words.view(np.uint8)
        if len(self.order) > words.itemsize:
            pairs = fields.astype("<u2")
            pairs |= pairs << 4
            pairs &= 0x0F0F
            fields = pairs.view(np.uint8)
        if self.order == tuple(sorted(self.order)):
            return fields
        return fields.reshape(-1, len(self.order))[:, self.order].reshape(fields.shape)

    def extents(self, box: Box) -> Iterator[Extent]:
        return self.words.extents(blocks_of(box, self._block))

    def _crop(self, box: Box) -> Node:
        held = blocks_of(box, self._block)
        kept = elements_of(held, self._block, self.shape)
        inner = replace(self, shape=kept.shape, words=self.words.crop(held))
        return inner.window(box.seen_from(kept.start))

    def _fields(self) -> tuple[Any, ...]:
        return self.words.encode(), self.axis, self.order, self.addend

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        words, axis, order, addend = fields
        return decode(words), axis, tuple(order), addend


def unpack(
    words: Node, axis: int, length: int, order: tuple[int, ...] = (), addend: int = 0
) -> Node:
    """`length` codes along `axis`. By default they have 4 bits, and the lowest come first."""
    order = order or tuple(range(2 * words.dtype.size))
    return Unpacked(U8, with_item(words.shape, axis, length), words, axis, order, addend)


@immutable
class Gathered(Node):
    """`torch.index_select(table, axis, indices)`, for a `table` that is short along `axis`."""

    table: Node
    indices: Node
    axis: int

    @property
    def children(self) -> tuple[Node, ...]:
        return self.table, self.indices

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        wanted, whole = self._boxes(box)
        self.indices.read(wanted, at := np.empty(wanted.shape, self.indices.dtype.carrier), reader)
        if at.max() >= whole.shape[self.axis]:
            raise SourceError(
                f"its g_idx names a group beyond its {whole.shape[self.axis]} groups."
            )
        self.table.read(whole, table := np.empty(whole.shape, out.dtype), reader)
        np.take(table, at.astype(np.intp), self.axis, out, "clip")

    def extents(self, box: Box) -> Iterator[Extent]:
        wanted, whole = self._boxes(box)
        yield from self.indices.extents(wanted)
        yield from self.table.extents(whole)

    def _boxes(self, box: Box) -> tuple[Box, Box]:
        """What is needed of the indices, and of the table."""
        wanted = Box.span(box.start[self.axis], box.stop[self.axis])
        return wanted, box.along(self.axis, 0, self.table.shape[self.axis])

    def _fields(self) -> tuple[Any, ...]:
        return self.table.encode(), self.indices.encode(), self.axis

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        return decode(fields[0]), decode(fields[1]), fields[2]


def gather(table: Node, indices: Node, axis: int) -> Node:
    return Gathered(table.dtype, with_item(table.shape, axis, indices.numel), table, indices, axis)
