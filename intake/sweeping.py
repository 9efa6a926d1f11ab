"""What a sweep does about each checkpoint that it finds."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from ckptcore.containers.manifest import Manifest
from ckptcore.errors import (
    BusyError,
    CkptError,
    OptionError,
    SourceError,
    VerificationError,
    storage_faults,
)
from ckptcore.formats import detection
from ckptcore.job.options import Job
from ckptcore.storage import urls
from ckptcore.storage.folder import Inputs
from ckptcore.workspace.destination import export_at
from ckptcore.workspace.leftovers import is_taken
from ckptflow.intake.attempts import Attempts
from ckptflow.intake.discovery import Found, checkpoints_under, exports_under
from ckptflow.intake.export_paths import has_own_name, sources_of
from ckptflow.intake.files import saved_at, why_unfinished
from ckptflow.intake.jobs import job_for
from ckptflow.intake.ownership import is_ours
from ckptflow.intake.retention import keep_newest, was_removed
from ckptflow.intake.runs import by_age, position
from ckptflow.intake.site import Payload, Site
from ckptflow.intake.staleness import is_stale, job_of


class Asked(NamedTuple):
    payload: Payload
    has_ended: bool


Events = Callable[[], dict[str, Asked]]
# Given a source, and its job or why it has none. Returns the error, if it fails.
Convert = Callable[[str, Job | None, str], BaseException | None]

ABANDONED_SECONDS = 3600  # after which an unfinished save is tried, so that it fails
_LASTING = (OptionError, SourceError, VerificationError)  # which trying again does not mend
_NUMBER = re.compile("[0-9]+")


class Status(StrEnum):
    """Worst first."""

    FAILED = "failed"
    GIVEN_UP = "given up until its files change"
    STALE = "stale"
    UNFINISHED = "unfinished"
    BUSY = "being exported by another run"
    PUBLISHED = "published"
    EXPORTED = "exported earlier"
    TOO_OLD = "older than those kept"


class Outcome(NamedTuple):
    status: Status
    why: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.why}" if self.why else str(self.status)


class Sweep:
    def __init__(self, site: Site, convert: Convert, events: Events) -> None:
        self._site, self._convert, self._events = site, convert, events
        self._dests = exports_under(site.exports)
        self._by_source: dict[str, list[str]] = {}  # an event may have given another name
        for dest in self._dests:
            with suppress(PermissionError):  # the audit's business, as is a damaged manifest
                for source in _stands_for(site, dest):
                    self._by_source.setdefault(source, []).append(dest)
        self._asked = events()

    def run(self) -> dict[str, Outcome]:
        """Each checkpoint's outcome, by its path under the root."""
        runs: dict[str, list[Found]] = {}
        for found in checkpoints_under(self._site):
            own = urls.join(self._site.sources, found.name).rstrip("/")
            run = own if found.is_final else position(found.source, self._site.sources).run
            runs.setdefault(run, []).append(found)
        outcomes = dict(pair for members in runs.values() for pair in self._sweep_run(members))
        keep_newest(self._site, self._dests)
        return outcomes

    def _sweep_run(self, members: list[Found]) -> Iterator[tuple[str, Outcome]]:
        site, exported = self._site, 0
        for age in by_age(members, site.sources, lambda found: saved_at(found.source)):
            is_surplus = bool(site.keep and exported >= site.keep)
            is_surplus = is_surplus and bool(position(age[0].source, site.sources).step)
            outcomes = [Outcome(Status.TOO_OLD) if is_surplus else self._try(each) for each in age]
            yield from zip((found.path for found in age), outcomes, strict=True)
            statuses = {outcome.status for outcome in outcomes}
            exported += bool(statuses & {Status.PUBLISHED, Status.EXPORTED, Status.STALE})
            if site.newest_only and statuses != {Status.UNFINISHED}:
                return

    def _try(self, found: Found) -> Outcome:
        """Whatever happens to one checkpoint, the sweep goes on."""
        try:
            with storage_faults():
                return self._outcome(found)
        except CkptError as error:
            self._convert(found.source, None, str(error))
            return Outcome(Status.FAILED, str(error))

    def _outcome(self, found: Found) -> Outcome:
        asked = self._asked_for(found.source)
        if asked and not asked.has_ended:
            return Outcome(Status.BUSY)
        dests = self._by_source.get(found.source, [])
        if exports := {dest: export for dest in dests if (export := export_at(dest))}:
            try:
                return self._renew(found, exports)
            except _LASTING as error:
                return self._attempt(found.source, None, str(error))
        if was_removed(self._site, found.source):
            return Outcome(Status.TOO_OLD)
        return self._export(found, asked.payload if asked else None)

    def _asked_for(self, source: str) -> Asked | None:
        outer = detection.outer_folder(source)
        if source in self._asked or outer not in self._asked:
            return self._asked.get(source)
        if position(source, self._site.sources).step != source:
            return self._asked[outer]
        # An event for a whole run, such as Megatron's, means one step: the one named as latest.
        with suppress(CkptError):
            if outer not in self._by_source and detection.locate(outer, Inputs())[1].url == source:
                return self._asked[outer]
        return None

    def _renew(self, found: Found, exports: dict[str, Manifest]) -> Outcome:
        """A source may have several exports, such as one for each save of `last`."""
        site = self._site
        own = [dest for dest in exports if has_own_name(site, dest, found.source)]
        if not all(is_stale(site, dest, exports[dest]) for dest in own or exports):
            return Outcome(Status.EXPORTED)
        dest, *others = own or exports
        if not site.refresh:
            return Outcome(Status.STALE, f"it has changed since {dest}. See `serve --refresh`.")
        numbers = set(_NUMBER.findall(dest.removeprefix(site.exports)))
        is_of_one_save = others or not numbers <= set(_NUMBER.findall(site.name_of(found.source)))
        if not own and (is_of_one_save or not is_ours(site, dest, exports[dest])):
            return self._export(found, None)  # `v1` stays what it is
        job = job_of(site, dest, exports[dest])
        return self._attempt(found.source, job.model_copy(update={"overwrite": True}))

    def _export(self, found: Found, payload: Payload | None) -> Outcome:
        try:
            if payload:
                job = job_for(self._site, payload)
            else:
                job = job_for(self._site, Payload(source=found.source), found.name)
        except _LASTING as error:
            return self._attempt(found.source, None, str(error))
        if self._is_done(found, job.dest):
            return Outcome(Status.EXPORTED)
        return self._attempt(found.source, job)

    def _is_done(self, found: Found, dest: str) -> bool:
        """By an event during this sweep, or before the sources were moved."""
        if not (export := export_at(dest)):
            return dest in self._dests
        theirs, path = sources_of(export), f"/{self._site.name_of(found.source)}"
        before = (url for url in theirs if not urls.contains(self._site.sources, url))
        return found.source in theirs or any(url.endswith(path) for url in before)

    def _attempt(self, source: str, job: Job | None, fault: str = "") -> Outcome:
        attempts = Attempts(self._site, source, job)
        if attempts.used_up:
            return Outcome(Status.GIVEN_UP, attempts.cause)
        if job and is_taken(job.dest):
            return Outcome(Status.BUSY)
        reason = job and why_unfinished(job, self._site.settle_seconds)
        if reason and attempts.wait() < ABANDONED_SECONDS:
            return Outcome(Status.UNFINISHED, reason)
        asked, self._asked = self._asked_for(source), self._events()
        if asked != self._asked_for(source):  # its event has come meanwhile
            return Outcome(Status.BUSY)
        attempts.begin()
        try:
            error = self._convert(source, job, fault)
        except BaseException:
            attempts.take_back()  # the sweep was stopped
            raise
        if error is None:
            attempts.forget()
            return Outcome(Status.PUBLISHED)
        if isinstance(error, BusyError):
            attempts.take_back()
            return Outcome(Status.BUSY)
        attempts.fail(str(error), isinstance(error, _LASTING))
        return Outcome(Status.FAILED, str(error))


def _stands_for(site: Site, dest: str) -> set[str]:
    """The export's sources. An average under a name of its own is none of its checkpoints."""
    found = export_at(dest)
    if not found or (
        found["job"].get("average") and not has_own_name(site, dest, found["job"]["source"])
    ):
        return set()
    return sources_of(found)
