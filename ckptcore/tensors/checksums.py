"""Checks stored CRCs while the data passes by, in whatever order and by whichever thread."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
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
    """A stretch of a file, and its CRC-32 where the format keeps one."""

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


class Unsettled(NamedTuple):
    """A blob that was read only in part, so its CRC is still unchecked."""

    blob: Blob
    tensor: str
    stretches: list[Stretch]


@dataclass(slots=True)
class _Account:
    tensor: str
    stretches: list[Stretch] = field(default_factory=list)
    seen: int = 0
    unseen: int = 0  # bytes that were read, but in pieces too small to keep track of


class CrcTracker:
    """Collects the CRCs of what is read. A blob is checked once all of its bytes have been seen."""

    def __init__(self) -> None:
        self._accounts: dict[Blob, _Account] = {}
        self._lock = threading.Lock()

    def note(self, blob: Blob, start: int, data: memoryview, tensor: str) -> None:
        if blob.crc is not None:
            self.note_stretch(blob, Stretch(start, start + len(data), crc_of(data)), tensor)

    def note_stretch(self, blob: Blob, stretch: Stretch, tensor: str) -> None:
        size = stretch.stop - stretch.start
        if size == blob.size:
            blob.check(stretch.crc)
            return
        with self._lock:
            if (account := self._accounts.get(blob)) is None:
                account = self._accounts[blob] = _Account(tensor)
            account.stretches.append(stretch)
            account.seen += size
            if account.seen == blob.size:
                first = join_stretches(account.stretches)[0]
                if first[:2] == (0, blob.size):
                    del self._accounts[blob]
                    blob.check(first.crc)

    def note_unseen(self, blob: Blob, size: int, tensor: str) -> None:
        """Record that `size` bytes were used without a CRC, so the blob must be read again."""
        if blob.crc is not None:
            with self._lock:
                self._accounts.setdefault(blob, _Account(tensor)).unseen += size

    def unsettled(self, least_share: float = 0) -> list[Unsettled]:
        """List the unchecked blobs of which at least `least_share` was read."""
        return [
            Unsettled(blob, account.tensor, join_stretches(account.stretches))
            for blob, account in self._accounts.items()
            if account.seen + account.unseen >= least_share * blob.size
        ]


def crc_of(data: memoryview) -> int:
    """The CRC-32 of tensors' bytes. The compiled core is twice as fast as zlib-ng, once started."""
    return crc32(data) if len(data) < _SHORT else call("checksum", np.frombuffer(data, "u1"))


def join_stretches(stretches: list[Stretch]) -> list[Stretch]:
    """Sort stretches, join the neighbours, and drop each stretch that overlaps an earlier one."""
    if len(stretches) < 2:
        return list(stretches)
    result: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda s: (s.start, -s.stop)):
        if not result or stretch.start > result[-1].stop:
            result.append(stretch)
        elif stretch.start == result[-1].stop:
            crc = crc32_combine(result[-1].crc, stretch.crc, stretch.stop - stretch.start)
            result[-1] = Stretch(result[-1].start, stretch.stop, crc)
    return result


def merge_accounts(accounts: Iterable[Unsettled]) -> list[Unsettled]:
    """Merge the accounts of several readers into one account per blob."""
    by_blob: dict[Blob, Unsettled] = {}
    for blob, tensor, stretches in accounts:
        if blob not in by_blob:
            by_blob[blob] = Unsettled(blob, tensor, [])
        by_blob[blob].stretches.extend(stretches)
    return list(by_blob.values())


def check_rest(
    file: File, account: Unsettled, raise_if_stopped: Callable[[], None] = lambda: None
) -> None:
    """Read the unread parts of a blob, and check the blob's CRC."""
    blob, known = account.blob, join_stretches(account.stretches)
    for start, stop in list(_gaps(known, blob.size)):
        raise_if_stopped()
        known.append(Stretch(start, stop, crc32(file.read(blob.offset + start, stop - start))))
    blob.check(join_stretches(known)[0].crc if known else 0)


def _gaps(known: list[Stretch], size: int) -> Iterator[tuple[int, int]]:
    position = 0
    for start, stop, _ in (*known, Stretch(size, size, 0)):
        for at in range(position, start, _STEP):
            yield at, min(at + _STEP, start)
        position = stop
