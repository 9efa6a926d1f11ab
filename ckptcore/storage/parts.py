"""Uploads a file in equal parts, several at a time, while the next parts are being made."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from zlib_ng.zlib_ng import crc32

from ckptcore.errors import Stopped
from ckptcore.storage.background import Allowance, Requests, stopping_after, wait_for
from ckptcore.storage.base import Sink
from ckptcore.util.sizes import MiB

LEAST_PART = 8 * MiB  # above S3's smallest, and enough to make a request's cost small
_MOST_PARTS = 10_000  # S3's limit, which is below Azure's
_ABORT_SECONDS = 2  # a later run clears what is left


def part_size(size: int, least: int = LEAST_PART) -> int:
    """The size of every part but the last. Cloudflare R2 insists on equal parts."""
    return max(least, -(-size // (_MOST_PARTS * MiB)) * MiB)


class Upload(ABC):
    """One store's way to make a file from parts. The file has no name until `complete`."""

    id: str | None = None  # if the store can list unfinished uploads

    @abstractmethod
    def put(self, number: int, data: bytearray) -> None:
        """Store a part, counted from 0. Called from many threads."""

    @abstractmethod
    def complete(self, count: int) -> None: ...

    def verified_stamp(self) -> str | None:
        """The stamp that the store would compute from exactly the uploaded bytes, if it does."""
        return None

    @abstractmethod
    def abort(self) -> None: ...

    def give_up(self) -> None:
        with suppress(OSError, Stopped), stopping_after(_ABORT_SECONDS):
            self.abort()


class PartSink(Sink):
    in_order = True

    def __init__(self, upload: Upload, size: int, allowance: Allowance) -> None:
        self.upload_id = upload.id
        self._upload, self._size, self._allowance = upload, size, allowance
        self._requests, self._part_size = Requests(), part_size(size)
        self._sent: deque[Future[None]] = deque()
        self._part = bytearray()

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            number, at = divmod(offset, self._part_size)
            if at == 0:
                self._part = bytearray(min(self._part_size, self._size - offset))
            count = min(len(data), len(self._part) - at)
            if count <= 0:
                raise ValueError("more was written than the file has")
            memoryview(self._part)[at : at + count] = data[:count]
            offset, data = offset + count, data[count:]
            if at + count == len(self._part):
                self._send(number)

    def _send(self, number: int) -> None:
        size, self.crc = len(self._part), crc32(self._part, self.crc or 0)
        self._allowance.take(size)
        self._sent.append(self._requests.start(partial(self._upload.put, number, self._part)))
        self._sent[-1].add_done_callback(lambda _: self._allowance.give(size))
        self._part = bytearray()
        while self._sent and self._sent[0].done():
            self._sent.popleft().result()

    def commit(self) -> None:
        for future in self._sent:
            wait_for(future)
        self._upload.complete(-(-self._size // self._part_size))
        self.verified_stamp = self._upload.verified_stamp()

    def discard(self) -> None:
        self._requests.close()
        self._upload.give_up()


class SmallSink(Sink):
    """Uploads a file that fits one part in a single request."""

    def __init__(self, put: Callable[[bytes], None], size: int) -> None:
        self._put, self._data = put, bytearray(size)

    def write(self, offset: int, data: memoryview) -> None:
        self._data[offset : offset + len(data)] = data

    def commit(self) -> None:
        self._put(bytes(self._data))

    def discard(self) -> None:
        self._data.clear()
