"""The files on which a checkpoint's export depends, and whether its save has finished."""

import time

from ckptcore.errors import IncompleteError
from ckptcore.job.options import Job
from ckptcore.stages.plan import plan_ahead
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptflow.intake.listings import Listings
from ckptflow.intake.records import digest
from ckptflow.intake.runs import folders_between, position
from ckptflow.intake.site import Site


def identify_save(source: str, listings: Listings) -> str:
    """Return a hash that changes when the checkpoint is saved again, but not on a `chmod`."""
    files = listings.checkpoint_files(source)
    return digest([(file.url, file.size, file.modified) for file in files])


def extra_paths(site: Site, job: Job) -> list[str]:
    """List what a job reads beside its source, as far as the service watches it for changes."""
    paths = job.model_copy(update={"run_folder": None}).paths
    return [url for url in paths if urls.is_local(url) or urls.contains(site.sources, url)]


def identify_inputs(site: Site, source: str, paths: list[str], listings: Listings) -> str:
    """Return a hash that changes when anything touches a file that the export would read.

    Those files are the checkpoint's, the ones that its run shares, and the ones at `paths`.
    """
    run = position(source, site.sources).run
    files: list[Entry] = [*listings.checkpoint_files(source)]
    for folder in (run, *folders_between(run, source)[:-1]):
        files += listings.shared_files(folder)
    for url in paths:
        files += listings.checkpoint_files(url, 0)
    return digest(files)


def why_unfinished(job: Job, settle_seconds: float) -> str | None:
    """Say why the job must wait for its checkpoint.

    Returns None if the checkpoint is whole and at rest, or has a fault that waiting cannot mend.
    """
    before = Listings().checkpoint_files(job.source)
    age = time.time() - max((entry.modified for entry in before), default=0)
    time.sleep(min(max(settle_seconds - age, 0), settle_seconds))
    try:
        plan_ahead(job)
    except IncompleteError as error:
        return error.cause
    except Exception:
        pass  # the export meets the error again, and reports it
    is_at_rest = Listings().checkpoint_files(job.source) == before
    return None if is_at_rest else f"{job.source} is still being written."
