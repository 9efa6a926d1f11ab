"""S3 and the stores that speak its protocol."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import md5
from typing import Any, ClassVar

from ckptcore.errors import AccessDenied
from ckptcore.storage import background, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.parts import Upload, part_size
from ckptcore.storage.remote import ObjectStore, Operation
from ckptcore.storage.retry import http_status
from ckptcore.storage.s3_client import client
from ckptcore.util.sizes import KiB, MiB

_COPY_PART = 256 * MiB  # small enough to end inside the client's timeout
_COPIES_AT_ONCE = 16
_DELETE_BATCH = 1000  # S3's limit
_RECEIVED = 512 * KiB  # at a time, so that the client's copy of it stays in the CPU's cache


class S3Store(ObjectStore):
    rights: ClassVar[Mapping[Operation, str]] = {
        "read": "s3:GetObject, and s3:ListBucket to learn that a file is absent",
        "list": "s3:ListBucket",
        "write": "s3:PutObject",
        "delete": "s3:DeleteObject",
        "list uploads in": "s3:ListBucketMultipartUploads",
        "abort an upload to": "s3:AbortMultipartUpload",
    }

    def call(self, operation: Operation, method: str, url: str, **arguments: Any) -> Any:
        return self.request(
            operation, url, partial(client().call, method, **_address(url), **arguments)
        )

    def _on_bucket(self, operation: Operation, method: str, url: str, **arguments: Any) -> Any:
        bucket = _address(url)["Bucket"]
        return self.request(
            operation, url, partial(client().call, method, Bucket=bucket, **arguments)
        )

    def stat(self, url: str) -> Entry | None:
        refusal = None
        try:
            if _address(url)["Key"]:
                head = self.call("read", "head_object", url)
                return _entry(url, head["ContentLength"], head)
        except FileNotFoundError:
            pass
        except AccessDenied as error:  # rights on `step-5/*` do not cover the bare key `step-5`
            refusal = error
        page = next(self._pages(url, MaxKeys=1, Delimiter="/"), None)
        is_bucket = page is not None and not _address(url)["Key"]
        is_folder = is_bucket or (page and (page.get("Contents") or page.get("CommonPrefixes")))
        if refusal and not is_folder and not self._is_absent(url):
            raise refusal
        return Entry(url, 0, "", 0, is_folder=True) if is_folder else None

    def _is_absent(self, url: str) -> bool:
        """Without the right to list the whole bucket, S3 refuses a HEAD of a missing key."""
        return urls.name(url) not in self.entries(urls.parent(url))

    def entries(self, url: str) -> dict[str, Entry]:
        found: list[Entry] = []
        for page in self._pages(url, Delimiter="/"):
            names = (
                each["Prefix"][len(_prefix(url)) : -1] for each in page.get("CommonPrefixes", ())
            )
            found += [Entry(urls.join(url, name), 0, "", 0, True) for name in names if name]
            found += _files(url, page)
        return dict(sorted({urls.name(entry.url): entry for entry in found}.items()))

    def walk(self, url: str) -> Iterator[Entry]:
        for page in self._pages(url):
            yield from _files(url, page)

    def _pages(self, url: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        """Yield the pages of a listing. A missing bucket has no pages."""
        with suppress(FileNotFoundError):
            while True:
                page = self._on_bucket(
                    "list", "list_objects_v2", url, Prefix=_prefix(url), **arguments
                )
                yield page
                if not page.get("IsTruncated"):
                    return
                arguments["ContinuationToken"] = page["NextContinuationToken"]

    def fetch(self, url: str, offset: int, buffer: memoryview) -> int:
        span = f"bytes={offset}-{offset + len(buffer) - 1}"
        try:
            size, body = client().get_range(_address(url), span)
        except Exception as error:
            if http_status(error) == 416:  # the range begins past the end of the object
                return 0
            raise
        done = 0
        try:
            if size != len(buffer):
                return size
            while data := body.read(_RECEIVED):
                buffer[done : done + len(data)] = data
                done += len(data)
            return done
        finally:
            if done < len(buffer):
                body.close()

    def put(self, url: str, data: bytes, if_absent: bool) -> None:
        condition = {"IfNoneMatch": "*"} if if_absent else {}
        # For bytes, botocore would first wait a round trip for "100 Continue".
        client().call("put_object", **_address(url), Body=bytearray(data), **condition)

    def begin_upload(self, url: str, size: int, scratch: str) -> Upload:
        return _MultipartUpload(self, url)

    def copy(self, source: Entry, url: str, began: Callable[[str], None]) -> None:
        size = part_size(source.size)
        # With the parts of our own upload, a copy gets the same ETag, which then proves its bytes.
        if not source.stamp.endswith(f"-{-(-source.size // size)}"):
            size = part_size(source.size, _COPY_PART)
            if source.size <= size:
                self.call("write", "copy_object", url, CopySource=_address(source.url))
                return
        starts = range(0, source.size, size)
        upload = _MultipartUpload(self, url)
        try:
            began(upload.id)
            copy_part = partial(upload.copy_part, source, starts.step)
            background.each(copy_part, range(len(starts)), _COPIES_AT_ONCE)
            upload.complete(len(starts))
        except BaseException:
            upload.give_up()
            raise

    def remove_files(self, files: list[str]) -> None:
        for start in range(0, len(files), _DELETE_BATCH):
            batch = files[start : start + _DELETE_BATCH]
            wanted = {"Objects": [{"Key": _address(url)["Key"]} for url in batch], "Quiet": True}
            answer = self._on_bucket("delete", "delete_objects", batch[0], Delete=wanted)
            failed = {error["Key"] for error in answer.get("Errors", ())}
            # A single delete is retried, or fails with its cause.
            for url in (url for url in batch if _address(url)["Key"] in failed):
                with suppress(FileNotFoundError):
                    self.call("delete", "delete_object", url)

    def uploads(self, folder: str) -> list[tuple[str, str]]:
        root, found = folder.removesuffix(_address(folder)["Key"]), []
        markers: dict[str, str] = {}
        while True:
            page = self._on_bucket(
                "list uploads in",
                "list_multipart_uploads",
                folder,
                Prefix=_prefix(folder),
                **markers,
            )
            found += [(root + each["Key"], each["UploadId"]) for each in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                return found
            markers = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}

    def abort(self, url: str, upload_id: str) -> None:
        with suppress(FileNotFoundError):
            self.call("abort an upload to", "abort_multipart_upload", url, UploadId=upload_id)


class _MultipartUpload(Upload):
    id: str

    def __init__(self, store: S3Store, url: str) -> None:
        self._store, self._url = store, url
        self.id = store.call("write", "create_multipart_upload", url)["UploadId"]
        self._parts: dict[int, str] = {}
        self._digests: dict[int, bytes] = {}
        self._tags_are_digests = True  # they are not under KMS, for example

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._store.call("write", method, self._url, UploadId=self.id, **arguments)

    def put(self, number: int, data: bytearray) -> None:
        self._parts[number] = self._call("upload_part", PartNumber=number + 1, Body=data)["ETag"]
        if self._tags_are_digests:
            self._digests[number] = digest = md5(data, usedforsecurity=False).digest()
            self._tags_are_digests &= self._parts[number].strip('"') == digest.hex()

    def verified_stamp(self) -> str | None:
        """An ETag is the MD5 of the parts' MD5s, which the store has computed by itself."""
        if not self._tags_are_digests:
            return None
        digests = b"".join(digest for _, digest in sorted(self._digests.items()))
        return f"{md5(digests, usedforsecurity=False).hexdigest()}-{len(self._parts)}"

    def copy_part(self, source: Entry, size: int, number: int) -> None:
        answer = self._call(
            "upload_part_copy",
            PartNumber=number + 1,
            CopySource=_address(source.url),
            CopySourceRange=f"bytes={number * size}-{min((number + 1) * size, source.size) - 1}",
        )
        self._parts[number] = answer["CopyPartResult"]["ETag"]

    def complete(self, count: int) -> None:
        parts = [{"PartNumber": n + 1, "ETag": self._parts[n]} for n in range(count)]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except FileNotFoundError:
            # A try whose answer was lost may have completed the upload. The verify stage will tell.
            if self._store.stat(self._url) is None:
                raise

    def abort(self) -> None:
        self._store.abort(self._url, self.id)


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.split("://", 1)[1].partition("/")
    return {"Bucket": bucket, "Key": key}


def _prefix(folder: str) -> str:
    key = _address(folder)["Key"]
    return f"{key}/" if key else ""


def _files(folder: str, page: dict[str, Any]) -> list[Entry]:
    """List the files of a page, without the empty objects that stand for folders."""
    listed = (each for each in page.get("Contents", ()) if not each["Key"].endswith("/"))
    start = len(_prefix(folder))
    return [_entry(urls.join(folder, each["Key"][start:]), each["Size"], each) for each in listed]


def _entry(url: str, size: int, fields: dict[str, Any]) -> Entry:
    modified = fields["LastModified"].timestamp()
    return Entry(url, size, fields.get("ETag", "").strip('"') or str(modified), modified)
