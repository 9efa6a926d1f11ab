"""Reads models of the Hugging Face Hub, from the local cache where that has the file.

The token, the endpoint, the cache and offline mode are those of `huggingface_hub`.
"""

import json
import os
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from xxhash import xxh3_64_hexdigest

from ckptcore.errors import IncompleteError
from ckptcore.storage import hub_urls
from ckptcore.storage.base import Entry, File
from ckptcore.storage.generic import FsspecStore
from ckptcore.storage.hub_urls import HubPath
from ckptcore.storage.remote import Operation

Tree = dict[str, dict[str, Entry]]  # by folder and name; an entry's `url` is its path


class HubStore(FsspecStore):
    """Data sets, spaces and buckets are left to the Hub's own file system."""

    rights: ClassVar[dict[Operation, str]] = {
        "read": "the right to read that repository (`hf auth login`, or HF_TOKEN)",
        "write": "the right to write to that repository (`hf auth login`, or HF_TOKEN)",
    }

    def stat(self, url: str) -> Entry | None:
        if not (place := hub_urls.parse(url)):
            return super().stat(url)
        tree, (folder, _, name) = self._tree(place), place.path.rpartition("/")
        if place.path in tree:
            return Entry(url, 0, "", 0, is_folder=True)
        found = tree.get(folder, {}).get(name)
        return found and found._replace(url=url)

    def entries(self, url: str) -> dict[str, Entry]:
        if not (place := hub_urls.parse(url)):
            return super().entries(url)
        listed = sorted(self._tree(place).get(place.path, {}).items())
        return {name: entry._replace(url=f"{url}/{name}") for name, entry in listed}

    def open(self, url: str, once: bool = False) -> File:
        return super().open(self.pin(url))

    def fetch(self, url: str, offset: int, buffer: memoryview) -> int:
        place = hub_urls.parse(url)
        if not (place and (cached := _snapshot(place.repo, place.revision) / place.path).is_file()):
            return super().fetch(url, offset, buffer)
        with cached.open("rb") as file:
            file.seek(offset)
            return file.readinto(buffer)

    def pin(self, url: str) -> str:
        """The URL at the commit that its revision names now, if there is such a commit."""
        place = hub_urls.parse(url)
        commit = place and self.commit_of(place)
        return place.at(commit) if place and commit else url

    def commit_of(self, place: HubPath) -> str | None:
        """None if the Hub shows us no such repository or revision."""
        if place.is_pinned:
            return place.revision
        reference = _cache(place.repo) / "refs" / place.revision
        if constants.HF_HUB_OFFLINE and not reference.is_file():
            raise IncompleteError(
                f"{place.repo_at_revision} is not in {constants.HF_HUB_CACHE}, and "
                "HF_HUB_OFFLINE is set.",
                f"Unset that. Or, if the model is only read, first run: hf download {place.repo}",
            )
        if constants.HF_HUB_OFFLINE:
            return reference.read_text().strip()
        return self.request("read", place.at(place.revision), partial(_ask_for_commit, place))

    def _tree(self, place: HubPath) -> Tree:
        commit = self.commit_of(place)
        if commit is None:
            return {}
        return self.request("read", place.at(commit), partial(_list, place.repo, commit))


def _ask_for_commit(place: HubPath) -> str | None:
    with suppress(RevisionNotFoundError):
        try:
            return hf.model_info(place.repo, revision=place.revision, timeout=30).sha
        except RepositoryNotFoundError as error:
            if isinstance(error, hf.errors.GatedRepoError):
                raise
    return None


@lru_cache(32)  # a commit never changes
def _list(repo: str, commit: str) -> Tree:
    if constants.HF_HUB_OFFLINE:
        snapshot = _snapshot(repo, commit)
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        files = [(str(p.relative_to(snapshot)), p.stat().st_size, p.resolve().name) for p in paths]
    else:
        found: list[Any] = list(hf.list_repo_tree(repo, revision=commit, recursive=True))
        # The cache names its files by the same hashes.
        files = [
            (each.path, each.size, each.lfs.sha256 if each.lfs else each.blob_id)
            for each in found
            if hasattr(each, "blob_id")
        ]
    tree: Tree = {"": {}}
    for path, size, stamp in files:
        entry = Entry(path, size, stamp, 0)
        while entry.url:
            folder, _, name = entry.url.rpartition("/")
            tree.setdefault(folder, {})[name] = entry
            entry = Entry(folder, 0, "", 0, is_folder=True)
    return tree


def _cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _snapshot(repo: str, commit: str) -> Path:
    return _cache(repo) / "snapshots" / commit


def missing_offline(place: HubPath) -> list[str]:
    """The files of a pinned commit that the cache lacks, as far as a download has listed them."""
    listing = _cache(place.repo) / "trees" / f"{place.revision}.json"
    if not (constants.HF_HUB_OFFLINE and listing.is_file()):
        return []
    snapshot = _snapshot(place.repo, place.revision)
    files = json.loads(listing.read_bytes()).get("files", ())
    return [name for name in files if not (snapshot / name).exists()]


def local_folder(url: str, purpose: str) -> str:
    """A folder on this machine for what belongs to a place on the Hub, and is not published."""
    place = hub_urls.parse(url)
    assert place
    name = xxh3_64_hexdigest(repr((constants.ENDPOINT, *place)).encode())
    return os.path.abspath(os.path.join(constants.HF_ASSETS_CACHE, "ckptflow", purpose, name))
