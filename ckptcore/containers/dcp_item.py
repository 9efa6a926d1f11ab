"""Tensors and values that are `torch.save` archives of their own, inside a larger file.

An archive is opened only when it is read. So planning a million archives costs no IO, and an
optimizer's archives are never touched.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckptcore.containers import torch_objects, torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.containers.zipread import Zip
from ckptcore.errors import SourceError, parsing
from ckptcore.storage import store
from ckptcore.storage.base import File, MemoryFile, PatchedFile
from ckptcore.storage.local import LocalFile
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.checksums import Blob, check_rest
from ckptcore.tensors.node import Decode, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array
from ckptcore.tensors.stored import Leaf, Stored
from ckptcore.util.sizes import GiB, KiB, MiB, format_size

MAX_INFLATED_VALUE = GiB
_FRAMING = 64 * 1024  # far more than the 1.5 kB of zip around a tensor
_EDGE = 2 * KiB  # so much at each end of an archive covers the zip structure that torch writes
_SMALL = 256 * KiB  # an item that is read in one go


@immutable
class Archived(Leaf):
    """A tensor that is a `torch.save` archive at `offset` in a file, with or without zstd."""

    url: str
    offset: int
    length: int
    zstd: bool

    @property
    def file(self) -> str:
        return self.url

    @property
    def extent(self) -> Blob:
        return Blob(self.url, self.offset, self.length)

    def locate(self, reader: Reader) -> Stored | None:
        return None if self.zstd else self._open(reader, is_all_read=False)[0]

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        total, taking = self.numel, box.numel
        open_it = partial(self._open, reader, is_all_read=taking == total)
        stored, held = reader.opened(self, open_it, total, taking, holds_data=self.zstd)
        stored.read_from(held or reader.file(self.url), box, out, reader)

    def extents(self, box: Box) -> Iterator[Extent]:
        if self.zstd or box.shape == self.shape:
            yield Extent(self.url, self.offset, self.length, is_framing=self.zstd)
            return
        yield from (Extent(self.url, *edge, is_framing=True) for edge in self._edges())
        # Where the elements begin is not known yet, but it is within the first edge.
        end, early = self.offset + self.length, Blob(self.url, self.offset, self.nbytes)
        for _, offset, size, _ in Stored.dense(self.dtype, self.shape, early).extents(box):
            if offset < end:
                yield Extent(self.url, offset, min(size + _EDGE, end - offset))

    def _edges(self) -> list[tuple[int, int]]:
        if self.length <= 2 * _EDGE:
            return [(self.offset, self.length)]
        return [(self.offset, _EDGE), (self.offset + self.length - _EDGE, _EDGE)]

    def _fields(self) -> tuple[Any, ...]:
        return self.url, self.offset, self.length, self.zstd

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        url, *rest = fields
        return sys.intern(url), *rest

    def _open(self, reader: Reader, is_all_read: bool) -> tuple[Stored, File | None]:
        """Parse the archive. Return the tensor, and the copy of the file that holds it, if any."""
        file = reader.file(self.url)
        held: File | None = None
        if self.zstd:
            held, size = _inflate(file, self.extent, limit=self.nbytes + _FRAMING)
            stored = torchzip.load(held, 0, size)
        elif is_all_read and self.length <= _SMALL:
            held = MemoryFile(self.url, file.read(self.offset, self.length), self.offset)
            stored = torchzip.load(held, self.offset, self.length)
        else:
            stored = torchzip.load(PatchedFile(file, self._edges()), self.offset, self.length)
        if isinstance(stored, Record):
            raise SourceError(f"{self.url} holds it as a {stored.kind}, which is not supported.")
        if type(stored) is not Stored or (stored.dtype, stored.shape) != (self.dtype, self.shape):
            raise SourceError(
                f"{self.url} does not hold {self.dtype} {list(self.shape)} at byte {self.offset}, "
                "as the metadata says. The two are from different saves, or one is damaged."
            )
        if held and self.zstd:  # nobody can reread this blob later, so it is checked now
            check_rest(held, stored.blob)
            # The blob's offsets count from the inflated start, so only its URL can be unique.
            blob = stored.blob._replace(url=f"{self.url} at byte {self.offset}", crc=None)
            stored = replace(stored, blob=blob)
        return stored, held


@dataclass(frozen=True)
class ArchivedValue:
    """A value that is no tensor. DCP to DCP copies its bytes and never looks inside."""

    extent: Blob
    zstd: bool

    def load(self) -> Any:
        value = torchzip.load(*self._archive())
        if self.zstd and torch_objects.holds_tensors(value):
            raise SourceError(
                f"{self.extent.url} has tensors inside a compressed value.",
                "Pass --to dcp, which keeps the value as it is.",
            )
        return value

    def check(self) -> None:
        """Check the value's CRCs without unpickling the value."""
        file, offset, size = self._archive()
        with parsing(file.url):
            archive = Zip(file, offset, size)
            for name, member in archive.members.items():
                if member.crc:
                    check_rest(file, archive.blob(name))

    def _archive(self) -> tuple[File, int, int]:
        url, offset, size, _ = self.extent
        file = store(url).open(url)
        if self.zstd:
            file, size = _inflate(file, self.extent, MAX_INFLATED_VALUE)
        return file, 0 if self.zstd else offset, size


class _Stream:
    """A stretch of a file, as the stream that zstandard reads."""

    def __init__(self, file: File, extent: Blob) -> None:
        self._file, self._at, self._end = file, extent.offset, extent.offset + extent.size

    def read(self, size: int) -> bytes:
        data = self._file.read(self._at, min(size, self._end - self._at))
        self._at += len(data)
        return data


def _inflate(file: File, extent: Blob, limit: int) -> tuple[File, int]:
    """Decompress zstd, which has no random access, into memory or a temporary file."""
    import zstandard

    source: Any = _Stream(file, extent)
    stream = zstandard.ZstdDecompressor().stream_reader(source, MiB, read_across_frames=True)
    with tempfile.SpooledTemporaryFile(_SMALL) as spool:
        try:
            while data := stream.read(min(MiB, limit + 1)):
                spool.write(data)
                if spool.tell() > limit:
                    raise zstandard.ZstdError(f"it inflates past its limit of {format_size(limit)}")
        except zstandard.ZstdError as error:
            raise SourceError(f"{file.url} is damaged at byte {extent.offset}: {error}.") from error
        size = spool.tell()
        spool.seek(0)
        if size <= _SMALL:
            return MemoryFile(file.url, spool.read()), size
        return LocalFile(file.url, os.dup(spool.fileno())), size
