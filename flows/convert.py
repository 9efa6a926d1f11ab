"""The flow `convert`: plan -> dedup -> write -> consolidate -> verify -> publish."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from prefect import Task, flow, unmapped
from prefect.context import FlowRunContext
from prefect.futures import as_completed
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from ckptcore.errors import OptionError, StorageError
from ckptcore.job.options import Job
from ckptcore.stages.plan import PlanReceipt
from ckptcore.stages.result import Result
from ckptcore.workspace.run import FILES_AT_ONCE, Run
from ckptflow.tasks import stages
from ckptflow.tasks.reporting.outcome import announce, failures_announced, short_name
from ckptflow.tasks.reporting.report import live_progress

T = TypeVar("T")


def thread_runner() -> Any:
    return ThreadPoolTaskRunner(max_workers=FILES_AT_ONCE)


def _run_name() -> str:
    job = flow_run.parameters["job"]
    return f"convert {short_name(job['source'] if isinstance(job, dict) else job.source)}"


@flow(flow_run_name=_run_name, task_runner=thread_runner(), persist_result=False)
def convert(job: Job) -> Result:
    """Convert one checkpoint, verify the result and publish it."""
    with failures_announced(job.source):
        return export(job)


def export(job: Job) -> Result:
    """The pipeline, as tasks of the flow that calls it."""
    # Left in reverse: the writers are stopped before the runner waits for them.
    with _task_runner(job) as runner, Run(job) as run, live_progress(run):
        result = _stages(run, runner)
    announce(result)
    return result


def _stages(run: Run, runner: Any) -> Result:
    with run.timed("plan"):
        planned = stages.plan(run.job)
    workspace, size = planned.workspace, planned.summary.size
    if planned.is_published:
        with run.timed("verify", size):
            stages.verify_published(workspace)
        return Result.of(run, planned)
    with run.timed("dedup"):
        savings = stages.dedup(workspace)
    with run.timed("write", size):
        written = _per_file(stages.write, planned, run, runner)
    with run.timed("consolidate"):
        stages.consolidate(workspace)
    with run.timed("verify", size):
        not_finite = _per_file(stages.verify_file, planned, run, runner)
        stages.verify(workspace, [name for names in not_finite for name in names])
    with run.timed("publish"):
        stages.publish(workspace)
    return Result.of(run, planned, savings, written)


def _per_file(task: Task[..., T], planned: PlanReceipt, run: Run, runner: Any) -> list[T]:
    """Map a task over the weight files. The first failure does not wait for the rest."""
    files = planned.summary.weight_files
    futures = runner.map(task, {"workspace": unmapped(planned.workspace), "file": files})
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
    """The flow's own runner, unless the job names a Dask cluster."""
    if not job.dask:
        context = FlowRunContext.get()
        assert context is not None
        yield context.task_runner
        return
    try:
        from distributed import KilledWorker
        from prefect_dask import DaskTaskRunner
    except ImportError as error:
        raise OptionError("--dask needs prefect-dask: install the `dask` extra.") from error
    with DaskTaskRunner(address=job.dask) as runner:
        try:
            runner.client.scheduler_info()
        except (OSError, ValueError) as error:
            raise OptionError(f"No Dask scheduler answers at {job.dask}: {error}") from error
        try:
            yield runner
        except KilledWorker as error:
            raise StorageError(f"Dask's workers keep dying: {error}") from error
