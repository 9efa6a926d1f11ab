"""The flow `convert`: the stages of ckptcore, each as a task."""

from collections.abc import Callable
from typing import Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from ckptcore.errors import CkptError
from ckptcore.job.options import Job
from ckptcore.stages.pipeline import Stages, run_stages
from ckptcore.stages.result import Result
from ckptcore.workspace.plan_store import FILES_AT_ONCE, Workspace
from ckptcore.workspace.run import Run
from ckptflow.client.labels import TAG
from ckptflow.flows.per_file import per_file_of
from ckptflow.intake.orders import Order, fulfil
from ckptflow.intake.runs import title
from ckptflow.intake.site import Site
from ckptflow.tasks import stages
from ckptflow.tasks.cancellation import is_cancelled, raise_if_cancelled, stopping_on_cancel
from ckptflow.tasks.prefect_internals import without_tag
from ckptflow.tasks.reporting.outbox import Outbox
from ckptflow.tasks.reporting.outcome import completed, failures_announced, tell_caller
from ckptflow.tasks.reporting.report import live_progress
from ckptflow.tasks.reporting.training_runs import show_run_of


def thread_runner() -> Any:
    return ThreadPoolTaskRunner(max_workers=FILES_AT_ONCE)


def _run_name() -> str:
    job = flow_run.parameters["job"]
    return f"convert {title(job['source'] if isinstance(job, dict) else job.source)}"


@flow(flow_run_name=_run_name, task_runner=thread_runner(), persist_result=False)
def convert(job: Job) -> Result:
    """Convert one checkpoint, verify the result and publish it."""
    with failures_announced(job.source):
        return completed(export(job, Outbox.at_home()))


def export_for_site(order: Order, site: Site) -> Result:
    """Fulfil an order of the service, and bring its training run's artifact up to date."""

    def run_job(job: Job, wrap_stages: Callable[[Stages], Stages]) -> Result:
        return export(job, Outbox.of_site(site), wrap_stages)

    try:
        result = fulfil(site, order, run_job, is_cancelled)
    except CkptError:
        show_run_of(site, order.source)
        raise
    show_run_of(site, order.source)
    return result


def export(
    job: Job, outbox: Outbox, wrap_stages: Callable[[Stages], Stages] = lambda stages: stages
) -> Result:
    """Run the pipeline as tasks of the calling flow."""

    def publish(workspace: Workspace) -> None:
        raise_if_cancelled()
        outbox.hold(workspace)
        stages.publish(workspace)

    run, tasks = Run(job), wrap_stages(stages.TASKS._replace(publish=publish))
    # Prefect would ask its server about a task's tags before it starts each one.
    with live_progress(run), stopping_on_cancel(run), without_tag(TAG):
        # Left in reverse: the writers are stopped before the runner waits for them.
        with per_file_of(run) as per_file, run:
            result = run_stages(run, tasks, per_file)
        tell_caller(result)
    outbox.announce(run.staging.dest, result)
    if not job.register_as:
        return result
    return result.model_copy(update={"registered": stages.register(job, result.source)})
