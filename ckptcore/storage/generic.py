"""Any fsspec file system. Credentials come from fsspec's own configuration, never from a job."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import fsspec

from ckptcore.errors import OptionError, Stopped
from ckptcore.storage import background, urls
from ckptcore.storage.background import Allowance
from ckptcore.storage.base import Entry, Sink
from ckptcore.storage.remote import Operation, RemoteStore
from ckptcore.storage.retry import describe_error

_STAMP_KEYS = ("ETag", "etag", "blob_id", "generation")
_TIME_KEYS = ("LastModified", "mtime", "last_modified", "created")


class FsspecStore(RemoteStore):
    """The file system of an `origin`, which is a URL's scheme and host, with any port and user."""

    def __init__(self, origin: str, extra: str | None = None) -> None:
        scheme = urls.protocol(origin)
        try:
            self._kind = fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            remedy = f"Install ckptflow with its `{extra}` extra." if extra else ""
            raise OptionError(f"Cannot open {scheme}:// URLs: {error}.", remedy) from error
        self._origin = origin

    @property
    def fs(self) -> Any:
        """The file system, which fsspec caches. Its cache of listings never expires, so is off."""
        try:
            from_url = self._kind._get_kwargs_from_urls(self._origin)
            return self._kind(use_listings_cache=False, **from_url)
        except (ImportError, ValueError, TypeError) as error:
            cause = describe_error(self._origin, error)
            raise OptionError(f"Cannot open {self._origin}: {cause}") from None

    def path(self, url: str) -> str:
        return str(self._kind._strip_protocol(url))

    def call(self, operation: Operation, method: str, url: str, *args: Any, **more: Any) -> Any:
        def once() -> Any:
            return getattr(self.fs, method)(self.path(url), *args, **more)

        return self.request(operation, url, once)

    def stat(self, url: str) -> Entry | None:
        try:
            return _entry(url, self.call("read", "info", url))
        except FileNotFoundError:
            return None

    def entries(self, url: str) -> dict[str, Entry]:
        try:
            listed = self.call("list", "ls", url, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        # A listing may include the folder's own marker object.
        own = self.path(url).strip("/")
        named = {urls.name(i["name"].rstrip("/")): i for i in listed if i["name"].strip("/") != own}
        return {name: _entry(urls.join(url, name), named[name]) for name in sorted(named)}

    def fetch(self, url: str, offset: int, buffer: memoryview) -> int:
        data = self.fs.cat_file(self.path(url), start=offset, end=offset + len(buffer))
        if len(data) == len(buffer):
            buffer[:] = data
        return len(data)

    def put(self, url: str, data: bytes, if_absent: bool) -> None:
        self.fs.pipe_file(self.path(url), data, **({"mode": "create"} if if_absent else {}))

    def create(self, url: str, size: int, scratch: str, allowance: Allowance) -> Sink:
        # With autocommit, an exception or a dropped handle would publish the truncated object.
        file = self.call("write", "open", url, "wb", autocommit=False)
        return _StreamSink(url, file, partial(self.request, "write", url))

    def make_folder(self, url: str) -> None:
        self.call("write", "makedirs", url, exist_ok=True)

    def copy(self, source: Entry, url: str, began: Callable[[str], None]) -> None:
        self.request("write", url, lambda: self.fs.cp_file(self.path(source.url), self.path(url)))

    def remove_files(self, files: list[str]) -> None:
        # File by file, since fsspec's `rm` would expand brackets in a name as a pattern.
        background.each(self._remove_file, files)

    def _remove_file(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self.call("delete", "rm_file", url)

    def remove(self, url: str) -> None:
        """Remove a folder's contents before the folder, since this store may have real folders."""
        entry = self.stat(url)
        if entry and entry.is_folder:
            for child in self.entries(url).values():
                self.remove(child.url)
            with suppress(OSError):
                self.call("delete", "rmdir", url)
        elif entry:
            self._remove_file(url)


class _StreamSink(Sink):
    in_order = True

    def __init__(self, url: str, file: Any, request: Callable[[Callable[[], Any]], Any]) -> None:
        self._url, self._file, self._request = url, file, request

    def write(self, offset: int, data: memoryview) -> None:
        try:
            background.run_stoppably(partial(self._file.write, bytes(data)))
        except Stopped:
            raise
        except Exception as error:  # a stream cannot go back, so a write is not retried
            raise OSError(f"{self._url}: {describe_error(self._url, error)}") from None

    def commit(self) -> None:
        self._request(self._file.close)
        self._request(self._file.commit)

    def discard(self) -> None:
        with suppress(Exception), background.stopping_after(2):
            background.run_stoppably(self._file.discard)


def _entry(url: str, info: dict[str, Any]) -> Entry:
    moment = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    modified = float(seconds) if isinstance(seconds, int | float) else 0.0
    stamp = next((info[key] for key in _STAMP_KEYS if info.get(key)), modified or moment)
    is_folder = info["type"] == "directory"
    return Entry(url, info.get("size") or 0, str(stamp).strip('"'), modified, is_folder)
