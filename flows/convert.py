"""The flow `convert`: the stages of ckptcore, each as a task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from prefect import flow, unmapped
from prefect.context import FlowRunContext
from prefect.futures import as_completed
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from ckptcore.errors import CkptError, OptionError, StorageError
from ckptcore.job.options import Job
from ckptcore.stages.pipeline import Stages, run_stages
from ckptcore.stages.plan import PlanReceipt
from ckptcore.stages.result import Result
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import FILES_AT_ONCE, Run
from ckptflow.client.labels import TAG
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

T = TypeVar("T")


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
        with _task_runner(job) as runner, run:
            result = run_stages(run, tasks, partial(_per_file, run, runner))
        tell_caller(result)
    outbox.announce(run.staging.dest, result)
    return result


def _per_file(
    run: Run, runner: Any, stage: Callable[[Workspace, str], T], planned: PlanReceipt
) -> list[T]:
    """Map a task over the weight files. The first failure does not wait for the rest."""
    files = planned.summary.weight_files
    futures = runner.map(stage, {"workspace": unmapped(planned.workspace), "file": files})
    sizes = {file.name: file.size for file in planned.summary.files}
    size_of = {future: sizes[file] for future, file in zip(futures, files, strict=True)}
    results, finished = [], 0
    for future in as_completed(futures):
        results.append(future.result())
        finished += size_of[future]
        run.pool.advance(max(0, finished - run.pool.done))  # the bytes of other machines
    return results


@contextmanager
def _task_runner(job: Job) -> Iterator[Any]:
    """Yield the flow's own runner, unless the job names a Dask cluster."""
    if not job.dask:
        context = FlowRunContext.get()
        assert context is not None
        yield context.task_runner
        return
    try:
        from distributed import KilledWorker
        from prefect_dask import DaskTaskRunner
    except ImportError as error:
        raise OptionError(
            "--dask needs prefect-dask, which is not installed.", "Install the `dask` extra."
        ) from error
    with DaskTaskRunner(address=job.dask) as runner:
        try:
            runner.client.scheduler_info()
        except (OSError, ValueError) as error:
            raise OptionError(
                f"No Dask scheduler answers at {job.dask}: {error}.", "Check the address of --dask."
            ) from error
        try:
            yield runner
        except KilledWorker as error:
            raise StorageError(
                f"Dask's workers keep dying: {error}", "Give them more memory, or lower --memory."
            ) from error
