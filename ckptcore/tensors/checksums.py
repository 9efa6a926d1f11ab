"""CRCs of stored bytes, and of their parts."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptcore.errors import SourceError
from ckptcore.native.library import call
from ckptcore.storage.base import File
from ckptcore.util.sizes import KiB, MiB

_SHORT = 64 * KiB
_STEP = MiB  # of a blob's unread rest; on a remote store, dozens are checked at once


class Blob(NamedTuple):
    """A range of a file, and its CRC-32 where the format keeps one."""

    url: str
    offset: int
    size: int
    crc: int | None = None

    def check(self, actual: int) -> None:
        if self.crc is not None and actual != self.crc:
            raise SourceError(
                f"{self.url} is corrupt: bytes {self.offset} to {self.offset + self.size} have "
                f"the CRC {actual:08x}, but were saved with {self.crc:08x}.",
                "Restore the file from another copy.",
            )


class Stretch(NamedTuple):
    """The CRC of a part of a blob."""

    start: int
    stop: int
    crc: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def crc_of(data: memoryview) -> int:
    """The CRC-32 of tensors' bytes. The compiled core is twice as fast as zlib-ng, once started."""
    return crc32(data) if len(data) < _SHORT else call("checksum", np.frombuffer(data, "u1"))


def without_overlaps(stretches: Iterable[Stretch]) -> list[Stretch]:
    """Sort stretches, and drop each one that overlaps an earlier one."""
    kept: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda s: (s.start, -s.stop)):
        if not kept or stretch.start >= kept[-1].stop:
            kept.append(stretch)
    return kept


def joined_crc(stretches: Iterable[Stretch]) -> int:
    """The CRC of a blob, from stretches that cover it exactly once."""
    crc = 0
    for stretch in sorted(stretches):
        crc = crc32_combine(crc, stretch.crc, stretch.size)
    return crc


def check_rest(
    file: File,
    blob: Blob,
    read: Iterable[Stretch] = (),
    raise_if_stopped: Callable[[], None] = lambda: None,
) -> None:
    """Read the parts of a blob that are not `read` yet, and check the blob's CRC."""
    known = without_overlaps(read)
    for start, stop in list(_gaps(known, blob.size)):
        raise_if_stopped()
        known.append(Stretch(start, stop, crc32(file.read(blob.offset + start, stop - start))))
    blob.check(joined_crc(known))


def _gaps(known: list[Stretch], size: int) -> Iterator[tuple[int, int]]:
    position = 0
    for start, stop, _ in (*known, Stretch(size, size, 0)):
        for at in range(position, start, _STEP):
            yield at, min(at + _STEP, start)
        position = stop
