"""Fetches from a remote store what the threads are about to read, so that they need not wait.

Work is taken in batches, and each batch fills one buffer. A tensor has a chunk in every rank's
file, so only many tensors together cover a long range of one file. Batches are therefore large.
"""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

import numpy as np

from ckptcore.errors import CkptError, Stopped
from ckptcore.storage import background, store, urls
from ckptcore.storage.base import File
from ckptcore.tensors.reader import Extent, reading_from
from ckptcore.tensors.scratch import Array
from ckptcore.util.sizes import KiB, MiB

T = TypeVar("T")
Reads = Callable[[T], Iterable[Extent]]

_LARGEST_BUFFER = 128 * MiB
_MOST_BUFFERS = 8  # more buffers would only wait for a free connection
_LARGEST_REQUEST = 8 * MiB
_GAP = 64 * KiB  # fetching a gap of this size is cheaper than making another request
_SURCHARGE = 4 * KiB  # per extent: bounds a batch's number of extents, and leaves room for gaps


class Buffers:
    """The buffers of one pool's batches. Buffers are reused, since fresh pages are slow."""

    def __init__(self, memory: int) -> None:
        self.size = min(max(memory // 2, MiB), _LARGEST_BUFFER)
        self._free: SimpleQueue[Array | None] = SimpleQueue()
        for _ in range(min(max(memory // self.size, 2), _MOST_BUFFERS)):
            self._free.put(None)

    def take(self, wait: bool) -> Array | None:
        while True:
            try:
                buffer = self._free.get(wait, background.PULSE_SECONDS)
                return np.empty(self.size, np.uint8) if buffer is None else buffer
            except Empty:
                if not wait:
                    return None
                background.raise_if_stopped()

    def give(self, buffer: Array | None) -> None:
        """Return a buffer. Pass None in place of one that an abandoned request may still fill."""
        self._free.put(buffer)


@dataclass
class _Range:
    """A range of a file that covers neighbouring extents."""

    url: str
    start: int
    stop: int
    turn: int  # when the first of the extents is needed
    memory: Array = field(init=False)
    requests: list["Future[None]"] = field(default_factory=list)

    def fetch(self, memory: Array, requests: background.Requests) -> None:
        self.memory, file = memory, store(self.url).open(self.url)
        for at in range(0, len(memory), _LARGEST_REQUEST):
            part = memory[at : at + _LARGEST_REQUEST].data
            self.requests.append(requests.start(partial(file.read_into, self.start + at, part)))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        first, last = offset - self.start, offset - self.start + len(buffer)
        for request in self.requests[first // _LARGEST_REQUEST : -(-last // _LARGEST_REQUEST)]:
            background.wait_for(request)
        np.frombuffer(buffer, np.uint8)[:] = self.memory[first:last]


class _FetchedFile(File):
    """A file with fetched ranges. Bytes outside the ranges are read from the store."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self.url = url
        self.ranges: list[_Range] = []

    def read_into(self, offset: int, buffer: memoryview) -> None:
        found = self.ranges[bisect_right(self.ranges, offset, key=lambda r: r.start) - 1]
        if found.start <= offset <= found.stop - len(buffer):
            found.read_into(offset, buffer)
        else:
            store(self.url).open(self.url).read_into(offset, buffer)


@dataclass
class _Batch:
    buffer: Array
    unfinished: int = 0  # items
    files: dict[str, _FetchedFile] = field(default_factory=dict)

    def fetch(self, extents: Iterable[Extent], requests: background.Requests) -> None:
        ranges, at = _join_extents(extents, len(self.buffer)), 0
        for each in ranges:
            self.files.setdefault(each.url, _FetchedFile(each.url)).ranges.append(each)
        for each in sorted(ranges, key=lambda r: r.turn):
            each.fetch(self.buffer[at : at + each.stop - each.start], requests)
            at += each.stop - each.start

    def await_all(self) -> None:
        """Wait for every request. The error of a request that nobody has read is ignored."""
        for request in (q for f in self.files.values() for r in f.ranges for q in r.requests):
            with suppress(OSError, CkptError):
                background.wait_for(request)
            if not request.done():
                raise Stopped("Stopped.")


class ReadAhead(Generic[T]):
    """Hands out `items` in their order. `reads` tells what an item will read."""

    def __init__(self, items: Iterable[T], reads: Reads[T], buffers: Buffers) -> None:
        self._batches, self._has_more = _make_batches(items, reads, buffers.size), True
        self._buffers, self._requests = buffers, background.Requests()
        self._ready: deque[tuple[T, _Batch]] = deque()
        self._begun: dict[int, _Batch] = {}
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[tuple[T, _Batch]]:
        """Yield each item with its batch. Only one thread at a time may take an item."""
        while True:
            while self._begin_batch(wait=not self._ready):
                pass
            if not self._ready:
                return
            yield self._ready.popleft()

    def _begin_batch(self, wait: bool) -> bool:
        if not self._has_more or (buffer := self._buffers.take(wait)) is None:
            return False
        batch = _Batch(buffer)
        self._begun[id(batch)] = batch  # first, so that `close` frees the buffer after an error
        items, extents = next(self._batches, ([], []))
        batch.unfinished, self._has_more = len(items), bool(items)
        if not items:
            self._buffers.give(self._begun.pop(id(batch)).buffer)
        batch.fetch(extents, self._requests)
        self._ready.extend((item, batch) for item in items)
        return self._has_more

    def run(self, work: Callable[[T], None], taken: tuple[T, _Batch]) -> None:
        item, batch = taken
        with reading_from(batch.files):
            work(item)
        with self._lock:
            batch.unfinished -= 1
            if batch.unfinished:
                return
        batch.await_all()
        self._buffers.give(self._begun.pop(id(batch)).buffer)

    def close(self) -> None:
        """Free the buffers. Call this only when no thread is at work."""
        self._requests.close()
        while self._begun:
            self._begun.popitem()
            self._buffers.give(None)


def _make_batches(
    items: Iterable[T], reads: Reads[T], size: int
) -> Iterator[tuple[list[T], list[Extent]]]:
    """Group `items` into batches, each with its extents in the order of need.

    An item that is larger than `size` gets only the extents that fit.
    """
    batch: list[T] = []
    extents: dict[Extent, None] = {}
    framed: set[Extent] = set()  # framing that the batch before fetched, so is not needed again
    framing: set[Extent] = set()
    room = size
    for item in items:
        own = list(dict.fromkeys(reads(item)))
        cost = sum(e.size + _SURCHARGE for e in own if e not in extents and e not in framed)
        if batch and cost + _SURCHARGE > room:
            yield batch, list(extents)
            batch, extents, framed, framing, room = [], {}, framing, set(), size
        batch.append(item)
        room -= _SURCHARGE
        framing.update(extent for extent in own if extent.is_framing)
        for extent in own:
            if extent not in extents and extent not in framed and room > 0:
                extents[extent._replace(size=min(extent.size, room))] = None
                room -= extent.size + _SURCHARGE
    if batch:
        yield batch, list(extents)


def _join_extents(extents: Iterable[Extent], size: int) -> list[_Range]:
    """Join extents into ranges, by file and offset. Bridge gaps while all fits in `size` bytes."""
    far = [(e, turn) for turn, e in enumerate(extents) if e.size and not urls.is_local(e.url)]
    spare = size - sum(extent.size for extent, _ in far)
    ranges: list[_Range] = []
    for (url, offset, length, _), turn in sorted(far):
        last = ranges[-1] if ranges and ranges[-1].url == url else None
        if last and offset - last.stop <= min(_GAP, spare):
            spare -= max(offset - last.stop, 0)
            last.stop, last.turn = max(last.stop, offset + length), min(last.turn, turn)
        else:
            ranges.append(_Range(url, offset, offset + length, turn))
    return ranges
