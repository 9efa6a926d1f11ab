"""Google Cloud Storage, through gcsfs. Parts are objects in the staging folder, then composed."""

import os
from collections.abc import Mapping
from typing import ClassVar

from ckptcore.storage import background, urls
from ckptcore.storage.generic import FsspecStore
from ckptcore.storage.parts import Upload
from ckptcore.storage.remote import ObjectStore, Operation

_COMPOSED_AT_ONCE = 32  # the store's limit


class GcsStore(ObjectStore, FsspecStore):
    rights: ClassVar[Mapping[Operation, str]] = {
        "read": "storage.objects.get",
        "list": "storage.objects.list",
        "write": "storage.objects.create, and storage.objects.delete to replace a file",
        "delete": "storage.objects.delete",
    }

    def begin_upload(self, url: str, size: int, scratch: str) -> Upload:
        return _ComposedUpload(self, url, urls.join(scratch, os.urandom(8).hex()))


class _ComposedUpload(Upload):
    def __init__(self, store: GcsStore, url: str, folder: str) -> None:
        self._store, self._url, self._folder = store, url, folder

    def _part(self, level: int, number: int) -> str:
        return urls.join(self._folder, f"{level}-{number}")

    def put(self, number: int, data: bytearray) -> None:
        self._store.write_bytes(self._part(0, number), bytes(data))

    def complete(self, count: int) -> None:
        parts, level = [self._part(0, number) for number in range(count)], 1
        while len(parts) > _COMPOSED_AT_ONCE:
            groups = {
                self._part(level, at): parts[at : at + _COMPOSED_AT_ONCE]
                for at in range(0, len(parts), _COMPOSED_AT_ONCE)
            }
            background.each(lambda group: self._compose(*group), groups.items())
            parts, level = list(groups), level + 1
        self._compose(self._url, parts)
        self.abort()

    def _compose(self, url: str, parts: list[str]) -> None:
        self._store.call("write", "merge", url, [self._store.path(part) for part in parts])

    def abort(self) -> None:
        self._store.remove(self._folder)
