"""The hidden folder beside a destination, in which its export is built."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptcore.containers import manifest
from ckptcore.errors import BusyError, OptionError, StorageError, concerning, storage_faults
from ckptcore.storage import lock, read_bytes, store, urls

log = logging.getLogger(__name__)

SUFFIX = ".ckptflow"


class Staging:
    def __init__(self, dest: str) -> None:
        self.dest, self.store = urls.real(dest), store(dest)
        parent, name = urls.parent(self.dest), urls.name(self.dest)
        if (
            not name
            or parent.endswith(":/")
            or (self.store.is_local and os.path.ismount(self.dest))
        ):
            raise OptionError(
                f"{dest} is the root of a disk or bucket, which cannot appear all at once. "
                "Give a folder inside it."
            )
        self.url = urls.join(parent, f".{name}{SUFFIX}")
        self.previous = urls.join(self.url, "previous")  # the old export, between two renames
        self.journal = urls.join(self.url, "publishing")  # files being copied to the destination

    def claim(self) -> lock.Lock:
        """Take the destination, and undo what a run that died while publishing left."""
        if os.path.islink(self.url):
            raise StorageError(
                f"{self.url} is a symlink, where ckptflow stages exports. Remove it."
            )
        with concerning(f"{self.dest} is taken"):
            held = lock.acquire(self.url)
        try:
            self.recover()
        except BaseException:
            held.release()
            raise
        return held

    def recover(self) -> None:
        if self.store.is_local:
            if os.path.isdir(self.previous) and not self.store.entries(self.dest):
                os.rename(self.previous, self.dest)
        elif listed := read_bytes(self.journal):
            # The manifest is removed first and copied last: with it, the destination is whole.
            if not self.store.stat(urls.join(self.dest, manifest.NAME)):
                for name in reversed(json.loads(listed)):
                    self.store.remove(urls.join(self.dest, name))
            self.store.abort_uploads(self.dest)
            self.store.remove(self.journal)

    def clear(self, keep: str | None = None) -> None:
        """Remove all but the lock and the work folder `keep`."""
        self.store.abort_uploads(self.url)
        for name, entry in self.store.entries(self.url).items():
            if not name.startswith(lock.PREFIX) and entry.url != keep:
                self.store.remove(entry.url)

    def release(self, held: lock.Lock) -> None:
        held.release()
        if self.store.is_local:
            with suppress(OSError):  # it stays if it holds work to resume, or a new run's lock
                os.rmdir(self.url)


def is_taken(dest: str) -> bool:
    """Whether a live run is writing `dest`."""
    return lock.is_held(Staging(dest).url)


class Leftover(NamedTuple):
    staging: str
    dest: str
    size: int
    state: str  # "in use", "abandoned" or "removed"


def leftovers(root: str, remove: bool = False) -> list[Leftover]:
    """The staging data of the destination `root` and of all below it. A live run's is kept."""
    root = urls.real(urls.normalize(root))
    with storage_faults():
        dests = list(_staged_below(root))
        with suppress(OptionError):
            dests += [root] if store(root).entries(Staging(root).url) else []
        if not dests and not store(root).stat(root):
            log.warning(f"{root} does not exist.")
        return [_leftover(Staging(dest), remove) for dest in dests]


def _staged_below(folder: str) -> Iterator[str]:
    try:
        entries = store(folder).entries(folder)
    except PermissionError as error:
        log.warning(f"Passing over {folder}: {error}")
        return
    for name, entry in entries.items():
        if not entry.is_folder or os.path.islink(entry.url):
            continue
        if name.startswith(".") and name.endswith(SUFFIX) and name != SUFFIX:
            yield urls.join(folder, name[1:].removesuffix(SUFFIX))
        else:
            yield from _staged_below(entry.url)


def _leftover(staging: Staging, remove: bool) -> Leftover:
    size = sum(entry.size for entry in staging.store.walk(staging.url))
    if remove:
        state = "removed" if _remove(staging) else "in use"
    else:
        state = "in use" if lock.is_held(staging.url) else "abandoned"
    return Leftover(staging.url, staging.dest, size, state)


def _remove(staging: Staging) -> bool:
    try:
        held = staging.claim()
    except BusyError:
        return False
    try:
        staging.clear()
    finally:
        staging.release(held)
    return True
