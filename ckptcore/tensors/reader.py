"""What nodes read through: open files, held blocks and the tracker of CRCs."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar, cast

from ckptcore.errors import Stopped
from ckptcore.storage import store
from ckptcore.storage.base import File, MemoryFile
from ckptcore.tensors.checksums import Blob, CrcTracker
from ckptcore.tensors.transposing import Budget, Transposer
from ckptcore.util.sizes import KiB, MiB

T = TypeVar("T")

SMALL = 256 * KiB  # below this, a request costs more than its bytes
_OPEN_FILES = 16  # per reader; a few readers stay far below `ulimit -n 256`
_OPEN_PIECES = 64
_MERGE_GAP = 4 * KiB  # bridges the framing between neighbouring tensors, and little else


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.tensor = ""
        self.fetched: dict[str, list[MemoryFile]] = {}


_thread = _PerThread()


@dataclass
class _Opened:
    unread: int
    value: object = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Reader:
    """Shared by the threads that read for one purpose, such as one output file.

    `slab` bounds any single scratch buffer. Between the rows of a box, a gap of `skip` bytes or
    more on a local disk is skipped, and a smaller one is read and dropped, which is faster.
    `once` says that nothing will be read again. `budget` is for transposing.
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
        self._stop = stop or threading.Event()
        self._open = lru_cache(_OPEN_FILES)(lambda url: store(url).open(url, once))
        self._pieces: dict[Hashable, _Opened] = {}
        self._lock = threading.Lock()

    @property
    def tensor(self) -> str:
        """The name of what this thread is reading, for messages."""
        return _thread.tensor

    @tensor.setter
    def tensor(self, name: str) -> None:
        _thread.tensor = name

    def skips(self, url: str, gap: int) -> bool:
        return gap >= (self._skip if store(url).is_local else MiB)

    def file(self, extent: Blob) -> File:
        """Something to read `extent` from."""
        if self._stop.is_set():
            raise Stopped("Stopped.")
        if runs := _thread.fetched.get(extent.url):
            run = runs[bisect_right(runs, extent.offset, key=lambda r: r.base) - 1]
            if run.base <= extent.offset <= run.base + len(run.data) - extent.size:
                return run
        return self._open(extent.url)

    @contextmanager
    def prefetched(self, extents: Iterable[Blob]) -> Iterator[None]:
        """Fetch the small ones of `extents` for this thread: merged, and all at once."""
        runs = _merged((e for e in extents if 0 < e.size <= SMALL), budget=2 * self.slab)

        def fetch(run: Blob) -> MemoryFile:
            return MemoryFile(run.url, self.file(run).read(run.offset, run.size), run.offset)

        fetched: dict[str, list[MemoryFile]] = {}
        with ThreadPoolExecutor(8) as pool:
            for file in pool.map(fetch, runs):
                fetched.setdefault(file.url, []).append(file)
        _thread.fetched = fetched
        try:
            yield
        finally:
            _thread.fetched = {}

    def opened(self, key: Hashable, open_it: Callable[[], T], total: int, taking: int) -> T:
        """`open_it()`, done once and kept until `total` elements of it have been taken."""
        with self._lock:
            piece = self._pieces.pop(key, None) or _Opened(total)
            piece.unread -= taking
            if piece.unread > 0:
                self._pieces[key] = piece
            if len(self._pieces) > _OPEN_PIECES:
                del self._pieces[next(iter(self._pieces))]
        with piece.lock:
            if piece.value is None:
                piece.value = open_it()
            return cast(T, piece.value)


def _merged(extents: Iterable[Blob], budget: int) -> list[Blob]:
    runs: list[Blob] = []
    for url, offset, size in sorted({extent[:3] for extent in extents}):
        if runs and runs[-1].url == url and offset <= runs[-1].offset + runs[-1].size + _MERGE_GAP:
            last = runs.pop()
            budget += last.size
            offset, size = last.offset, max(last.size, offset + size - last.offset)
        runs.append(Blob(url, offset, size))
        budget -= size
        if budget < 0:
            break
    return runs
