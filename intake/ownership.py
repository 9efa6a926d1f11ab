"""Proof that an export is still as the service made it. People work in the same root."""

import logging

from ckptcore.containers import manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.readback import matches_record
from ckptcore.errors import CkptError, VerificationError, some, storage_faults
from ckptcore.storage import hub_urls, store, urls
from ckptcore.storage.base import Entry
from ckptflow.intake.records import Record, digest
from ckptflow.intake.site import Site

log = logging.getLogger(__name__)


def note_as_ours(site: Site, dest: str, about: Record) -> None:
    """Record that the service has just published or verified this export, and how it was made."""
    try:
        found = manifest.require(dest)
        note = {"fingerprint": found["fingerprint"], "dest": dest, "source": found["job"]["source"]}
        files = {"state": _state(found, _present_files(dest, found)), "edited": []}
        site.records("exports").put(dest, note | about)
        site.records("contents").put(dest, files)
    except (OSError, CkptError) as error:  # the export is there, so its run must not fail
        log.warning(f"Could not record {dest} as the service's own: {error}")


@storage_faults()
def require_unedited(site: Site, dest: str) -> None:
    """Raise if a file of the export has other content than its manifest says.

    The export is read back only if a file has been touched since it was last known. A file that is
    missing is no edit: nothing of it could be lost.
    """
    found, records = manifest.require(dest), site.records("contents")
    present = _present_files(dest, found)
    known, state = records.get(dest), _state(found, present)
    if known.get("state") != state:
        with WorkerPool(remote=not urls.is_local(dest)) as pool:
            edited = [
                n for n, f in present.items() if not matches_record(f.url, found["files"][n], pool)
            ]
        records.put(dest, known := {"state": state, "edited": edited})
    if known["edited"]:
        raise VerificationError(
            f"Somebody has changed {some(known['edited'])} in {dest}, so that export stays.",
            "Move it away or delete it, if it is no longer needed.",
        )


def forget_export(site: Site, dest: str) -> None:
    site.records("exports").drop(dest)
    site.records("contents").drop(dest)


def _present_files(dest: str, found: manifest.Manifest) -> dict[str, Entry]:
    # On the Hub an edited card stays through a replacement, and nothing is removed.
    names = (manifest.without_card(found) if hub_urls.parse(dest) else found)["files"]
    present = store(dest).stat_all(urls.join(dest, name) for name in names)
    return {url.removeprefix(f"{dest}/"): entry for url, entry in sorted(present.items())}


def _state(found: manifest.Manifest, files: dict[str, Entry]) -> str:
    return digest([found["fingerprint"], [(name, f.size, f.stamp) for name, f in files.items()]])
