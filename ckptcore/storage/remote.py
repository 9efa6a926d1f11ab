"""The base of all remote stores. Requests are retried, and a refusal names the missing right."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import ClassVar, Literal, TypeVar

from ckptcore.errors import AccessDenied, redact
from ckptcore.storage import background, urls
from ckptcore.storage.background import Allowance
from ckptcore.storage.base import Entry, File, Sink, Store
from ckptcore.storage.parts import LEAST_PART, PartSink, SmallSink, Upload
from ckptcore.storage.retry import retrying

T = TypeVar("T")
Operation = Literal["read", "list", "write", "delete", "list uploads in", "abort an upload to"]

_FEW = 8  # so many files are quicker to stat one by one than their folder is to list


class RemoteFile(File):
    is_remote = True

    def __init__(self, url: str, store: "RemoteStore") -> None:
        self.url, self._store = url, store

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return  # an empty range would fetch the whole object
        store, url = self._store, self.url
        if store.request("read", url, lambda: store.fetch(url, offset, buffer)) != len(buffer):
            raise self.cut_short(offset + len(buffer))


class RemoteStore(Store):
    rights: ClassVar[Mapping[Operation, str]] = {}  # as the store's access policies call them

    @abstractmethod
    def fetch(self, url: str, offset: int, buffer: memoryview) -> int:
        """Try once to fill `buffer`. Return how many bytes the store had for that range."""

    @abstractmethod
    def put(self, url: str, data: bytes, if_absent: bool) -> None:
        """Try once to write a file. With `if_absent`, an existing file raises `FileExistsError`."""

    def request(self, operation: Operation, url: str, call: Callable[[], T]) -> T:
        try:
            return retrying(url, call)
        except PermissionError as error:
            right = self.rights.get(operation)
            raise AccessDenied(
                f"the store refused to {operation} {redact(url)} ({error})",
                f"Use credentials that have {right}." if right else "",
            ) from error

    def open(self, url: str, once: bool = False) -> File:
        return RemoteFile(url, self)

    def stat_all(self, files: Iterable[str]) -> dict[str, Entry]:
        by_folder: dict[str, set[str]] = {}
        for url in files:
            by_folder.setdefault(urls.parent(url), set()).add(url)
        found: list[Entry | None] = []
        for folder, wanted in by_folder.items():
            if len(wanted) > _FEW:
                found += [entry for entry in self.entries(folder).values() if entry.url in wanted]
            else:
                found += background.each(self.stat, wanted)
        return {entry.url: entry for entry in found if entry}

    def write_bytes(self, url: str, data: bytes) -> None:
        self.request("write", url, lambda: self.put(url, data, if_absent=False))

    def write_new(self, url: str, data: bytes) -> bool:
        try:
            self.request("write", url, lambda: self.put(url, data, if_absent=True))
        except FileExistsError:
            # The file may be this call's own, from a try whose answer was lost.
            with suppress(FileNotFoundError):
                entry = self.stat(url)
                if entry and entry.size == len(data):
                    return self.open(url).read(0, len(data)) == data
            return False
        return True

    @abstractmethod
    def remove_files(self, files: list[str]) -> None:
        """Remove exactly these files, and nothing that has their names as a prefix."""

    @abstractmethod
    def copy(self, source: Entry, url: str, began: Callable[[str], None]) -> None:
        """Copy a file inside the store, and return when the store says that the copy has arrived.

        `began` is called with the id of any multipart upload that the copy starts.
        """

    def uploads(self, folder: str) -> list[tuple[str, str]]:
        """List the URL and id of each unfinished upload below `folder`, if the store has any."""
        return []

    def abort(self, url: str, upload_id: str) -> None:
        raise NotImplementedError


class ObjectStore(RemoteStore):
    """A store that has no folders, and takes large files in parts."""

    @abstractmethod
    def begin_upload(self, url: str, size: int, scratch: str) -> Upload: ...

    def create(self, url: str, size: int, scratch: str, allowance: Allowance) -> Sink:
        if size <= LEAST_PART:
            return SmallSink(lambda data: self.write_bytes(url, data), size)
        return PartSink(self.begin_upload(url, size, scratch), size, allowance)

    def make_folder(self, url: str) -> None:
        """Do nothing: the store has no folders, and a mistyped bucket must not be created."""

    def remove(self, url: str) -> None:
        self.remove_files([*(entry.url for entry in self.walk(url)), url])
