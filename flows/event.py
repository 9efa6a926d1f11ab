"""The flow that a `training.finished` event starts."""

import time

from prefect import flow, get_run_logger
from prefect.runtime import flow_run

from ckptcore.errors import BusyError, OptionError, storage_faults
from ckptcore.stages.result import Result
from ckptflow.flows.convert import export, thread_runner
from ckptflow.tasks.intake.site import Payload, Site
from ckptflow.tasks.intake.watching import wait_until_finished
from ckptflow.tasks.reporting.outcome import failures_announced, short_name

_BUSY_SECONDS = 3


def _source_of(payload: str) -> str:
    try:
        return Payload.read(payload).source
    except OptionError:
        return "a malformed event"


def _run_name() -> str:
    return f"export {short_name(_source_of(flow_run.parameters['payload']))}"


@flow(flow_run_name=_run_name, task_runner=thread_runner(), persist_result=False)
def on_training_finished(payload: str, site: Site) -> Result:
    """Export the checkpoint that an event announces, once it is finished.

    Args:
        payload: The event's payload as JSON text: `{"source": URL, "name": ..., "options": {...}}`.
        site: The roots and the defaults, which no event can change.
    """
    # The payload is text because Prefect makes no run at all of parameters that it rejects.
    with failures_announced(_source_of(payload)):
        with storage_faults():
            job = site.job(Payload.read(payload))
        wait_until_finished(job, site)
        while True:
            try:
                return export(job)
            except BusyError as error:  # the same event twice: the second finds the export done
                get_run_logger().info("%s", error)
                time.sleep(_BUSY_SECONDS)
