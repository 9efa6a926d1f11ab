"""The flow that a `training.finished` event starts."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import cast

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Scheduled

from ckptcore.errors import BusyError
from ckptcore.stages.result import Result
from ckptflow.flows.convert import export_for_site, thread_runner
from ckptflow.intake.orders import Order
from ckptflow.intake.remedies import service_remedies
from ckptflow.intake.runs import title
from ckptflow.intake.site import Payload, Site, source_in
from ckptflow.tasks.reporting.outcome import completed, failures_announced
from ckptflow.tasks.waiting import wait_for_job

_AGAIN = timedelta(seconds=5)


def _run_name() -> str:
    root = dict(flow_run.parameters["site"]).get("source_root", "")
    return f"export {title(source_in(flow_run.parameters['payload']), root)}"


@flow(flow_run_name=_run_name, task_runner=thread_runner(), persist_result=False)
def on_training_finished(payload: str, site: Site) -> Result:
    """Export the checkpoint that an event announces, once it is finished.

    Args:
        payload: The event's payload as JSON text: `{"source": URL, "name": ..., "options": {...}}`.
        site: The roots and the defaults, which no event can change.
    """
    # The payload is text because Prefect makes no run at all of parameters that it rejects.
    with failures_announced(source_in(payload)), service_remedies():
        while job := wait_for_job(payload, site):
            order = Order.of_event(site, Payload.read(payload), job)
            with suppress(BusyError):
                return completed(export_for_site(order, site))
    message = "It waits for its checkpoint, and has let other runs go first."
    return cast(Result, Scheduled(scheduled_time=datetime.now(UTC) + _AGAIN, message=message))
