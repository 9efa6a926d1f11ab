"""One export by the service, from an event or a sweep, with the records that it leaves."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from pydantic import BaseModel

from ckptcore.errors import BusyError, CkptError, OptionError, Stopped, storage_faults
from ckptcore.formats.steps import PICKING, with_steps_chosen
from ckptcore.job.options import Job
from ckptcore.stages.pipeline import Stages
from ckptcore.stages.result import Result
from ckptflow.intake import chores
from ckptflow.intake.attempts import Attempts
from ckptflow.intake.files import extra_paths, identify_inputs, identify_save
from ckptflow.intake.guards import guard_stages
from ckptflow.intake.listings import Listings
from ckptflow.intake.observation import Observer
from ckptflow.intake.remedies import service_remedies, with_service_remedies
from ckptflow.intake.site import Payload, Site

log = logging.getLogger(__name__)

# Runs a job, with its stages passed through the given function.
RunJob = Callable[[Job, Callable[[Stages], Stages]], Result]


class Order(BaseModel, frozen=True):
    """A job that the service is to run."""

    job: Job
    source: str  # the checkpoint whose records the export changes
    own_options: list[str]  # the options that are not inherited from the site or the run's files
    is_from_event: bool = False

    @classmethod
    def of_event(cls, site: Site, payload: Payload, job: Job) -> Self:
        """Order an event's job. Under `refresh` it replaces a stale export of the same source."""
        with storage_faults():
            source = with_steps_chosen(job).source
            observer = Observer(site, site.cache())
            old = observer.heading(job.dest) if site.refresh else None
            if old and source in old["sources"] and observer.staleness(old).is_stale():
                job = job.model_copy(update={"overwrite": True})
        return cls(job=job, source=source, own_options=own_options_of(payload), is_from_event=True)


def own_options_of(payload: Payload) -> list[str]:
    keys = {Payload.key(key) for key, value in payload.options.items() if value is not None}
    # Choosing steps turns into these two options of the job that the manifest records.
    return sorted(keys | {"average", "assets"} if keys & set(PICKING) else keys)


def fulfil(site: Site, order: Order, run_job: RunJob, is_cancelled: Callable[[], bool]) -> Result:
    """Run the order's job under the service's guards, record how it ends, and apply retention."""
    job, listings = order.job, Listings()
    with storage_faults():
        site.write_down()
        if order.is_from_event:  # an event always tries
            site.records("attempts").drop(order.source)
            site.records("cancelled").drop(order.source)
        save = identify_save(order.source, listings)
        inputs = identify_inputs(site, job.source, extra_paths(site, job), listings)
        attempts = Attempts.of_job(site, order.source, job)
        attempts.begin().write(site)
    note = {"own_options": order.own_options, "inputs": inputs}
    try:
        with service_remedies():
            result = run_job(job, partial(guard_stages, site, note))
    except BaseException as error:
        with suppress(OSError):
            _record_failure(site, order, attempts, error)
            if _is_stop(error) and is_cancelled():
                chores.record_cancellation(site, order.source, save)
        raise
    try:
        with storage_faults():
            site.records("attempts").drop(order.source)
            chores.tidy_around(site, job.dest)
    except CkptError as error:  # the export is published, so the run has succeeded
        log.warning(f"Could not tidy around {job.dest}: {error}")
    return with_service_remedies(result)


def _record_failure(site: Site, order: Order, before: Attempts, error: BaseException) -> None:
    """Count the failure against the checkpoint, unless the checkpoint is not to blame."""
    blames_event = order.is_from_event and (
        isinstance(error, OptionError) or any(getattr(order.job, key) for key in PICKING)
    )
    if _is_stop(error) or isinstance(error, BusyError) or blames_event:
        before.write(site)
    else:
        before.fail(error if isinstance(error, CkptError) else CkptError(repr(error))).write(site)


def _is_stop(error: BaseException) -> bool:
    return isinstance(error, Stopped) or not isinstance(error, Exception)
