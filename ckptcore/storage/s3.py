"""S3, where fsspec's general calls fall short: parts in parallel, exclusive writes, clean-up."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import fsspec.config

from ckptcore.storage.base import Entry, Sink
from ckptcore.storage.remote import RemoteStore
from ckptcore.storage.retry import http_status, retrying
from ckptcore.util.sizes import MiB

MAX_PARTS = 10_000
_LEAST_PART = 5 * MiB
_COPY_PART = 256 * MiB  # small enough to end inside the client's timeout
_CONNECTIONS = 32
_PULSE_SECONDS = 0.1
_DELETE_BATCH = 1000  # S3's limit


class MultipartSink(Sink):
    def __init__(self, store: "S3Store", url: str, size: int) -> None:
        self._store, self._url, self._size = store, url, size
        self.least_write = max(_LEAST_PART, -(-size // MAX_PARTS))
        self._upload = store.call("create_multipart_upload", url)["UploadId"]
        self._tags: dict[int, str] = {}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._store.call(method, self._url, UploadId=self._upload, **arguments)

    def write(self, number: int, offset: int, data: memoryview) -> None:
        answer = self._call("upload_part", PartNumber=number + 1, Body=bytes(data))
        self._tags[number + 1] = answer["ETag"]

    def copy_part(self, number: int, source: Entry, part_size: int) -> None:
        start = number * part_size
        answer = self._call(
            "upload_part_copy",
            PartNumber=number + 1,
            CopySource=_address(source.url),
            CopySourceRange=f"bytes={start}-{min(start + part_size, source.size) - 1}",
        )
        self._tags[number + 1] = answer["CopyPartResult"]["ETag"]

    def commit(self) -> None:
        parts = [{"PartNumber": n, "ETag": tag} for n, tag in sorted(self._tags.items())]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except FileNotFoundError:
            # The upload is gone because an earlier try completed it, if the object is there.
            entry = self._store.stat(self._url)
            if entry is None or entry.size != self._size:
                raise

    def discard(self) -> None:
        with suppress(Exception):  # one try: a later run clears what is left
            address = _address(self._url)
            self._store.fs.call_s3("abort_multipart_upload", UploadId=self._upload, **address)


class SmallSink(Sink):
    """A file below the smallest part, in one request."""

    def __init__(self, put: Callable[[bytes], None], size: int) -> None:
        self._put, self._data = put, bytearray(size)

    def write(self, number: int, offset: int, data: memoryview) -> None:
        self._data[offset : offset + len(data)] = data

    def commit(self) -> None:
        self._put(bytes(self._data))

    def discard(self) -> None:
        self._data.clear()


class S3Store(RemoteStore):
    @property
    def fs(self) -> Any:
        fs = super().fs
        fs.retries = 1  # botocore's, s3fs's and our retries would multiply, so only ours are on
        return fs

    def _options(self) -> dict[str, Any]:
        ours = {"retries": {"total_max_attempts": 1}, "max_pool_connections": _CONNECTIONS}
        users = fsspec.config.conf.get(self._scheme, {}).get("config_kwargs", {})
        return {"config_kwargs": {"read_timeout": 60, **ours, **users}}

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        return retrying(url, lambda: self.fs.call_s3(method, **_address(url), **arguments))

    def create(self, url: str, size: int, scratch: str) -> Sink:
        if size <= _LEAST_PART:
            return SmallSink(lambda data: self.write_bytes(url, data), size)
        return MultipartSink(self, url, size)

    def _put_new(self, url: str, data: bytes) -> None:
        try:
            self.fs.call_s3("put_object", **_address(url), Body=data, IfNoneMatch="*")
        except OSError as error:
            if http_status(error) == 412:
                raise FileExistsError(url) from error
            raise

    def make_folder(self, url: str) -> None:
        """S3 has no folders, and a mistyped bucket must not be created."""

    def copy(self, source: Entry, url: str, raise_if_stopped: Callable[[], None]) -> None:
        if source.size <= _COPY_PART:
            self.call("copy_object", url, CopySource=_address(source.url))
            return
        part_size = max(_COPY_PART, -(-source.size // MAX_PARTS))
        numbers = range(-(-source.size // part_size))
        sink, pool = MultipartSink(self, url, source.size), ThreadPoolExecutor(8)
        try:
            for part in [pool.submit(sink.copy_part, n, source, part_size) for n in numbers]:
                while not wait([part], _PULSE_SECONDS).done:
                    raise_if_stopped()
                part.result()
            sink.commit()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            sink.discard()
            raise
        pool.shutdown()

    def remove(self, url: str) -> None:
        bucket = _address(url)["Bucket"]
        keys = [{"Key": _address(entry.url)["Key"]} for entry in self.walk(url)]
        for start in range(0, len(keys), _DELETE_BATCH):
            batch = {"Objects": keys[start : start + _DELETE_BATCH], "Quiet": True}
            if failed := self._on_bucket("delete_objects", bucket, Delete=batch).get("Errors"):
                raise OSError(f"cannot delete {failed[0]['Key']}: {failed[0]['Message']}")
        self.call("delete_object", url)

    def abort_uploads(self, folder: str) -> None:
        """Drop the hidden parts that killed writers left below `folder`."""
        for upload in list(self._uploads(folder)):
            url = f"{self._scheme}://{_address(folder)['Bucket']}/{upload['Key']}"
            with suppress(FileNotFoundError):
                self.call("abort_multipart_upload", url, UploadId=upload["UploadId"])

    def _uploads(self, folder: str) -> Iterator[dict[str, Any]]:
        address = _address(folder)
        markers: dict[str, str] = {}
        while True:
            page = self._on_bucket(
                "list_multipart_uploads", address["Bucket"], Prefix=f"{address['Key']}/", **markers
            )
            yield from page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return
            markers = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}

    def _on_bucket(self, method: str, bucket: str, **arguments: Any) -> Any:
        return retrying(bucket, lambda: self.fs.call_s3(method, Bucket=bucket, **arguments))


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.split("://", 1)[1].partition("/")
    return {"Bucket": bucket, "Key": key}
