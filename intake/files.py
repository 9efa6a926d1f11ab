"""The files on which a checkpoint's export depends, as they are now."""

import re
import time
from contextlib import suppress

from ckptcore.errors import IncompleteError
from ckptcore.formats import detection
from ckptcore.formats.assets import is_shared
from ckptcore.job.options import Job
from ckptcore.stages.plan import plan_ahead
from ckptcore.storage import store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs
from ckptflow.intake.discovery import final_model, steps_in
from ckptflow.intake.jobs import run_files
from ckptflow.intake.runs import folders_between, position
from ckptflow.intake.site import Site

_LOGS = re.compile(r".*(\.(log|out|err|jsonl|csv)|tfevents.*)")  # they may grow for ever


def snapshot(url: str, depth: int = detection.MAX_DEPTH) -> list[Entry]:
    """The files that may belong to the checkpoint at `url`."""
    entry = store(url).stat(url)
    if entry is None or not entry.is_folder:
        return [entry] if entry else []
    folder, files = Folder(url, Inputs()), []
    others = steps_in(folder) if final_model(folder) else []
    for name, inner in folder.entries.items():
        if not inner.is_folder:
            files += [] if _LOGS.fullmatch(name) else [inner]
        elif depth and name not in others and name[0] != "." and urls.real(inner.url) == inner.url:
            files += snapshot(inner.url, depth - 1)
    return sorted(files)


def saved_at(url: str) -> float:
    with suppress(PermissionError):  # its conversion reports that
        return max((entry.modified for entry in snapshot(url)), default=0)
    return 0


def watched(site: Site, source: str, job: Job | None) -> list[Entry]:
    """The checkpoint, its run's files, and what its job takes from elsewhere under the root."""
    run = position(source, site.sources).run
    files = snapshot(source) + run_files(site, source)
    for folder in (run, *folders_between(run, source)[:-1]):
        files += [e for name, e in store(folder).entries(folder).items() if is_shared(name)]
    for url in job.model_copy(update={"run_folder": None}).paths if job else ():
        files += snapshot(url, 0) if urls.is_local(url) or urls.contains(site.sources, url) else []
    return sorted({entry for entry in files if not entry.is_folder})


def why_unfinished(job: Job, settle_seconds: float) -> str | None:
    """None if the checkpoint is whole and at rest, or has a fault that waiting will not mend."""
    before = snapshot(job.source)
    age = time.time() - max((entry.modified for entry in before), default=0)
    time.sleep(min(max(settle_seconds - age, 0), settle_seconds))
    try:
        plan_ahead(job)
    except IncompleteError as error:
        return error.cause
    except Exception:
        pass  # the conversion meets it again, and reports it
    return None if snapshot(job.source) == before else f"{job.source} is still being written."
