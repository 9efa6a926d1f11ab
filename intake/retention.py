"""`serve --keep`: removes the older exports of each run, and names the newest in `latest`."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ckptcore.containers import manifest
from ckptcore.errors import CkptError, storage_faults
from ckptcore.storage import read_bytes, store, urls
from ckptcore.workspace.destination import export_at
from ckptcore.workspace.removal import remove_export
from ckptflow.intake.discovery import exports_under
from ckptflow.intake.export_paths import sources_of
from ckptflow.intake.files import saved_at, snapshot
from ckptflow.intake.ownership import is_ours
from ckptflow.intake.records import digest
from ckptflow.intake.runs import by_age, position
from ckptflow.intake.site import Site

log = logging.getLogger(__name__)

LATEST = "latest"


class _Export(NamedTuple):
    dest: str
    source: str
    sources: set[str]
    run: str  # the source's
    step: str | None
    saved: float  # when its source was; or when it was made, if that is gone
    has_source: bool
    may_load: bool


def was_removed(site: Site, source: str) -> bool:
    """Whether `--keep` has removed the export of this very save."""
    record = site.records("removed").get(source)
    return bool(record) and record["save"] == _save(source)


def _save(source: str) -> str:
    return digest([(entry.url, entry.size, entry.modified) for entry in snapshot(source)])


def keep_newest(site: Site, dests: Iterable[str], spared: str | None = None) -> None:
    """Tidy the runs that `dests` belong to. What cannot be done is a warning."""
    if not site.keep:
        return
    for folder in sorted({position(dest, site.exports).run for dest in dests}):
        try:
            with storage_faults():
                _tidy(site, folder, site.keep, spared)
        except CkptError as error:
            log.warning(f"Could not tidy {folder}: {error}")


def _tidy(site: Site, folder: str, keep: int, spared: str | None) -> None:
    in_run = (d for d in exports_under(folder) if position(d, site.exports).run == folder)
    exports = list(filter(None, (_if_ours(site, dest) for dest in in_run)))
    runs = {export.run for export in exports if export.step}
    for run in runs:
        members = (each for each in exports if run in (each.run, each.source))
        ages = _abandoned_last(by_age(members, site.sources, lambda export: export.saved))
        # A newer one that does not load must not take the place of the last one that does.
        latest = next((each for age in ages for each in age if each.may_load), ages[0][0]).dest
        if len(runs) == 1:
            _name_latest(site, folder, latest)
        for export in (each for age in ages[keep:] for each in age):
            # An event may have given a step a name that is meant to last, such as `best`.
            is_step = export.step and position(export.dest, site.exports).step
            if is_step and export.dest not in (spared, latest):
                _remove(site, export)


def _abandoned_last(ages: list[list[_Export]]) -> list[list[_Export]]:
    """A run that starts again saves low steps after its high ones were exported and deleted."""

    def is_abandoned(age: list[_Export]) -> bool:
        lower = [e for below in ages[ages.index(age) + 1 :] for e in below if e.has_source]
        return all(not e.has_source and any(x.saved > e.saved for x in lower) for e in age)

    return sorted(ages, key=is_abandoned)


def _if_ours(site: Site, dest: str) -> _Export | None:
    found = export_at(dest)
    if not found or not urls.contains(site.sources, source := found["job"]["source"]):
        return None
    if not is_ours(site, dest, found):
        return None
    written = store(dest).stat(urls.join(dest, manifest.NAME))
    saved, place = saved_at(source), position(source, site.sources)
    time = saved or (written.modified if written else 0)
    may_load = found.get("model", {}).get("loads") is not False
    return _Export(dest, source, sources_of(found), *place, time, bool(saved), may_load)


def _remove(site: Site, export: _Export) -> None:
    for source in export.sources:  # first, so that no sweep brings it back
        site.records("removed").put(source, {"save": _save(source)})
    try:
        remove_export(export.dest)
    except CkptError as error:
        log.warning(f"Keeping {export.dest}: {error}")
        return
    if urls.is_local(export.dest):
        with suppress(OSError):  # unless the step has other exports
            os.rmdir(position(export.dest, site.exports).step or "")
    for kind in ("exports", "staleness"):
        site.records(kind).drop(export.dest)
    log.info(f"Removed {export.dest}: its run has {site.keep} newer exports")


def _name_latest(site: Site, folder: str, dest: str) -> None:
    url, text = urls.join(folder, LATEST), f"{dest.removeprefix(folder).strip('/')}\n"
    records, entry = site.records("exports"), store(url).stat(url)
    held = (read_bytes(url, 4096) or b"").decode(errors="replace")
    if held == text:
        return
    if urls.real(url) != url or (entry and held not in records.get(url).get("texts", ())):
        log.warning(f"{url} is not ours, so it is not made to name {dest}.")
        return
    records.put(url, {"texts": [held or text, text]})
    store(url).write_bytes(url, text.encode())
