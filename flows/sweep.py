"""The flow `sweep`: converts the finished checkpoints that no event has brought."""

import re
from collections.abc import Iterable
from contextlib import suppress

from prefect import flow, get_run_logger

from ckptcore.checkpoint.find_model import natural_key
from ckptcore.containers import manifest
from ckptcore.errors import CkptError, OptionError, SourceError, VerificationError, storage_faults
from ckptcore.sources import SOURCES
from ckptcore.storage import urls
from ckptcore.text import one_line
from ckptcore.workspace.leftovers import is_taken
from ckptflow.flows.convert import convert
from ckptflow.tasks.intake.attempts import Attempts
from ckptflow.tasks.intake.site import Payload, Site
from ckptflow.tasks.intake.watching import (
    Found,
    checkpoints_under,
    exports_under,
    snapshot,
    why_unfinished,
)
from ckptflow.tasks.reporting.report import literal, post, table

_EXPORTED, _UNFINISHED = "exported earlier", "unfinished"


@flow(flow_run_name="sweep {site.source_root}", persist_result=False)
def sweep(site: Site) -> dict[str, str]:
    """Convert each finished checkpoint under the source root that has no export."""
    outcomes: dict[str, str] = {}
    with storage_faults():
        done, runs = _exported(site), _by_run(checkpoints_under(site))
    for checkpoints in runs:
        for found in checkpoints:
            is_done = found.source in done or urls.join(site.exports, found.name) in done
            outcomes[found.name] = _EXPORTED if is_done else _try(found, site)
            if site.newest_only and not outcomes[found.name].startswith(_UNFINISHED):
                break
    news = {name: outcome for name, outcome in outcomes.items() if outcome != _EXPORTED}
    for name, outcome in news.items():
        get_run_logger().info("%s: %s", one_line(name), outcome)
    rows = ((literal(name, True), literal(outcome, True)) for name, outcome in news.items())
    summary = f"{len(outcomes)} checkpoints, of which {len(news)} had no export"
    post("sweep-report", summary, f"# {summary}", table(("Checkpoint", "Outcome"), rows))
    return outcomes


def _exported(site: Site) -> set[str]:
    """The exports' folders and their sources: an event may have given one another name."""
    done = set(folders := exports_under(site))
    for folder in folders:
        with suppress(VerificationError, PermissionError):  # the audit's business
            if found := manifest.read(folder):
                done.add(found["job"]["source"])
                source = SOURCES.get(found["source"]["format"])
                if source and not source.separate_files:  # whose folder may hold many
                    done.add(found["source"]["url"])
    return done


def _by_run(checkpoints: Iterable[Found]) -> list[list[Found]]:
    """A run is a folder of checkpoints. Newest first: by their numbers, or else by time."""
    runs: dict[str, list[Found]] = {}
    for found in checkpoints:
        runs.setdefault(found.name.rpartition("/")[0], []).append(found)
    for members in runs.values():
        if len({re.sub("[0-9]+", "0", found.name) for found in members}) == 1:
            members.sort(key=lambda found: natural_key(found.name), reverse=True)
        else:
            members.sort(key=_saved_at, reverse=True)
    return list(runs.values())


def _saved_at(found: Found) -> float:
    with suppress(PermissionError):  # its own turn reports that
        return max((entry.modified for entry in snapshot(found.source)), default=0)
    return 0


def _try(found: Found, site: Site) -> str:
    """Whatever happens to one checkpoint, the sweep goes on."""
    try:
        with storage_faults():
            job = site.job(Payload(source=found.source, name=found.name))
            attempts = Attempts(site, job)
            if attempts.used_up:
                return "given up until its files change"
            if reason := why_unfinished(job, site.settle_seconds):
                return f"{_UNFINISHED}: {reason}"
            if is_taken(job.dest):
                return "being exported by another run"
            attempts.count()
            error = convert(job, return_state=True).result(raise_on_failure=False)
            if not isinstance(error, BaseException):
                attempts.forget()
                return "published"
            if isinstance(error, OptionError | SourceError | VerificationError):
                attempts.count(final=True)
            return f"failed: {error}"
    except CkptError as error:
        return f"failed: {error}"
