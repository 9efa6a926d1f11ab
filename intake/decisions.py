"""What the service does: a pure function from an observation and the site to a list of actions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from ckptcore.errors import CkptError
from ckptflow.intake import retention
from ckptflow.intake.facts import BestStep, Export, Observation, Save, TrainersBest
from ckptflow.intake.runs import group_by_age, step_number
from ckptflow.intake.site import Payload, Site

LATEST, BEST = "latest", "best"  # the files in a run's folder of exports that name one export each
_NUMBER = re.compile("[0-9]+")


class Status(StrEnum):
    """What a sweep has found or made of a checkpoint. The worst comes first."""

    FAILED = "failed"
    GIVEN_UP = "given up until its files change"
    STALE = "stale"
    CANCELLED = "cancelled"
    UNFINISHED = "unfinished"
    DUE = "due"  # an action will export it
    BUSY = "being exported by another run"
    PUBLISHED = "published"
    EXPORTED = "exported earlier"
    TOO_OLD = "older than those kept"


class Outcome(NamedTuple):
    status: Status
    cause: str = ""
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.cause} {self.remedy}".rstrip(": ")


class ExportSave(NamedTuple):
    """Export a checkpoint that has no export, or whose exports stand for earlier saves."""

    save: Save
    payload: Payload | None  # the event whose name and options hold


class ReplaceExport(NamedTuple):
    """Export a checkpoint again, over its stale export."""

    save: Save
    export: Export


class ReportError(NamedTuple):
    save: Save
    error: CkptError


class RememberCancellation(NamedTuple):
    """Write down that an event was cancelled, since the server forgets old events."""

    source: str


class RememberBestStep(NamedTuple):
    run: str
    best: BestStep


class PointAt(NamedTuple):
    """Write the export's path into the file `name` in `folder`."""

    folder: str
    name: str
    export: Export


class RemovePointer(NamedTuple):
    """Remove the file `name` in `folder`, which has no export to name any more."""

    folder: str
    name: str


class RemoveExport(NamedTuple):
    export: Export


Attempt = ExportSave | ReplaceExport | ReportError
Chore = RememberCancellation | RememberBestStep | PointAt | RemovePointer | RemoveExport
Action = Attempt | Chore


class Decision(NamedTuple):
    outcomes: dict[str, Outcome]  # by source; `newest_only` leaves older checkpoints out
    actions: list[Action]


def decide(site: Site, observation: Observation, tried: Mapping[str, Outcome]) -> Decision:
    """Decide what to do next. `tried` has the outcome of each source that this sweep has tried.

    The decision counts on each attempt to succeed. After carrying the attempts out, observe and
    decide again: where an attempt has failed, an older checkpoint may take its place.
    """
    decision = Decision({}, [])
    runs = defaultdict(list)
    for save in observation.saves:
        runs[save.run].append(save)
    for run, saves in runs.items():
        best = observation.trainers_best.get(run, TrainersBest())
        for save, outcome, action in _decide_run(site, saves, best, tried):
            decision.outcomes[save.source] = outcome
            decision.actions.extend([action] if action else [])
    decision.actions.extend(_decide_retention(site, observation))
    return decision


def _decide_run(
    site: Site, saves: list[Save], best: TrainersBest, tried: Mapping[str, Outcome]
) -> Iterator[tuple[Save, Outcome, Action | None]]:
    """Go through a run's checkpoints from the newest, until enough of them have an export."""
    # Under `keep_best` any step may be the best, which only its export can tell.
    wanted, exported = None if site.keep_best else site.keep, 0
    for age in group_by_age(saves, site.sources):
        step = step_number(age[0].source, site.sources)
        is_surplus = wanted and exported >= wanted and step is not None and step not in best.steps
        statuses = set()
        for save in age:
            if save.source in tried:
                outcome, action = tried[save.source], None
            elif is_surplus:
                outcome, action = Outcome(Status.TOO_OLD), None
            else:
                outcome, action = _decide_save(site, save)
            statuses.add(outcome.status)
            yield save, outcome, action
        exported += bool(statuses & {Status.DUE, Status.PUBLISHED, Status.EXPORTED, Status.STALE})
        if site.newest_only and statuses != {Status.UNFINISHED}:
            return


def _decide_save(site: Site, save: Save) -> tuple[Outcome, Action | None]:
    if save.error and save.attempts and save.attempts.are_used_up:
        return Outcome(Status.GIVEN_UP, save.error.cause, save.error.remedy), None
    if save.error:
        return Outcome(Status.DUE), ReportError(save, save.error)
    if save.is_being_exported or (save.event and save.event.ended_at is None):
        return Outcome(Status.BUSY), None
    # A source may have several exports, such as one for each save of `last`.
    exports = [export for export in save.exports if export.has_own_name] or list(save.exports)
    if any(export.dest not in save.stale for export in exports):
        return Outcome(Status.EXPORTED), None
    if exports and not site.refresh:
        cause = f"Its files or options have changed since {exports[0].dest} was exported."
        return Outcome(Status.STALE, cause, "`serve --refresh` replaces that export."), None
    if not exports and save.was_removed:
        return Outcome(Status.TOO_OLD), None
    if _has_unrecorded_cancellation(save):
        return _CANCELLED, RememberCancellation(save.source)
    if _has_standing_cancellation(save):
        return _CANCELLED, None
    if save.attempts and save.attempts.are_used_up:
        return Outcome(Status.GIVEN_UP, save.attempts.cause, save.attempts.remedy), None
    if exports and _follows_its_source(site, exports, save):
        return Outcome(Status.DUE), ReplaceExport(save, exports[0])
    payload = save.event.payload if save.event and not exports else None
    return Outcome(Status.DUE), ExportSave(save, payload)


_CANCELLED = Outcome(
    Status.CANCELLED, "Somebody has cancelled its export.", "Send an event to have it exported."
)


def _has_unrecorded_cancellation(save: Save) -> bool:
    """Whether an event for this save was cancelled before its flow run could record that."""
    event, recorded = save.event, save.cancellation
    if not event or not event.is_cancelled or save.saved_at > (event.ended_at or 0):
        return False
    return recorded is None or recorded.cancelled_at < event.sent_at


def _has_standing_cancellation(save: Save) -> bool:
    """Whether this very save was cancelled, and no event has asked for it since."""
    event, recorded = save.event, save.cancellation
    if not recorded or not recorded.is_of_this_save:
        return False
    return not event or event.sent_at < recorded.cancelled_at


def _follows_its_source(site: Site, exports: list[Export], save: Save) -> bool:
    """Whether the first export may be replaced. A name such as `v1` stands for one save."""
    export, *others = exports
    numbers = set(_NUMBER.findall(export.dest.removeprefix(site.exports)))
    is_of_one_save = others or not numbers <= set(_NUMBER.findall(site.name_of(save.source)))
    return export.has_own_name or (export.is_ours and not is_of_one_save)


def _decide_retention(site: Site, observation: Observation) -> Iterator[Chore]:
    for run, best in observation.trainers_best.items():
        if best.newest and best.newest != best.remembered:
            yield RememberBestStep(run, best.newest)
    if not site.removes_exports:
        return
    for series in retention.find_series(site, observation.exports):
        if series.is_alone:
            yield PointAt(series.folder, LATEST, retention.select_latest(series.ages))
            if best_export := retention.select_best(site, series.ages):
                yield PointAt(series.folder, BEST, best_export)
            else:
                yield RemovePointer(series.folder, BEST)
        yield from map(RemoveExport, retention.select_removable(site, series, observation))
