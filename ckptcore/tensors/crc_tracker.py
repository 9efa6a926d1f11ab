"""Checks stored CRCs while the data passes by, in whatever order and by whichever thread."""

import threading
from dataclasses import dataclass, field

from ckptcore.tensors.checksums import Blob, Stretch, crc_of, joined_crc, without_overlaps
from ckptcore.tensors.stretches import Account, Stretches

_FEWEST_JOINED = 4096  # rows; joining fewer would cost more time than it saves memory


@dataclass(slots=True)
class _Progress:
    tensor: str
    stretches: list[Stretch] = field(default_factory=list)
    seen: int = 0
    unseen: int = 0  # bytes that were read, but in pieces too small to keep track of


class CrcTracker:
    """Collects the CRCs of what is read. A blob is checked once all of its bytes have been seen."""

    def __init__(self) -> None:
        self._progress: dict[Blob, _Progress] = {}
        self._deferred: list[Stretches] = []
        self._room = _FEWEST_JOINED  # for more deferred rows, until they are joined
        self._lock = threading.Lock()

    def note(self, blob: Blob, start: int, data: memoryview, tensor: str) -> None:
        if blob.crc is not None:
            self.note_stretch(blob, Stretch(start, start + len(data), crc_of(data)), tensor)

    def note_stretch(self, blob: Blob, stretch: Stretch, tensor: str) -> None:
        if stretch.size == blob.size:
            blob.check(stretch.crc)
            return
        with self._lock:
            if (progress := self._progress.get(blob)) is None:
                progress = self._progress[blob] = _Progress(tensor)
            progress.stretches.append(stretch)
            progress.seen += stretch.size
            parts = progress.stretches
            if progress.seen == blob.size and len(without_overlaps(parts)) == len(parts):
                del self._progress[blob]
                blob.check(joined_crc(parts))

    def note_unseen(self, blob: Blob, size: int, tensor: str) -> None:
        """Record that `size` bytes were used without a CRC, so the blob must be read again."""
        if blob.crc is not None:
            with self._lock:
                self._progress.setdefault(blob, _Progress(tensor)).unseen += size

    def defer(self, stretches: Stretches) -> None:
        """Keep many stretches for a bulk join. `unsettled` checks their blobs at the latest."""
        if not len(stretches.rows):
            return
        with self._lock:
            self._deferred.append(stretches)
            self._room -= len(stretches.rows)
            if self._room < 0:
                self._deferred = [Stretches.join_and_check(self._deferred)]
                self._room = max(_FEWEST_JOINED, len(self._deferred[0].rows))

    def unsettled(self, least_share: float = 0) -> Stretches:
        """Check the blobs that are whole by now, and return the stretches of the others.

        A blob is left out if less than `least_share` of it was read, unless it was deferred.
        """
        accounts = [
            Account(blob, progress.tensor, without_overlaps(progress.stretches))
            for blob, progress in self._progress.items()
            if progress.seen + progress.unseen >= least_share * blob.size
        ]
        return Stretches.join_and_check([Stretches.of(accounts), *self._deferred])
