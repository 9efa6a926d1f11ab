"""The state that nodes share while reading: open files, held blocks and the tracker of CRCs."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast

from ckptcore.errors import Stopped
from ckptcore.storage import store
from ckptcore.storage.base import File
from ckptcore.tensors.crc_tracker import CrcTracker
from ckptcore.tensors.kept import KeptArrays, SharedResults
from ckptcore.tensors.kernels import Sums
from ckptcore.tensors.transposing import Budget, Transposer
from ckptcore.util.sizes import KiB, MiB

T = TypeVar("T")

REMOTE_GAP = MiB  # a smaller gap between rows on a remote store is read and dropped
_KEPT_FACTORS = 32 * MiB
_OPEN_FILES = 16  # per reader; a few readers stay far below `ulimit -n 256`
# Pieces stay open while slabs pass through them, which is one per rank if they are columns.
_OPEN_PIECES = {False: 16_384, True: 64}  # by whether each holds data


class Extent(NamedTuple):
    """Bytes of a file that a read will need."""

    url: str
    offset: int
    size: int
    is_framing: bool = False  # needed only to open a piece, so only by the piece's first read


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.tensor = ""
        self.fetched: Mapping[str, File] = {}


_thread = _PerThread()


@contextmanager
def reading_from(fetched: Mapping[str, File]) -> Iterator[None]:
    """In the block, this thread's readers use the `fetched` files in place of opening URLs."""
    _thread.fetched = fetched
    try:
        yield
    finally:
        _thread.fetched = {}


@dataclass
class _Opened:
    unread: int
    value: object = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Reader:
    """Shared by the threads that read for one purpose, such as one output file.

    `slab` bounds any single scratch buffer; its default is for the small reads outside a pool.
    Between the rows of a box, a gap of `skip` bytes or more on a local disk is skipped, and a
    smaller one is read and dropped, which is faster. `once` says that nothing will be read again.
    `budget` is for transposing.
    """

    def __init__(
        self,
        slab: int = 4 * MiB,
        stop: threading.Event | None = None,
        skip: int = 32 * KiB,
        once: bool = False,
        budget: Budget | None = None,
    ) -> None:
        self.slab, self._skip = slab, skip
        self.crc_tracker = CrcTracker()
        self.transposer = Transposer(slab, budget or Budget())
        self.factors = KeptArrays(_KEPT_FACTORS)  # by weight and strip, until its scales are read
        self.maxima = SharedResults()  # of whole weights
        self.sums: dict[str, Sums] = {}  # of each tensor that was quantized
        self._stop = stop or threading.Event()
        self._open = lru_cache(_OPEN_FILES)(lambda url: store(url).open(url, once))
        self._pieces: dict[bool, dict[Hashable, _Opened]] = {False: {}, True: {}}
        self._numbers: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    @property
    def tensor(self) -> str:
        """The name of what this thread is reading, for messages."""
        return _thread.tensor

    @tensor.setter
    def tensor(self, name: str) -> None:
        _thread.tensor = name

    def add_sums(self, sums: Sums) -> None:
        with self._lock:
            self.sums[self.tensor] = sums.plus(self.sums.get(self.tensor, Sums()))

    def number_of(self, key: Hashable) -> int:
        """A number that stands for a key which is slow to compare, such as a node."""
        with self._lock:
            return self._numbers.setdefault(key, len(self._numbers))

    def skips(self, file: File, gap: int) -> bool:
        return gap >= (REMOTE_GAP if file.is_remote else self._skip)

    def raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise Stopped("Stopped.")

    def file(self, url: str) -> File:
        self.raise_if_stopped()
        return _thread.fetched.get(url) or self._open(url)

    def opened(
        self, key: Hashable, open_it: Callable[[], T], total: int, taking: int, holds_data: bool
    ) -> T:
        """Open a piece once with `open_it`, and keep it until `total` elements have been taken."""
        pieces = self._pieces[holds_data]
        with self._lock:
            piece = pieces.pop(key, None) or _Opened(total)
            piece.unread -= taking
            if piece.unread > 0:
                pieces[key] = piece
            if len(pieces) > _OPEN_PIECES[holds_data]:
                del pieces[next(iter(pieces))]
        with piece.lock:
            if piece.value is None:
                piece.value = open_it()
            return cast(T, piece.value)
