"""What the rest of ckptcore needs from storage. Failures are `OSError`s."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from ckptcore.errors import IncompleteError
from ckptcore.storage.background import Allowance


class Entry(NamedTuple):
    url: str
    size: int
    stamp: str  # changes when the content does, and on a local disk also with mode and links
    modified: float  # Unix time
    is_folder: bool = False


class File(ABC):
    """Reads at any offset, from any thread."""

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
            f"{self.url} is cut short: it ends before byte {needed}. "
            "Let the save finish, or copy the file again."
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
    """A file of which some stretches are at hand."""

    def __init__(self, file: File, stretches: Iterable[tuple[int, int]]) -> None:
        """Reads each offset and size now."""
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
    """A file being written. It has no name until `commit`, and then it is whole and durable."""

    in_order = False  # whether `write` must be called in the order of the offsets
    upload_id: str | None = None  # by which the store lists what a killed writer leaves

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Commits only if the block succeeded."""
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
        """`data` may be reused as soon as this returns."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...


class Store(ABC):
    @abstractmethod
    def stat(self, url: str) -> Entry | None: ...

    @abstractmethod
    def entries(self, url: str) -> dict[str, Entry]:
        """A folder's files and folders by name; nothing if it is not there."""

    @abstractmethod
    def open(self, url: str, once: bool = False) -> File:
        """`once` says that caching what is read would gain nothing."""

    @abstractmethod
    def create(self, url: str, size: int, scratch: str, allowance: Allowance) -> Sink:
        """Begin a file. Until it is committed its data may lie in the folder `scratch`.

        `allowance` bounds what waits in memory to be sent.
        """

    @abstractmethod
    def write_bytes(self, url: str, data: bytes) -> None:
        """Write a small file, whole or not at all."""

    @abstractmethod
    def write_new(self, url: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several callers at once, one gets True."""

    @abstractmethod
    def make_folder(self, url: str) -> None: ...

    @abstractmethod
    def remove(self, url: str) -> None:
        """Remove a file, or a folder with all in it, if it is there."""

    def stat_all(self, files: Iterable[str]) -> dict[str, Entry]:
        """Those of `files` that are there, by URL."""
        return {entry.url: entry for entry in map(self.stat, files) if entry}

    def walk(self, url: str) -> Iterator[Entry]:
        """Every file below a folder."""
        for entry in self.entries(url).values():
            if entry.is_folder:
                yield from self.walk(entry.url)
            else:
                yield entry
