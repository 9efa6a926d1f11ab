"""Hashes the segments of a slab, and combines the slabs in order into the file's record."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest
from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptcore.containers.layout import RawBytes, SmallTensors, TensorBytes, TensorFrame
from ckptcore.containers.manifest import BLOCK, FileRecord, Piece
from ckptcore.engine.slabs import Segment, Slab, Span
from ckptcore.native.library import call
from ckptcore.tensors.checksums import crc_of
from ckptcore.tensors.scratch import Array


class Digest(NamedTuple):
    """What a filled segment holds.

    Attributes:
        spans: Where tensors' elements lie in the slab.
        blocks: The hashes of one tensor's blocks.
        pieces: The records of small tensors.
    """

    crc: int = 0
    spans: tuple[Span, ...] = ()
    blocks: bytes = b""
    pieces: tuple[Piece, ...] = ()


def digest(segment: Segment, buffer: Array, slab_offset: int) -> Digest:
    """Hash a segment whose tensors have been read. Small tensors get their frames first."""
    section, data = segment.section, buffer[segment.position : segment.position + segment.size]
    if isinstance(section, RawBytes):
        return Digest()
    if isinstance(section, SmallTensors):
        return _digest_small(section, segment, data, slab_offset + segment.position)
    view = data.data
    blocks = (xxh3_128_digest(view[at : at + BLOCK]) for at in range(0, len(view), BLOCK))
    span = section.name, section.node.dtype.name, segment.position, segment.size
    return Digest(crc_of(view), (span,) if section.region else (), b"".join(blocks))


def _digest_small(run: SmallTensors, segment: Segment, data: Array, offset: int) -> Digest:
    chosen = run.between(segment.start, segment.stop)
    rows = slice(chosen.start, chosen.stop)
    numbers = run.frame_numbers[rows]
    call("write_frames", *_new_frame_tables(run.frames), np.array(numbers, np.int64), data)
    view, frames, spans, pieces = data.data, run.frames, [], []
    columns = numbers, run.names[rows], run.starts[rows], run.bounds[rows]
    for number, name, start, bound in zip(*columns, strict=True):
        dtype, shape, size, head, _ = frames[number]
        at = bound - segment.start + len(head)
        hashed = xxh3_128_hexdigest(xxh3_128_digest(view[at : at + size]) if size else b"")
        pieces.append(Piece(name, dtype, shape, offset + at, hashed, start))
        spans.append((name, dtype, segment.position + at, size))
    return Digest(crc_of(view), tuple(spans), pieces=tuple(pieces))


@lru_cache(16)  # the ranks' files mostly have the same frames
def _new_frame_tables(frames: tuple[TensorFrame, ...]) -> tuple[Array, Array]:
    """The `NewFrame`s of `native/core.h`, and their patterns."""
    rows, patterns = [], bytearray()
    for _, _, size, head, tail in frames:
        (first, _), (second, _) = tail.crcs
        rows.append((len(head), size, tail.nbytes, len(patterns), first, second))
        patterns += head + tail.data
    return np.array(rows, np.int64), np.frombuffer(patterns, np.uint8)


class FileHasher:
    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._tensor_crcs: list[int] = []
        self._size = self._crc = 0
        self._hash = xxh3_128()

    def add(self, slab: Slab, digests: list[Digest], buffer: memoryview) -> None:
        """Add the next slab. Also write its literal bytes, which may hold CRCs, into `buffer`."""
        for segment, found in zip(slab.segments, digests, strict=True):
            crc = found.crc
            if isinstance(segment.section, RawBytes):
                crc = self._add_literal(segment, segment.section, buffer)
            elif isinstance(segment.section, TensorBytes):
                self._add_tensor(segment, segment.section, found)
            self._pieces += found.pieces
            self._crc = crc32_combine(self._crc, crc, segment.size)
            self._size += segment.size

    def record(self) -> FileRecord:
        return {"size": self._size, "crc32": f"{self._crc:08x}", "tensors": self._pieces}

    def _add_literal(self, segment: Segment, literal: RawBytes, buffer: memoryview) -> int:
        data = bytearray(literal.data) if literal.crcs else literal.data
        for at, back in literal.crcs:
            assert isinstance(data, bytearray)
            data[at : at + 4] = self._tensor_crcs[-back].to_bytes(4, "little")
        wanted = memoryview(data)[segment.start : segment.stop]
        buffer[segment.position : segment.position + segment.size] = wanted
        return crc32(wanted)

    def _add_tensor(self, segment: Segment, tensor: TensorBytes, found: Digest) -> None:
        if segment.start == 0:
            self._hash.reset()
            self._tensor_crcs.append(0)
        self._hash.update(found.blocks)
        self._tensor_crcs[-1] = crc32_combine(self._tensor_crcs[-1], found.crc, segment.size)
        if tensor.region and segment.stop == tensor.nbytes:
            box, flat = tensor.region
            stored = tensor.name, tensor.node.dtype.name, box.shape, self._size - segment.start
            start = box.start if any(box.start) else ()
            self._pieces.append(Piece(*stored, self._hash.hexdigest(), start, flat or ()))
