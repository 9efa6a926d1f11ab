"""The frame of a chunk: the bytes of its archive before and after its elements.

DCP's archives of one form differ only in their elements, in a random id, and in the CRCs of those
two. So one archive is parsed, and the others are compared with it.
"""

from typing import NamedTuple

from ckptcore.containers.copies import Form
from ckptcore.containers.dcp_item import Archived
from ckptcore.containers.zipread import Zip
from ckptcore.errors import CkptError, parsing
from ckptcore.storage.base import PatchedFile
from ckptcore.tensors.reader import Reader
from ckptcore.util.sizes import KiB

_ELEMENTS, _RANDOM_ID = "data/0", ".data/serialization_id"
_LONGEST = 16 * KiB


class FramePattern(NamedTuple):
    """The sizes of the head and the tail, and what they must hold.

    Attributes:
        crc_in_tail: Where the tail holds the CRC of the elements, or -1.
        pattern: The head and the tail, and then a mask that is 0 for each byte that may differ.
    """

    head: int = 0
    tail: int = 0
    crc_in_tail: int = -1
    pattern: bytes = b""


def learn_frame(form: Form, url: str, offset: int, reader: Reader) -> FramePattern | None:
    """The frame of one chunk, or None unless the chunk is sound and its elements are row-major."""
    if form.is_bare:
        return FramePattern()
    if not 0 < form.length - form.nbytes < _LONGEST:
        return None
    try:
        with parsing(url):
            return _learn(Archived(form.dtype, form.shape, url, offset, form.length, False), reader)
    except CkptError:  # reading this chunk will raise it again, and name the tensor
        return None


def _learn(chunk: Archived, reader: Reader) -> FramePattern | None:
    stored, size = chunk.locate(reader), chunk.nbytes
    if not (stored and stored.is_dense(chunk.shape) and stored.blob.size == size):
        return None
    head = stored.blob.offset - chunk.offset
    ends = (chunk.offset, head), (stored.blob.offset + size, chunk.length - head - size)
    file = PatchedFile(reader.file(chunk.url), ends)
    archive, expected = Zip(file, chunk.offset, chunk.length), b"".join(file.read(*e) for e in ends)
    if archive.blob(_ELEMENTS).offset != stored.blob.offset:
        return None
    varying = [(at, 4) for at in archive.places_of_crc(_ELEMENTS)]
    if _RANDOM_ID in archive.members:
        random_id = archive.blob(_RANDOM_ID)
        varying += [(at, 4) for at in archive.places_of_crc(_RANDOM_ID)]
        varying.append((random_id.offset - chunk.offset, random_id.size))
    mask = bytearray(b"\xff" * len(expected))
    for start, length in varying:
        in_frame = start if start < head else start - size
        mask[in_frame : in_frame + length] = bytes(length)
    crc_in_tail = archive.places_of_crc(_ELEMENTS)[0] - head - size
    if len(mask) != len(expected) or crc_in_tail < 0:
        return None
    has_crc = stored.blob.crc is not None
    return FramePattern(head, len(expected) - head, crc_in_tail if has_crc else -1, expected + mask)
