"""What the service remembers between runs: small JSON files in a hidden folder."""

import json
from typing import Any

from xxhash import xxh3_128_hexdigest

from ckptcore.storage import read_bytes, store, urls

Record = dict[str, Any]


def digest(data: object) -> str:
    return xxh3_128_hexdigest(json.dumps(data).encode())


class Records:
    """A record that is missing or damaged is empty."""

    def __init__(self, folder: str) -> None:
        self._folder, self._store = folder, store(folder)

    def get(self, key: str) -> Record:
        return _read(self._url(key))

    def all(self) -> list[Record]:
        files = self._store.entries(self._folder).values()
        return list(filter(None, (_read(f.url) for f in files if f.url.endswith(".json"))))

    def put(self, key: str, record: Record) -> None:
        self._store.make_folder(self._folder)
        self._store.write_bytes(self._url(key), json.dumps(record).encode())

    def drop(self, key: str) -> None:
        self._store.remove(self._url(key))

    def _url(self, key: str) -> str:
        return urls.join(self._folder, f"{digest(key)}.json")


def _read(url: str) -> Record:
    try:
        record = json.loads(read_bytes(url) or b"")
    except (ValueError, FileNotFoundError):
        return {}
    return record if isinstance(record, dict) else {}
