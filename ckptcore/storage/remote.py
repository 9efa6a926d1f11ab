"""Any fsspec file system. Credentials come from fsspec's own configuration, never from a job."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import fsspec

from ckptcore.errors import OptionError
from ckptcore.storage import urls
from ckptcore.storage.base import Entry, File, Sink, Store
from ckptcore.storage.retry import retrying

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}
_STAMP_KEYS = ("ETag", "etag", "blob_id", "generation")
_TIME_KEYS = ("LastModified", "mtime", "last_modified", "created")


class RemoteFile(File):
    def __init__(self, url: str, fetch: Callable[[str, int, int], bytes]) -> None:
        self.url, self._fetch = url, fetch

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read(self, offset: int, size: int) -> bytes:
        if not size:
            return b""  # an empty range would fetch the whole object
        data = retrying(self.url, lambda: self._fetch(self.url, offset, offset + size))
        if len(data) != size:
            raise self.cut_short(offset + size)
        return data


class StreamSink(Sink):
    in_order = True

    def __init__(self, fs: Any, url: str) -> None:
        # With autocommit, an exception or a dropped handle would publish the truncated object.
        self._url, self._file = url, retrying(url, lambda: fs.open(url, "wb", autocommit=False))

    def write(self, number: int, offset: int, data: memoryview) -> None:
        try:
            self._file.write(bytes(data))
        except Exception as error:  # a stream cannot go back, so this is not retried
            raise OSError(f"{self._url}: {error}") from error

    def commit(self) -> None:
        retrying(self._url, self._file.close)
        retrying(self._url, self._file.commit)

    def discard(self) -> None:
        with suppress(Exception):
            self._file.discard()


class RemoteStore(Store):
    def __init__(self, scheme: str) -> None:
        self._scheme = scheme

    @property
    def fs(self) -> Any:
        """fsspec keeps the instance. Its listings would never expire, so they are off."""
        try:
            return fsspec.filesystem(self._scheme, use_listings_cache=False, **self._options())
        except (ImportError, ValueError) as error:
            extra = _EXTRAS.get(self._scheme)
            remedy = f" Install ckptflow with its `{extra}` extra." if extra else ""
            raise OptionError(f"Cannot open {self._scheme}:// URLs: {error}.{remedy}") from error

    def _options(self) -> dict[str, Any]:
        return {}

    def stat(self, url: str) -> Entry | None:
        try:
            return _entry(url, retrying(url, lambda: self.fs.info(url)))
        except FileNotFoundError:
            return None

    def entries(self, url: str) -> dict[str, Entry]:
        try:
            listed = retrying(url, lambda: self.fs.ls(url, detail=True))
        except FileNotFoundError:
            return {}
        # A listing may include the folder's own marker object.
        own = self.fs._strip_protocol(url).strip("/")
        named = {urls.name(i["name"].rstrip("/")): i for i in listed if i["name"].strip("/") != own}
        return {name: _entry(urls.join(url, name), named[name]) for name in sorted(named)}

    def open(self, url: str, once: bool = False) -> File:
        return RemoteFile(url, self._fetch)

    def _fetch(self, url: str, start: int, stop: int) -> bytes:
        return bytes(self.fs.cat_file(url, start=start, end=stop))

    def create(self, url: str, size: int, scratch: str) -> Sink:
        return StreamSink(self.fs, url)

    def write_bytes(self, url: str, data: bytes) -> None:
        retrying(url, lambda: self.fs.pipe_file(url, data))

    def write_new(self, url: str, data: bytes) -> bool:
        try:
            retrying(url, lambda: self._put_new(url, data))
        except FileExistsError:
            # It may be our own, from a try whose answer was lost.
            with suppress(FileNotFoundError):
                return bool(retrying(url, lambda: self.fs.cat_file(url)) == data)
            return False
        return True

    def _put_new(self, url: str, data: bytes) -> None:
        self.fs.pipe_file(url, data, mode="create")

    def make_folder(self, url: str) -> None:
        retrying(url, lambda: self.fs.makedirs(url, exist_ok=True))

    def copy(self, source: Entry, url: str, raise_if_stopped: Callable[[], None]) -> None:
        retrying(url, lambda: self.fs.cp_file(source.url, url))

    def remove(self, url: str) -> None:
        # File by file, since fsspec's `rm` would expand brackets in a name as a pattern.
        entry = self.stat(url)
        if entry is None:
            return
        if entry.is_folder:
            for child in self.entries(url).values():
                self.remove(child.url)
            with suppress(OSError):
                self.fs.rmdir(url)
        else:
            with suppress(FileNotFoundError):
                retrying(url, lambda: self.fs.rm_file(url))


def _entry(url: str, info: dict[str, Any]) -> Entry:
    moment = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    modified = float(seconds) if isinstance(seconds, int | float) else 0.0
    stamp = next((info[key] for key in _STAMP_KEYS if info.get(key)), modified or moment)
    is_folder = info["type"] == "directory"
    return Entry(url, info.get("size") or 0, str(stamp).strip('"'), modified, is_folder)
