"""What the rest of ckptcore needs from storage. Failures are `OSError`s."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from ckptcore.errors import IncompleteError
from ckptcore.storage.background import Allowance


class Entry(NamedTuple):
    """A file or a folder, as a listing shows it."""

    url: str
    size: int
    stamp: str  # changes with the content; on a local disk also with the mode and the link count
    modified: float  # Unix time
    is_folder: bool = False


class File(ABC):
    """An open file that any thread may read at any offset."""

    url: str
    is_remote = False

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, or raise."""

    def read_spaced(self, offset: int, memory: memoryview, length: int, pitch: int) -> None:
        """Read consecutive stretches of `length` bytes to every `pitch`th byte of `memory`."""
        for number, at in enumerate(range(0, len(memory), pitch)):
            self.read_into(offset + number * length, memory[at : at + length])

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def cut_short(self, needed: int) -> IncompleteError:
        return IncompleteError(
            f"{self.url} is cut short: it ends before byte {needed}.",
            "Let the save finish, or copy the file again.",
        )


class MemoryFile(File):
    """The bytes of a file from `base` on, already fetched."""

    def __init__(self, url: str, data: bytes, base: int = 0) -> None:
        self.url, self.data, self.base = url, data, base

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read(self, offset: int, size: int) -> bytes:
        start = offset - self.base
        if start < 0 or start + size > len(self.data):
            raise self.cut_short(offset + size)
        return self.data[start : start + size]


class PatchedFile(File):
    """A file of which some ranges are kept in memory."""

    def __init__(self, file: File, stretches: Iterable[tuple[int, int]]) -> None:
        """Read the `stretches` now. Each stretch is an offset and a size."""
        self.url, self._file = file.url, file
        self._held = [(offset, file.read(offset, size)) for offset, size in stretches]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read(self, offset: int, size: int) -> bytes:
        for base, data in self._held:
            if base <= offset <= base + len(data) - size:
                return data[offset - base : offset - base + size]
        return self._file.read(offset, size)


class Sink(ABC):
    """A file being written. The file gets its name in `commit`, when it is whole and durable."""

    in_order = False  # whether `write` must be called in the order of the offsets
    upload_id: str | None = None  # lets a later run abort the upload of a killed writer
    # Set by `commit`, if possible: the file holds the written bytes whenever it has this stamp.
    verified_stamp: str | None = None
    crc: int | None = None  # of what was sent, if the sink copies the data before it sends it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Commit the file if the block succeeded, and discard the file otherwise."""
        committed = False
        try:
            if error is None:
                self.commit()
                committed = True
        finally:
            if not committed:
                self.discard()

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Write `data` at `offset`. The caller may reuse `data` as soon as the call returns."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...


class Store(ABC):
    @abstractmethod
    def stat(self, url: str) -> Entry | None: ...

    @abstractmethod
    def entries(self, url: str) -> dict[str, Entry]:
        """List a folder's files and folders by name. A missing folder is empty."""

    @abstractmethod
    def open(self, url: str, once: bool = False) -> File:
        """Open a file. `once` says that no byte is read again, so caching would gain nothing."""

    @abstractmethod
    def create(self, url: str, size: int, scratch: str, allowance: Allowance) -> Sink:
        """Begin a file. Until the commit, the file's data may lie in the folder `scratch`.

        `allowance` bounds what waits in memory to be sent.
        """

    @abstractmethod
    def write_bytes(self, url: str, data: bytes) -> None:
        """Write a small file, whole or not at all."""

    @abstractmethod
    def write_new(self, url: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several simultaneous callers, only one gets True."""

    @abstractmethod
    def make_folder(self, url: str) -> None: ...

    @abstractmethod
    def remove(self, url: str) -> None:
        """Remove a file, or a folder with its contents. A missing URL is no error."""

    def pin(self, url: str) -> str:
        """Return the URL of the present revision. Most stores have no revisions."""
        return url

    def stat_all(self, files: Iterable[str]) -> dict[str, Entry]:
        """Return the entries of the `files` that exist, by URL."""
        return {entry.url: entry for entry in map(self.stat, files) if entry}

    def walk(self, url: str) -> Iterator[Entry]:
        """Yield every file below a folder."""
        for entry in self.entries(url).values():
            if entry.is_folder:
                yield from self.walk(entry.url)
            else:
                yield entry
