"""A tensor of many stored chunks, as a table with a row for each chunk rather than as nodes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckptcore.containers import copying
from ckptcore.containers.copies import COPY, DIMS, NO_CRC, Copies, Form, padded
from ckptcore.containers.dcp_item import Archived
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
        box_numbers, chunks, starts, stops = self._overlaps(boxes)
        steps = _row_major_steps(boxes[:, 1], self.dtype.size).take(box_numbers, 0)
        rows = np.zeros(len(chunks), COPY)
        for field in ("form", "file", "offset", "crc"):
            rows[field] = chunks[field]
        rows["start"], rows["shape"], rows["steps"] = (
            starts - chunks["corner"],
            stops - starts,
            steps,
        )
        inside_box = np.vecdot(starts - boxes[:, 0].take(box_numbers, 0), steps)
        rows["target"] = np.take(targets, box_numbers) + inside_box
        return Copies(self.forms, self.urls, (name,), rows)

    def most_copies(self, boxes: Array) -> int:
        """An upper bound for the rows of `copies`."""
        return int(self._candidates(boxes)[1].sum())

    def _shapes(self) -> Array:
        return np.array([padded(form.shape, 1) for form in self.forms])

    def _candidates(self, boxes: Array) -> tuple[Array, Array]:
        """For each box, the first row and the count of chunks that may meet it along `axis`."""
        corners, longest = self.rows["corner"][:, self.axis], self._shapes()[:, self.axis].max()
        starts, lengths = boxes[:, 0, self.axis], boxes[:, 1, self.axis]
        firsts = corners.searchsorted(starts - longest + 1)
        return firsts, corners.searchsorted(starts + lengths) - firsts

    def _overlaps(self, boxes: Array) -> tuple[Array, Array, Array, Array]:
        """For each chunk that meets a box: the box's number, the chunk, and the common corners."""
        firsts, counts = self._candidates(boxes)
        numbers = np.arange(len(boxes)).repeat(counts)
        # Each box's candidates, one box after the other.
        earlier = counts.cumsum() - counts
        chunks = self.rows.take(np.arange(len(numbers)) + (firsts - earlier)[numbers])
        lows, highs = boxes[:, 0].take(numbers, 0), boxes.sum(1).take(numbers, 0)
        starts = np.maximum(chunks["corner"], lows)
        stops = np.minimum(chunks["corner"] + self._shapes().take(chunks["form"], 0), highs)
        met = np.flatnonzero((starts < stops).all(1))
        return numbers[met], chunks.take(met), starts.take(met, 0), stops.take(met, 0)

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
        rows = self._overlaps(boxes := box_table([box]))[1]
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
        """A copy of each chunk's first element, along with which its frame is checked."""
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


def _row_major_steps(shapes: Array, itemsize: int) -> Array:
    """The strides in bytes of an array of each shape."""
    steps = np.full(shapes.shape, itemsize)
    steps[:, -2::-1] *= shapes[:, :0:-1].cumprod(1)
    return steps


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
