"""Combines the hashes of a file's slabs, in order, into the file's record for the manifest."""

from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_digest
from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptcore.containers.layout import RawBytes, TensorBytes
from ckptcore.containers.manifest import FileRecord, Piece
from ckptcore.engine.slabs import BLOCK, Segment, Slab


class Digest(NamedTuple):
    """The CRC and the block hashes of one segment of a tensor."""

    crc: int
    blocks: bytes

    @staticmethod
    def of(data: memoryview) -> "Digest":
        blocks = (xxh3_128_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))
        return Digest(crc32(data), b"".join(blocks))


class FileHasher:
    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._tensor_crcs: list[int] = []
        self._size = self._crc = 0
        self._hash = xxh3_128()

    def add(self, slab: Slab, digests: list[Digest | None], buffer: memoryview) -> None:
        """Add the next slab. Also write its literal bytes, which may hold CRCs, into `buffer`."""
        for segment, digest in zip(slab.segments, digests, strict=True):
            if isinstance(segment.section, RawBytes):
                crc = self._add_literal(segment, segment.section, buffer)
            else:
                assert digest is not None
                crc = self._add_tensor(segment, segment.section, digest)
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

    def _add_tensor(self, segment: Segment, tensor: TensorBytes, digest: Digest) -> int:
        if segment.start == 0:
            self._hash.reset()
            self._tensor_crcs.append(0)
        self._hash.update(digest.blocks)
        self._tensor_crcs[-1] = crc32_combine(self._tensor_crcs[-1], digest.crc, segment.size)
        if tensor.region and segment.stop == tensor.nbytes:
            box, flat = tensor.region
            piece: Piece = {
                "name": tensor.name,
                "dtype": tensor.node.dtype.name,
                "shape": list(box.shape),
                "offset": self._size - segment.start,
                "hash": self._hash.hexdigest(),
            }
            if any(box.start):
                piece["start"] = list(box.start)
            if flat:
                piece["flat"] = list(flat)
            self._pieces.append(piece)
        return digest.crc
