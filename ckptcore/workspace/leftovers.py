"""Finds and removes the staging data of runs that have ended."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import BusyError, OptionError, some, storage_faults
from ckptcore.storage import lock, store, urls
from ckptcore.workspace.destination import staging_of
from ckptcore.workspace.staging import SUFFIX, Staging

log = logging.getLogger(__name__)


class Leftover(NamedTuple):
    staging: str
    dest: str
    size: int
    state: str  # "in use", "abandoned", "removed", or "unpublished": the only copy of a model


def is_taken(dest: str) -> bool:
    """Whether a live run is writing `dest`."""
    return lock.is_held(staging_of(dest).url)


def leftovers(root: str, remove: bool = False) -> list[Leftover]:
    """The staging data of the destination `root` and of all below it. A live run's is kept."""
    root, found = urls.real(urls.normalize(root)), []
    with storage_faults():
        dests = list(_staged_below(root, is_root=True))
        with suppress(OptionError, PermissionError):
            dests += [root] if store(root).entries(staging_of(root).url) else []
        if not dests and not store(root).stat(root):
            log.warning(f"{root} does not exist.")
        for staging in map(staging_of, dests):
            try:
                found += _leftover(staging, remove)
            except PermissionError as error:
                if staging.dest == root:
                    raise
                log.warning(f"Passing over {staging.url}: {error}")
    return found


def _staged_below(folder: str, is_root: bool = False) -> Iterator[str]:
    try:
        entries = store(folder).entries(folder)
    except PermissionError as error:
        if is_root:
            raise
        log.warning(f"Passing over {folder}: {error}")
        return
    for name, entry in entries.items():
        if not entry.is_folder or os.path.islink(entry.url):
            continue
        if name.startswith(".") and name[1:].endswith(SUFFIX) and name[1:] != SUFFIX:
            yield urls.join(folder, name[1:].removesuffix(SUFFIX))
        else:
            yield from _staged_below(entry.url)


def _leftover(staging: Staging, remove: bool) -> list[Leftover]:
    """Nothing, for a folder that only has the name of ours."""
    ours = staging.ours()
    if foreign := list(staging.foreign()):
        log.warning(f"Leaving {some(foreign)} in {staging.url}: ckptflow did not put it there.")
        if not ours:
            return []
    size = sum(entry.size for entry in staging.store.walk(staging.url))
    if lock.is_held(staging.url):
        state = "in use"
    elif remove:
        state = _remove(staging)
    else:
        state = "unpublished" if staging.only_copy() else "abandoned"
    return [Leftover(staging.url, staging.dest, size, state)]


def _remove(staging: Staging) -> str:
    try:
        held = staging.claim()
    except BusyError:
        return "in use"
    try:
        with WorkerPool(remote=not urls.is_local(staging.dest)) as pool:
            staging.recover(pool)
        if staging.only_copy():
            return "unpublished"
        staging.clear()
        return "removed"
    finally:
        staging.release(held)
