"""What the service remembers: small JSON files in hidden folders under the destination root."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from xxhash import xxh3_128_hexdigest

from ckptcore.storage import read_bytes, store, urls
from ckptcore.storage.base import Entry
from ckptcore.version import VERSION

T = TypeVar("T")
Record = dict[str, Any]
_CACHE_KEY = "results"


def digest(data: object) -> str:
    return xxh3_128_hexdigest(json.dumps(data).encode())


class Records:
    """One folder of records, by key. A record that is missing or damaged reads as empty."""

    def __init__(self, folder: str) -> None:
        self._folder, self._store = folder, store(folder)

    def get(self, key: str) -> Record:
        return _read(self.url(key))

    def all(self) -> list[Record]:
        return list(filter(None, map(_read, self.files())))

    def put(self, key: str, record: Record) -> None:
        self._store.make_folder(self._folder)
        self._store.write_bytes(self.url(key), json.dumps(record).encode())

    def drop(self, key: str) -> None:
        self._store.remove(self.url(key))

    def url(self, key: str) -> str:
        return urls.join(self._folder, f"{digest(key)}.json")

    def files(self) -> dict[str, Entry]:
        entries = self._store.entries(self._folder).values()
        return {entry.url: entry for entry in entries if entry.url.endswith(".json")}


class Cache:
    """Results that earlier runs have worked out, all in one record.

    Each result holds for as long as the state that it was worked out from stays the same. Two runs
    that save at once may lose each other's results, which are then worked out again.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        stored = records.get(_CACHE_KEY)
        self._stored: Record = stored["results"] if stored.get("version") == VERSION else {}
        self._used: Record = {}

    def get(self, key: str, state: object, compute: Callable[[], T]) -> T:
        """Return the result for `key`. Both `state` and the result must be plain JSON data."""
        state = state if isinstance(state, str) else digest(state)
        known = self._used.get(key) or self._stored.get(key)
        if not known or known[0] != state:
            known = [state, compute()]
        self._used[key] = known
        result: T = known[1]
        return result

    def save(self, drop_unused: bool) -> None:
        results = self._used if drop_unused else self._stored | self._used
        if results != self._stored:
            self._records.put(_CACHE_KEY, {"version": VERSION, "results": results})
            self._stored = dict(results)


class CachedRecords:
    """Reads a folder of records with one listing, and opens only the files that have changed."""

    def __init__(self, records: Records, cache: Cache) -> None:
        self._records, self._cache = records, cache

    def get(self, key: str) -> Record:
        file = self._files.get(self._records.url(key)) if self._files else None
        return self._read(file) if file else {}

    def all(self) -> list[Record]:
        return list(filter(None, map(self._read, self._files.values())))

    @cached_property
    def _files(self) -> dict[str, Entry]:
        return self._records.files()

    def _read(self, file: Entry) -> Record:
        return self._cache.get(file.url, f"{file.size} {file.stamp}", lambda: _read(file.url))


def _read(url: str) -> Record:
    try:
        record = json.loads(read_bytes(url) or b"")
    except (ValueError, FileNotFoundError):
        return {}
    return record if isinstance(record, dict) else {}
