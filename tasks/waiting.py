"""An event's run waits for its checkpoint, but not while other runs wait for a turn."""

import time
from datetime import UTC, datetime

from prefect import get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from ckptcore.errors import IncompleteError, storage_faults
from ckptcore.job.options import Job
from ckptcore.storage import store
from ckptcore.workspace.leftovers import is_taken
from ckptflow.client import labels
from ckptflow.intake.files import why_unfinished
from ckptflow.intake.jobs import make_job
from ckptflow.intake.site import Payload, Site
from ckptflow.tasks.reporting.outcome import label

_POLL_SECONDS = 3
_ABSENT_SECONDS = 30  # what is not there at all is a typo, or NFS being late


@task(task_run_name="wait for the checkpoint", cache_policy=NO_CACHE, persist_result=False)
def wait_for_job(payload: str, site: Site) -> Job | None:
    """Return the event's job once it can start, or None if other flow runs should go first."""
    run, told = _this_run(), None
    since = float(run.labels.get(labels.WAITING_SINCE) or time.time())
    with storage_faults():
        while True:
            job = make_job(site, Payload.read(payload))  # anew: its run's files may be arriving too
            if is_taken(job.dest):  # the same event twice: the second finds the export done
                reason, since = f"another run is writing {job.dest}.", time.time()
            elif unfinished := why_unfinished(job, site.settle_seconds):
                reason = unfinished
                _give_up_if_late(job, reason, time.time() - since, site.wait_seconds)
            else:
                return job
            if reason != told:
                get_run_logger().info("Waiting: %s", told := reason)
            time.sleep(_POLL_SECONDS)
            if run.deployment_id and _others_are_due():
                label(run.id, {labels.WAITING_SINCE: since})
                return None


def _this_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def _give_up_if_late(job: Job, reason: str, waited: float, limit: float) -> None:
    if waited >= limit or (waited >= _ABSENT_SECONDS and not store(job.source).stat(job.source)):
        raise IncompleteError(
            f"{reason} Gave up after waiting {waited:.0f} s.",
            "Send the event again once the save has finished.",
        )


def _others_are_due() -> bool:
    due = {
        "tags": {"all_": [labels.TAG]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "next_scheduled_start_time": {"before_": datetime.now(UTC)},
    }
    with get_client(sync_client=True) as client:
        return bool(
            client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(due), limit=1)
        )
