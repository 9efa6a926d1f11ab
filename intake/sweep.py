"""The sweep's executor: observe, decide and act, until nothing is left to try."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptcore.containers import manifest
from ckptcore.errors import BusyError, CkptError, Stopped, storage_faults
from ckptcore.formats import detection
from ckptcore.storage import store, urls
from ckptcore.workspace.leftovers import is_taken
from ckptflow.intake.attempts import LASTING_ERRORS, Attempts
from ckptflow.intake.chores import do_chores
from ckptflow.intake.decisions import (
    Attempt,
    Outcome,
    RemoveExport,
    ReplaceExport,
    ReportError,
    Status,
    decide,
)
from ckptflow.intake.facts import Event, Observation, Save
from ckptflow.intake.files import why_unfinished
from ckptflow.intake.jobs import make_job
from ckptflow.intake.observation import Observer
from ckptflow.intake.orders import Order, own_options_of
from ckptflow.intake.remedies import service_remedies
from ckptflow.intake.site import Payload, Site

ABANDONED_SECONDS = 3600  # after which an unfinished save is tried, so that it fails


class Host(NamedTuple):
    """What the sweep needs from the flow that runs it."""

    read_events: Callable[[], Mapping[str, Event]]  # the last event of each source
    export: Callable[[Order], object]  # calls `orders.fulfil`, and raises what that raises
    report_error: Callable[[str, CkptError], None]  # for a source that has no order


class Sweep:
    def __init__(self, site: Site, host: Host) -> None:
        self._site, self._host, self._cache = site, host, site.cache()

    def run(self) -> tuple[dict[str, Outcome], Observation]:
        """Return each checkpoint's outcome by its path under the root, and a last observation."""
        site = self._site
        site.write_down()
        tried: dict[str, Outcome] = {}
        while True:
            observation = self._observe()
            outcomes, actions = decide(site, observation, tried)
            if not (attempts := [action for action in actions if isinstance(action, Attempt)]):
                break
            for attempt in attempts:
                tried[attempt.save.source] = self._try(attempt)
        do_chores(site, actions)
        paths = {save.source: save.found.path for save in observation.saves}
        if any(isinstance(action, RemoveExport) for action in actions):
            observation = self._observe()
        # A checkpoint that was deleted during its attempt has no path any more.
        return {
            paths.get(s) or site.name_of(s): o for s, o in (tried | outcomes).items()
        }, observation

    def _observe(self) -> Observation:
        self._events = self._host.read_events()
        observation = Observer(self._site, self._cache).observe_site(self._events)
        with suppress(OSError):  # the next sweep then works the results out again
            self._cache.save(drop_unused=True)
        return observation

    def _try(self, attempt: Attempt) -> Outcome:
        """Make one attempt. Whatever happens to one checkpoint, the sweep goes on."""
        source = attempt.save.source
        try:
            with service_remedies(), storage_faults():
                order = self._order(attempt)
                if outcome := self._reason_to_wait(attempt.save, order):
                    return outcome
        except CkptError as error:
            if isinstance(error, LASTING_ERRORS):
                with suppress(OSError):
                    Attempts.of_job(self._site, source, None).fail(error).write(self._site)
            self._host.report_error(source, error)
            return Outcome(Status.FAILED, error.cause, error.remedy)
        return self._export(order)

    def _export(self, order: Order) -> Outcome:
        try:
            self._host.export(order)
        except BusyError:
            return Outcome(Status.BUSY)
        except Stopped:
            return Outcome(Status.CANCELLED)
        except CkptError as error:
            return Outcome(Status.FAILED, error.cause, error.remedy)
        except Exception as error:
            return Outcome(Status.FAILED, CkptError(repr(error)).cause)
        return Outcome(Status.PUBLISHED)

    def _order(self, attempt: Attempt) -> Order:
        site, found = self._site, attempt.save.found
        if isinstance(attempt, ReportError):
            raise attempt.error
        if isinstance(attempt, ReplaceExport):
            observer = Observer(site, self._cache)
            if old := observer.heading(attempt.export.dest):  # unless it was deleted meanwhile
                staleness = observer.staleness(old)
                job = staleness.todays_job().model_copy(update={"overwrite": True})
                return Order(job=job, source=found.source, own_options=staleness.own_options())
        elif payload := attempt.payload:
            job = make_job(site, payload)
            return Order(job=job, source=found.source, own_options=own_options_of(payload))
        job = make_job(site, Payload(source=found.source), found.name)
        return Order(job=job, source=found.source, own_options=[])

    def _reason_to_wait(self, save: Save, order: Order) -> Outcome | None:
        """Look once more, since the attempts before this one may have taken hours."""
        site, job = self._site, order.job
        if is_taken(job.dest):
            return Outcome(Status.BUSY)
        if not job.overwrite and self._is_exported_at(job.dest, save):
            return Outcome(Status.EXPORTED)
        if not store(save.source).stat(save.source):
            return Outcome(Status.TOO_OLD, "Its trainer has deleted it.")
        if reason := why_unfinished(job, site.settle_seconds):
            attempts = Attempts.of_job(site, save.source, job)
            if time.time() - attempts.since < ABANDONED_SECONDS:
                attempts._replace(cause=reason, remedy="").write(site)
                return Outcome(Status.UNFINISHED, reason)
        events, names = self._host.read_events(), (save.source, detection.outer_folder(save.source))
        has_new_event = any(events.get(name) != self._events.get(name) for name in names)
        return Outcome(Status.BUSY) if has_new_event else None

    def _is_exported_at(self, dest: str, save: Save) -> bool:
        """Whether an event has exported the checkpoint meanwhile, or its manifest is damaged."""
        if export := Observer(self._site, self._cache).heading(dest):
            return save.source in export["sources"]
        return store(dest).stat(urls.join(dest, manifest.NAME)) is not None
