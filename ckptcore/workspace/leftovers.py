"""Finds and removes the staging data of runs that have ended."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import (
    BusyError,
    OptionError,
    redact,
    remedy_of,
    some,
    storage_faults,
)
from ckptcore.report import Message
from ckptcore.storage import lock, store, urls
from ckptcore.workspace.destination import staging_of
from ckptcore.workspace.journal import UnreadableJournal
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
    """List the staging folders of the destination `root` and of all destinations below `root`.

    With `remove`, also remove them. The folder of a live run is always kept.
    """
    root, found = urls.real(urls.normalize(root)), []
    with storage_faults():
        dests = list(_staged_below(root, is_root=True))
        with suppress(OptionError, PermissionError):
            own = staging_of(root)
            dests += [root] if own.store.entries(own.url) else []
        if not dests and not store(root).stat(root):
            log.warning(f"{redact(root)} does not exist.")
        for staging in map(staging_of, dests):
            try:
                found += _leftover(staging, remove)
            except UnreadableJournal as error:
                if remove and staging.dest == root:
                    raise
                log.warning(Message(error.cause, error.remedy))
                found.append(_describe(staging, "unpublished"))
            except PermissionError as error:
                if staging.dest == root:
                    raise
                _warn_of_refusal(staging.url, error)
    return found


def _warn_of_refusal(folder: str, error: PermissionError) -> None:
    log.warning(Message(redact(f"Passing over {folder}: {error}."), remedy_of(error)))


def _staged_below(folder: str, is_root: bool = False) -> Iterator[str]:
    """Yield each destination below `folder` that has a staging folder beside it."""
    try:
        entries = store(folder).entries(folder)
    except PermissionError as error:
        if is_root:
            raise
        _warn_of_refusal(folder, error)
        return
    for name, entry in entries.items():
        if not entry.is_folder or os.path.islink(entry.url):
            continue
        if name.startswith(".") and name[1:].endswith(SUFFIX) and name[1:] != SUFFIX:
            yield urls.join(folder, name[1:].removesuffix(SUFFIX))
        else:
            yield from _staged_below(entry.url)


def _leftover(staging: Staging, remove: bool) -> list[Leftover]:
    """Describe or remove one staging folder. A folder that only has such a name gives nothing."""
    staging.refuse_unreadable()
    ours = staging.ours()
    if foreign := list(staging.foreign()):
        where = redact(staging.url)
        log.warning(f"Leaving {some(foreign)} in {where}: ckptflow did not put it there.")
        if not ours:
            return []
    if lock.is_held(staging.url):
        return [_describe(staging, "in use")]
    leftover = _describe(staging, "abandoned")  # measured before anything is removed
    if remove:
        return [leftover._replace(state=_remove(staging))]
    return [leftover._replace(state="unpublished") if staging.only_copy() else leftover]


def _describe(staging: Staging, state: str) -> Leftover:
    size = sum(entry.size for entry in staging.store.walk(staging.url))
    return Leftover(redact(staging.url), redact(staging.dest), size, state)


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
