"""Azure Blob Storage, through adlfs and the Azure client that adlfs has set up."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fsspec.asyn import sync

from ckptcore.storage import background
from ckptcore.storage.base import Entry
from ckptcore.storage.generic import FsspecStore
from ckptcore.storage.parts import Upload, part_size
from ckptcore.storage.remote import ObjectStore, Operation

_POLL_SECONDS = 0.5
_BLOBS = "Microsoft.Storage/storageAccounts/blobServices/containers/blobs"


class AzureStore(ObjectStore, FsspecStore):
    rights: ClassVar[Mapping[Operation, str]] = {
        "read": f"{_BLOBS}/read",
        "list": f"{_BLOBS}/read",
        "write": f"{_BLOBS}/write",
        "delete": f"{_BLOBS}/delete",
    }

    def _blob(self, url: str) -> Any:
        container, name, _ = self.fs.split_path(self.path(url))
        return self.fs.service_client.get_blob_client(container, name)

    def on_blob(self, operation: Operation, method: str, url: str, *args: Any) -> Any:
        async def call(blob: Any) -> Any:
            async with blob:
                return await getattr(blob, method)(*args)

        return self.request(operation, url, lambda: sync(self.fs.loop, call, self._blob(url)))

    def remove(self, url: str) -> None:
        """Remove the files first: in a hierarchical namespace, only an empty folder can go."""
        entries = self.entries(url).values()
        self.remove_files([entry.url for entry in entries if not entry.is_folder])
        for folder in (entry for entry in entries if entry.is_folder):
            self.remove(folder.url)
        self.remove_files([url])

    def begin_upload(self, url: str, size: int, scratch: str) -> Upload:
        return _BlockUpload(self, url, part_size(size))

    def copy(self, source: Entry, url: str, began: Callable[[str], None]) -> None:
        """Copy a blob and wait for the copy. Azure copies later, and adlfs does not wait."""
        started = self.on_blob("write", "start_copy_from_url", url, self._blob(source.url).url)
        status = started["copy_status"]
        while status == "pending":
            background.sleep(_POLL_SECONDS)
            status = self.on_blob("read", "get_blob_properties", url).copy.status
        if status != "success":
            raise OSError(f"the copy of {source.url} to {url} ended as {status}")


class _BlockUpload(Upload):
    """An upload in blocks. A block's id is its offset, so two tasks that write one file agree."""

    def __init__(self, store: AzureStore, url: str, part_size: int) -> None:
        self._store, self._url, self._part_size = store, url, part_size

    def _id(self, number: int) -> str:
        return f"{number * self._part_size:032}"

    def put(self, number: int, data: bytearray) -> None:
        self._store.on_blob("write", "stage_block", self._url, self._id(number), bytes(data))

    def complete(self, count: int) -> None:
        self._store.on_blob(
            "write", "commit_block_list", self._url, list(map(self._id, range(count)))
        )

    def abort(self) -> None:
        """Do nothing: Azure has no such call, and drops uncommitted blocks after a week."""
