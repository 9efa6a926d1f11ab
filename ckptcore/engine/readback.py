"""Reads one stored file back and compares the file with its record in the manifest."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest
from zlib_ng.zlib_ng import crc32_combine

from ckptcore.containers.manifest import BLOCK, FileRecord
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.slabs import Look, Span
from ckptcore.errors import IncompleteError, VerificationError, some
from ckptcore.storage import store
from ckptcore.tensors.checksums import crc_of
from ckptcore.tensors.reader import Extent
from ckptcore.tensors.scratch import scratch


class _Stretch(NamedTuple):
    """What one thread reads at a time, and the tensors' blocks in it."""

    offset: int
    size: int
    blocks: list[Span]


class _Found(NamedTuple):
    size: int
    crc: int
    digests: list[bytes]


def read_back(url: str, record: FileRecord, pool: WorkerPool, look: Look | None = None) -> None:
    """Check every byte of a file. `look` is called with the elements of every tensor."""
    entry = store(url).stat(url)
    if entry is None or entry.size != record["size"]:
        state = "is missing" if entry is None else f"has {entry.size} bytes, not {record['size']}"
        raise VerificationError(f"{url} {state}.")
    try:
        found = _read(url, record, pool, look)
    except IncompleteError as error:
        raise VerificationError(f"{url} shrank while it was being verified.") from error
    digests = (digest for stretch in found for digest in stretch.digests)
    changed = [
        piece.name
        for piece in record["tensors"]
        if xxh3_128_hexdigest(b"".join(islice(digests, -(-piece.nbytes // BLOCK)))) != piece.hash
    ]
    if changed:
        raise VerificationError(f"{url} is corrupt: the bytes of {some(changed)} have changed.")
    crc = 0
    for stretch in found:
        crc = crc32_combine(crc, stretch.crc, stretch.size)
    if f"{crc:08x}" != record["crc32"]:
        raise VerificationError(f"{url} has changed since it was written, outside its tensors.")


def matches_record(url: str, record: FileRecord, pool: WorkerPool) -> bool:
    """Whether the file exists and has exactly the recorded bytes."""
    try:
        read_back(url, record, pool)
    except (VerificationError, FileNotFoundError):
        return False
    return True


def _read(url: str, record: FileRecord, pool: WorkerPool, look: Look | None) -> list[_Found]:
    reader, found = pool.reader(once=True), {}

    def read(stretch: _Stretch) -> None:
        with scratch((pool.slab + BLOCK,), np.uint8) as buffer:
            data = buffer[: stretch.size]
            reader.file(url).read_into(stretch.offset, view := data.data)
            digests = [xxh3_128_digest(view[at : at + size]) for _, _, at, size in stretch.blocks]
            found[stretch.offset] = _Found(stretch.size, crc_of(view), digests)
            if look:
                look(data, stretch.blocks)
        pool.advance(stretch.size)

    pool.each(read, _stretches(record, pool.slab), lambda s: [Extent(url, s.offset, s.size)])
    return [found[offset] for offset in sorted(found)]


def _stretches(record: FileRecord, slab: int) -> Iterator[_Stretch]:
    """Cut the file into stretches of `slab` to `slab + BLOCK` bytes, but never inside a block."""
    start = end = 0  # of the current stretch, and of its last block
    blocks: list[Span] = []
    for piece in record["tensors"]:
        stop = piece.offset + piece.nbytes
        for at in range(piece.offset, stop, BLOCK):
            while at >= start + slab:
                size = max(end - start, slab)
                yield _Stretch(start, size, blocks)
                start, blocks = start + size, []
            end = min(at + BLOCK, stop)
            blocks.append((piece.name, piece.dtype, at - start, end - at))
    while start < record["size"]:
        size = min(max(end - start, slab), record["size"] - start)
        yield _Stretch(start, size, blocks)
        start, blocks = start + size, []
