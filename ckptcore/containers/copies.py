"""Many copies from stored chunks into one buffer, as a table with a row for each copy. No IO."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import BY_NAME, DType
from ckptcore.tensors.scratch import Array
from ckptcore.util.columns import concatenate, keep_used
from ckptcore.util.packing import pack, pack_texts, unpack, unpack_texts

DIMS = 4  # a box with fewer dims gets leading dims of size 1
NO_CRC = -1

# The `Copy` of `native/core.h`.
COPY = np.dtype(
    [
        ("form", "<i8"),
        ("file", "<i8"),
        ("offset", "<i8"),  # of the chunk in its file
        ("crc", "<i8"),  # of a bare chunk
        ("start", "<i8", DIMS),  # of the box in the chunk
        ("shape", "<i8", DIMS),
        ("target", "<i8"),  # the byte of the buffer at which the box begins
        ("steps", "<i8", DIMS),  # the buffer's strides, in bytes
        ("tensor", "<i8"),
    ]
)


class Form(NamedTuple):
    """What chunks have in common. `length` counts the bytes of a chunk in its file."""

    dtype: DType
    shape: Shape
    length: int

    @property
    def nbytes(self) -> int:
        return self.dtype.size * prod(self.shape)

    @property
    def is_bare(self) -> bool:
        """Whether the chunk is only its row-major elements, and no `torch.save` archive."""
        return self.length == self.nbytes

    def encode(self) -> tuple[Any, ...]:
        return self.dtype.name, self.shape, self.length

    @staticmethod
    def decode(fields: list[Any]) -> "Form":
        return Form(BY_NAME[fields[0]], tuple(fields[1]), fields[2])


class Copies(NamedTuple):
    """Rows of `COPY`, whose `form`, `file` and `tensor` are indices into the three tuples."""

    forms: tuple[Form, ...] = ()
    urls: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    rows: Array = np.empty(0, COPY)

    @staticmethod
    def joined(tables: Sequence["Copies"]) -> "Copies":
        if len(tables) < 2:
            return tables[0] if tables else Copies()
        rows = np.concatenate([table.rows.view(np.uint8) for table in tables]).view(COPY)
        forms, rows["form"] = concatenate([(t.forms, t.rows["form"]) for t in tables])
        urls, rows["file"] = concatenate([(t.urls, t.rows["file"]) for t in tables])
        names, rows["tensor"] = concatenate([(t.names, t.rows["tensor"]) for t in tables])
        return Copies(forms, urls, names, rows)

    def between(self, start: int, stop: int, moved_to: int) -> "Copies":
        """The rows whose targets lie in a range of bytes. The rows must be sorted by target."""
        first, last = self.rows["target"].searchsorted((start, stop))
        rows = _copy_of(self.rows[first:last])
        rows["target"] += moved_to - start
        return self._replace(rows=rows)

    def trimmed(self) -> "Copies":
        """Drop the forms, URLs and names that no row refers to."""
        rows = _copy_of(self.rows)
        forms, rows["form"] = keep_used(self.forms, rows["form"])
        urls, rows["file"] = keep_used(self.urls, rows["file"])
        names, rows["tensor"] = keep_used(self.names, rows["tensor"])
        return Copies(forms, urls, names, rows)

    def bytes_by_file(self) -> dict[str, int]:
        widths = np.array([form.dtype.size for form in self.forms], np.int64)
        sizes = self.rows["shape"].prod(1) * widths[self.rows["form"]]
        totals = np.bincount(self.rows["file"], sizes, len(self.urls)).astype(np.int64)
        return dict(zip(self.urls, totals.tolist(), strict=True))

    def encode(self) -> tuple[Any, ...]:
        forms = [form.encode() for form in self.forms]
        return forms, pack_texts(self.urls), pack_texts(self.names), pack(self.rows.tobytes())

    @staticmethod
    def decode(fields: list[Any]) -> "Copies":
        forms, urls, names, rows = fields
        table = np.frombuffer(unpack(rows), COPY)
        return Copies(
            tuple(map(Form.decode, forms)), unpack_texts(urls), unpack_texts(names), table
        )


def _copy_of(rows: Array) -> Array:
    """Copy rows as bytes. numpy would copy them field by field, which is far slower."""
    return rows.view(np.uint8).copy().view(COPY)


def padded(numbers: Shape, filler: int) -> Shape:
    return (filler,) * (DIMS - len(numbers)) + numbers
