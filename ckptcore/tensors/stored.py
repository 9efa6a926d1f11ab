"""The leaves of a recipe: pieces that lie in a file."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckptcore.storage.base import File
from ckptcore.tensors.boxes import Box, Shape, reach, row_major_strides, with_item
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Decode, Node, immutable
from ckptcore.tensors.reader import REMOTE_GAP, Extent, Reader
from ckptcore.tensors.scratch import Array, bytes_of, scratch, span_of
from ckptcore.tensors.transposing import first_loaded, inverse
from ckptcore.util.sizes import KiB

_LEAST_ROW = KiB  # each row is a vector for the kernel, so short ones go through scratch


@immutable
class Leaf(Node):
    @property
    @abstractmethod
    def file(self) -> str:
        """The URL of the file that holds this piece."""

    @property
    @abstractmethod
    def extent(self) -> Blob:
        """The bytes that reading all of this piece touches."""

    @abstractmethod
    def locate(self, reader: Reader) -> "Stored | None":
        """Where the elements lie in the file; None if they are compressed."""


@immutable
class Leaves(Node):
    """Many stored pieces in one node, because an object for each would be too slow."""

    @abstractmethod
    def as_nodes(self) -> Node:
        """The same tensor with a `Leaf` for each piece."""

    @abstractmethod
    def count_by_file(self) -> dict[str, int]:
        """The number of pieces in each file."""


@immutable
class Stored(Leaf):
    """A strided view of a blob. `first` and `strides` count elements."""

    blob: Blob
    first: int
    strides: Shape

    @staticmethod
    def dense(dtype: DType, shape: Shape, blob: Blob) -> "Stored":
        return Stored(dtype, shape, blob, 0, row_major_strides(shape))

    @property
    def file(self) -> str:
        return self.blob.url

    @property
    def extent(self) -> Blob:
        start, stop = self._bytes(Box.whole(self.shape)) if self.numel else (0, 0)
        return Blob(self.blob.url, self.blob.offset + start, stop - start)

    def locate(self, reader: Reader) -> "Stored":
        return self

    def view(self, box: Box) -> "Stored":
        return replace(self, shape=box.shape, first=self.first + reach(box, self.strides)[0])

    def _crop(self, box: Box) -> Node:
        return self.view(box)

    def _fields(self) -> tuple[Any, ...]:
        return self.blob, self.first, self.strides

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        blob, first, strides = fields
        return Blob(*blob), first, tuple(strides)

    def is_dense(self, shape: Shape) -> bool:
        """Whether a box of `shape` is one row-major run of bytes."""
        step = 1
        for size, stride in zip(reversed(shape), reversed(self.strides), strict=True):
            if size > 1 and stride != step:
                return False
            step *= size
        return True

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.read_from(reader.file(self.file), box, out, reader)

    def extents(self, box: Box) -> Iterator[Extent]:
        if self._is_transposed():
            order = self._axes_on_disk()
            if not (loaded := first_loaded(self.shape, inverse(order), box)):
                return
            box = loaded.permuted(inverse(order))
        axis, row_size, pitch = self._rows(box)
        if pitch - row_size < REMOTE_GAP:
            start, stop = self._bytes(box)
            yield Extent(self.file, self.blob.offset + start, stop - start)
            return
        first = self.blob.offset + self._bytes(box)[0]
        yield from (Extent(self.file, first + i * pitch, row_size) for i in range(box.shape[axis]))

    def _rows(self, box: Box) -> tuple[int, int, int]:
        """The box's outermost axis, and the bytes in one of its rows and from one to the next."""
        if box.numel == 1:
            return 0, self.dtype.size, self.dtype.size
        axis = max(range(len(box.shape)), key=lambda a: (box.shape[a] > 1, self.strides[a]))
        start, stop = self._bytes(box.along(axis, box.start[axis], 1))
        return axis, stop - start, self.strides[axis] * self.dtype.size

    def read_from(self, file: File, box: Box, out: Array, reader: Reader) -> None:
        start, stop = self._bytes(box)
        if out.flags.c_contiguous and self.is_dense(box.shape):
            self._fetch(file, start, bytes_of(out), reader)
            return
        if not file.is_remote and self._can_scatter(box, out):
            file.read_spaced(self.blob.offset + start, span_of(out), out[0].nbytes, out.strides[0])
            return
        if self._is_transposed():
            self._read_transposed(file, box, out, reader)
            return
        axis, row_size, pitch = self._rows(box)
        by_rows = reader.skips(file, pitch - row_size)
        if (row_size * box.shape[axis] if by_rows else stop - start) > reader.slab:
            for part in box.halves(axis):
                self.read_from(file, part, out[part.seen_from(box.start).slices], reader)
        elif by_rows:
            reader.crc_tracker.note_unseen(self.blob, row_size * box.shape[axis], reader.tensor)
            self._read_rows(file, box, axis, row_size, out)
        else:
            with scratch((stop - start,), np.uint8) as memory:
                self._fetch(file, start, memory.data, reader)
                out[...] = self._over(memory, box.shape, self.strides)

    def _is_transposed(self) -> bool:
        strides = [
            stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1
        ]
        return 0 not in strides and strides != sorted(strides, reverse=True)

    def _axes_on_disk(self) -> Shape:
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def _read_transposed(self, file: File, box: Box, out: Array, reader: Reader) -> None:
        on_disk = self._axes_on_disk()
        strides, shape = Box(self.strides, self.shape).permuted(on_disk)
        source = replace(self, shape=shape, strides=strides)

        def read_source(part: Box, into: Array) -> None:
            source.read_from(file, part, into, reader)

        key = reader.tensor, self
        reader.transposer.read(key, read_source, self.shape, inverse(on_disk), box, out)

    def _can_scatter(self, box: Box, out: Array) -> bool:
        """Whether a column shard can go straight into its rows. A CRC needs contiguous bytes."""
        return (
            self.blob.crc is None
            and out.ndim == 2
            and out.strides[1] == out.itemsize
            and out.strides[0] >= box.shape[1] * out.itemsize >= _LEAST_ROW
            and self.is_dense(box.shape)
        )

    def _read_rows(self, file: File, box: Box, axis: int, row_size: int, out: Array) -> None:
        """Read each index of `axis` apart. No CRC is tracked, so the blob is read again later."""
        offset, size = self.blob.offset + self._bytes(box)[0], self.dtype.size
        with scratch((box.shape[axis], row_size), np.uint8) as rows:
            for index, row in enumerate(rows):
                file.read_into(offset + index * self.strides[axis] * size, row.data)
            strides = with_item(self.strides, axis, row_size // size)
            out[...] = self._over(rows, box.shape, strides)

    def _over(self, memory: Array, shape: Shape, strides: Shape) -> Array:
        steps = [s * self.dtype.size if n > 1 else 0 for n, s in zip(shape, strides, strict=True)]
        return np.ndarray(shape, self.dtype.carrier, memory, 0, steps)

    def _bytes(self, box: Box) -> tuple[int, int]:
        start, stop = reach(box, self.strides)
        return (self.first + start) * self.dtype.size, (self.first + stop) * self.dtype.size

    def _fetch(self, file: File, start: int, buffer: memoryview, reader: Reader) -> None:
        file.read_into(self.blob.offset + start, buffer)
        reader.crc_tracker.note(self.blob, start, buffer, reader.tensor)


def leaves(node: Node) -> Iterator[Leaf]:
    for each in node.walk():
        if isinstance(each, Leaves):
            yield from leaves(each.as_nodes())
        elif isinstance(each, Leaf):
            yield each


def count_by_file(node: Node) -> dict[str, int]:
    """The number of stored pieces that a node reads from each file."""
    if isinstance(node, Leaves):
        return node.count_by_file()
    counts: dict[str, int] = {}
    for each in node.walk():
        if isinstance(each, Leaf):
            counts[each.file] = counts.get(each.file, 0) + 1
        elif isinstance(each, Leaves):
            for url, count in each.count_by_file().items():
                counts[url] = counts.get(url, 0) + count
    return counts


def files_of(node: Node) -> list[str]:
    return list(count_by_file(node))
