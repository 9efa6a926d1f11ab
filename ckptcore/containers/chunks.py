"""A tensor of many stored chunks, as a table with a row for each chunk rather than as nodes."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckptcore.containers import copying
from ckptcore.containers.copies import COPY, DIMS, NO_CRC, Copies, Form, padded
from ckptcore.containers.dcp_item import Archived
from ckptcore.native.library import call
from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.deferred import Deferred
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, contiguous
from ckptcore.tensors.stored import Leaves, Stored
from ckptcore.tensors.views import Replicated, Tile, Tiled
from ckptcore.util.columns import keep_used
from ckptcore.util.packing import pack, pack_texts, unpack, unpack_texts

FEWEST = 8  # fewer chunks are quicker as nodes
_NO_COPIES = np.empty(0, COPY)

# The `Chunk` of `native/core.h`.
CHUNK = np.dtype(
    [
        ("form", "<i4"),
        ("file", "<i4"),
        ("offset", "<i8"),
        ("crc", "<i8"),  # of a bare chunk
        ("corner", "<i8", DIMS),  # where it begins in the tensor; after a crop, possibly before 0
    ]
)


@immutable
class Chunks(Leaves):
    """Disjoint chunks that cover the tensor, sorted by their corners along the padded `axis`."""

    forms: tuple[Form, ...]
    urls: tuple[str, ...]
    table: bytes  # rows of `CHUNK`, as bytes so that the node can be hashed
    axis: int

    @staticmethod
    def of(
        dtype: DType, shape: Shape, forms: tuple[Form, ...], urls: tuple[str, ...], rows: Array
    ) -> "Chunks":
        corners = rows["corner"]
        axis = int(np.count_nonzero(np.diff(np.sort(corners, 0), axis=0), 0).argmax())
        ordered = rows.take(corners[:, axis].argsort(kind="stable"))
        return Chunks(dtype, shape, forms, urls, ordered.tobytes(), axis)

    @property
    def rows(self) -> Array:
        return np.frombuffer(self.table, CHUNK)

    def copies(self, name: str, boxes: Array, targets: Sequence[int] | Array) -> Copies:
        """The copies that put each of `boxes` at its target, in row-major order.

        `boxes` comes from `box_table`. Errors name the tensor `name`, unless that is empty.
        """
        rows = self._find_copies(boxes, targets)
        rows["tensor"] = 0
        return Copies(self.forms, self.urls, (name,), rows)

    def count_copies(self, boxes: Array, most: int) -> int:
        """The number of rows of `copies`, or `most` if that is less."""
        return call("find_copies", *self._search(boxes, [0] * len(boxes)), most, _NO_COPIES)

    def _find_copies(self, boxes: Array, targets: Sequence[int] | Array) -> Array:
        """Rows of `COPY`, whose `tensor` is the number of their chunk."""
        search = self._search(boxes, targets)
        rows = np.empty(call("find_copies", *search, sys.maxsize, _NO_COPIES), COPY)
        call("find_copies", *search, len(rows), rows)
        return rows

    def _search(self, boxes: Array, targets: Sequence[int] | Array) -> tuple[Array | int, ...]:
        """The first arguments of `find_copies` in `native/core.h`."""
        shapes = np.array([padded(form.shape, 1) for form in self.forms], np.int64)
        return self.rows, shapes, self.axis, self.dtype.size, boxes, np.asarray(targets, np.int64)

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        with contiguous(out) as target:
            copies = self.copies("", box_table([box]), [0])
            partial = copying.copy(copies, target.reshape(-1), reader)
        for blob, _, stretches in partial.accounts():
            for stretch in stretches:
                reader.crc_tracker.note_stretch(blob, stretch, reader.tensor)

    def extents(self, box: Box) -> Iterator[Extent]:
        return copying.extents(self.copies("", box_table([box]), [0]))

    def _crop(self, box: Box) -> Node:
        boxes = box_table([box])
        rows = self.rows.take(self._find_copies(boxes, [0])["tensor"])
        rows["corner"] -= boxes[0, 0]
        if len(rows) < FEWEST:
            return self._as_nodes(box.shape, rows)
        urls = self.urls
        if len(rows) < len(urls) // 2:
            urls, rows["file"] = keep_used(urls, rows["file"])
        return Chunks.of(self.dtype, box.shape, self.forms, urls, rows)

    def as_nodes(self) -> Node:
        return self._as_nodes(self.shape, self.rows)

    def _as_nodes(self, shape: Shape, rows: Array) -> Node:
        tiles, whole = [], Box.whole(shape)
        columns = (rows[field].tolist() for field in ("form", "file", "offset", "crc", "corner"))
        for form, file, offset, crc, corner in zip(*columns, strict=True):
            leaf = copying.leaf_of(self.forms[form], self.urls[file], offset, crc)
            own = Box(tuple(corner[DIMS - len(shape) :]), leaf.shape)
            common = own.overlap(whole)
            assert common is not None
            tiles.append((common.start, leaf.crop(common.seen_from(own.start))))
        return tiles[0][1] if len(tiles) == 1 else Tiled.of(self.dtype, shape, tiles)

    def count_by_file(self) -> dict[str, int]:
        counts = np.bincount(self.rows["file"], minlength=len(self.urls)).tolist()
        return {url: count for url, count in zip(self.urls, counts, strict=True) if count}

    def first_elements(self, name: str) -> Copies:
        """A copy of each chunk's first element. Carrying out a copy checks the chunk's frame."""
        rows, copies = self.rows, np.zeros(len(self.rows), COPY)
        for field in ("form", "file", "offset", "crc"):
            copies[field] = rows[field]
        copies["shape"] = 1
        return Copies(self.forms, self.urls, (name,), copies)

    def places(self, heads: Mapping[Form, int]) -> set[tuple[str, int, Shape, Shape]]:
        """Each chunk's file, the offset of its elements, its start and its shape."""
        rows = self.rows
        files = [self.urls[file] for file in rows["file"].tolist()]
        offsets = rows["offset"] + np.take([heads[form] for form in self.forms], rows["form"])
        starts = map(tuple, rows["corner"][:, DIMS - len(self.shape) :].tolist())
        shapes = [self.forms[form].shape for form in rows["form"].tolist()]
        return set(zip(files, offsets.tolist(), starts, shapes, strict=True))

    def _fields(self) -> tuple[Any, ...]:
        forms = [form.encode() for form in self.forms]
        return forms, pack_texts(self.urls), pack(self.table), self.axis

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        forms, urls, table, axis = fields
        return tuple(map(Form.decode, forms)), unpack_texts(urls), unpack(table), axis


def box_table(boxes: Sequence[Box]) -> Array:
    """The padded start and shape of each box."""
    return np.array([(padded(box.start, 0), padded(box.shape, 1)) for box in boxes], np.int64)


def as_chunks(node: Node) -> Chunks | None:
    """The same tensor as a table, if it is only whole stored pieces side by side."""
    while isinstance(node, Deferred | Replicated):
        node = node.inner
    if isinstance(node, Chunks):
        return node
    if len(node.shape) > DIMS or not node.numel:
        return None
    forms: dict[Form, int] = {}
    urls: dict[str, int] = {}
    rows = []
    for start, tile in _tiles(node, (0,) * len(node.shape)):
        if not (blob := _whole_chunk(tile)):
            return None
        form = forms.setdefault(Form(tile.dtype, tile.shape, blob.size), len(forms))
        file, crc = urls.setdefault(blob.url, len(urls)), NO_CRC if blob.crc is None else blob.crc
        rows.append((form, file, blob.offset, crc, padded(start, 0)))
    return Chunks.of(node.dtype, node.shape, tuple(forms), tuple(urls), np.array(rows, CHUNK))


def _tiles(node: Node, origin: Shape) -> Iterator[Tile]:
    if isinstance(node, Replicated):
        yield from _tiles(node.inner, origin)
    elif isinstance(node, Tiled):
        for start, tile in node.tiles:
            yield from _tiles(tile, Box(start, tile.shape).moved(origin).start)
    else:
        yield origin, node


def _whole_chunk(node: Node) -> Blob | None:
    if isinstance(node, Archived) and not node.zstd and node.length != node.nbytes:
        return node.extent
    if not (isinstance(node, Stored) and node.is_dense(node.shape)):
        return None
    if node.blob.crc is None:
        return node.extent
    return node.blob if node.extent[:3] == node.blob[:3] else None
