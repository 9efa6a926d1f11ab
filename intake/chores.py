"""Carries out the actions that export nothing: records, `latest` and `best`, and removals."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress

from ckptcore.containers import manifest
from ckptcore.errors import CkptError, redact, storage_faults
from ckptcore.storage import hub_urls, read_bytes, store, urls
from ckptcore.workspace.removal import remove_export
from ckptflow.intake.decisions import (
    Action,
    PointAt,
    RememberBestStep,
    RememberCancellation,
    RemoveExport,
    RemovePointer,
    decide,
)
from ckptflow.intake.facts import Export
from ckptflow.intake.files import identify_save
from ckptflow.intake.listings import Listings
from ckptflow.intake.observation import Observer
from ckptflow.intake.ownership import forget_export, require_unedited
from ckptflow.intake.runs import position
from ckptflow.intake.site import Site

log = logging.getLogger(__name__)


def do_chores(site: Site, actions: Iterable[Action]) -> None:
    """Carry out the chores among `actions`. One that cannot be done is a warning."""
    for action in actions:
        try:
            with storage_faults():
                match action:
                    case RememberCancellation(source):
                        record_cancellation(site, source, identify_save(source, Listings()))
                    case RememberBestStep(run, best):
                        site.records("best").put(run, best._asdict())
                    case PointAt(folder, name, export):
                        _point_at(site, urls.join(folder, name), export.dest)
                    case RemovePointer(folder, name):
                        _remove_pointer(site, urls.join(folder, name))
                    case RemoveExport(export):
                        _remove(site, export)
        except CkptError as error:
            log.warning(f"Could not tidy {site.exports}: {error}")


def tidy_around(site: Site, dest: str) -> None:
    """Apply retention to the run of the new export `dest`, which itself stays for now."""
    if site.removes_exports:
        folder = position(dest, site.exports).run
        actions = decide(site, Observer(site, site.cache()).observe_exports(folder), {}).actions
        spared = [a for a in actions if isinstance(a, RemoveExport) and a.export.dest == dest]
        do_chores(site, (action for action in actions if action not in spared))


def record_cancellation(site: Site, source: str, save: str) -> None:
    record = {"source": redact(source), "save": save, "at": time.time()}
    site.records("cancelled").put(source, record)


def _remove(site: Site, export: Export) -> None:
    if not store(export.dest).stat(urls.join(export.dest, manifest.NAME)):
        return  # another run has removed it meanwhile
    require_unedited(site, export.dest)
    observer = Observer(site, site.cache())
    heading = observer.heading(export.dest)
    # If the checkpoint has been saved again since, that save still deserves its export.
    is_current = not (heading and export.has_source and observer.staleness(heading).is_stale())
    for source in export.sources:  # first, so that no sweep brings the export back
        about = {"dest": export.dest, "source": source, "metrics": export.metrics}
        record = {"save": identify_save(source, Listings()) if is_current else ""}
        site.records("removed").put(source, record | about if source == export.source else record)
    remove_export(export.dest)
    if urls.is_local(export.dest):
        with suppress(OSError):  # unless the step has other exports
            os.rmdir(position(export.dest, site.exports).step or "")
    forget_export(site, export.dest)
    log.info(f"Removed {export.dest}: it is neither among the newest nor the best of its run")


def _point_at(site: Site, url: str, dest: str) -> None:
    """Make the file `url` name the export, unless somebody else has written that file."""
    if hub_urls.parse(url):
        return  # a publication is one commit, and the history shows the latest
    text = f"{dest.removeprefix(urls.parent(url)).strip('/')}\n"
    held = (read_bytes(url, 4096) or b"").decode(errors="replace")
    if held == text:
        return
    records, entry = site.records("exports"), store(url).stat(url)
    if urls.real(url) != url or (entry and held not in records.get(url).get("texts", ())):
        log.warning(f"{url} is not ours, so it is not made to name {dest}.")
        return
    records.put(url, {"texts": [held or text, text]})
    store(url).write_bytes(url, text.encode())


def _remove_pointer(site: Site, url: str) -> None:
    records = site.records("exports")
    texts = records.get(url).get("texts", ())
    if texts and (read_bytes(url, 4096) or b"").decode(errors="replace") in texts:
        store(url).remove(url)
        records.drop(url)
