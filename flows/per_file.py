"""Runs a stage once for each weight file: on the flow's own task runner, or on a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from urllib.parse import urlsplit

from prefect import unmapped
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from ckptcore.errors import OptionError, StorageError
from ckptcore.job.options import Job
from ckptcore.job.values import slurm_job_limit
from ckptcore.stages.pipeline import PerFile
from ckptcore.stages.plan import PlanReceipt
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import Run
from ckptflow.flows.slurm import slurm_jobs

T = TypeVar("T")
Submit = Callable[[Any, Workspace, list[str]], list[Any]]  # gives a future for each file
Tend = Callable[[str, int], None]  # is told the stage and the files left, while they are awaited

_PULSE_SECONDS = 0.5


@contextmanager
def per_file_of(run: Run) -> Iterator[PerFile]:
    if not run.job.dask:
        context = FlowRunContext.get()
        assert context is not None
        yield partial(_map, run, partial(_as_tasks, context.task_runner), None)
        return
    with _on_dask(run.job) as (submit, tend):
        yield partial(_map, run, submit, tend)


def _map(
    run: Run,
    submit: Submit,
    tend: Tend | None,
    stage: Callable[[Workspace, str], T],
    planned: PlanReceipt,
) -> list[T]:
    """Submit the stage for each weight file, and collect the results. A failure ends the wait."""
    files, sizes = planned.summary.weight_files, {f.name: f.size for f in planned.summary.files}
    ended: SimpleQueue[str] = SimpleQueue()
    futures = dict(zip(files, submit(stage, planned.workspace, files), strict=True))
    for file, future in futures.items():
        future.add_done_callback(lambda _, file=file: ended.put(file))
    results: list[T] = []
    finished = 0
    while len(results) < len(files):
        if tend:
            tend(run.progress()[0], len(files) - len(results))
        try:
            file = ended.get(timeout=_PULSE_SECONDS)
        except Empty:
            if run.job.dask:  # a cluster without workers would never notice
                run.pool.raise_if_stopped()
            continue
        results.append(futures[file].result())
        finished += sizes[file]
        run.pool.advance(max(0, finished - run.pool.done))  # the bytes of other machines
    return results


def _as_tasks(runner: Any, stage: Any, workspace: Workspace, files: list[str]) -> list[Any]:
    return list(runner.map(stage, {"workspace": unmapped(workspace), "file": files}))


def _as_calls(runner: Any, stage: Any, workspace: Workspace, files: list[str]) -> list[Any]:
    """Run the tasks' functions without Prefect, for workers that cannot reach its server."""
    call = partial(stage.fn, workspace)
    return [runner.client.submit(call, file, pure=False) for file in files]


@contextmanager
def _on_dask(job: Job) -> Iterator[tuple[Submit, Tend | None]]:
    most = slurm_job_limit(job.dask)
    if not find_spec("prefect_dask") or (most and not find_spec("dask_jobqueue")):
        raise OptionError(
            "--dask needs packages that are not installed.", "Install the `dask` extra."
        )
    from distributed import KilledWorker
    from prefect_dask import DaskTaskRunner

    with ExitStack() as stack:
        jobs = stack.enter_context(slurm_jobs(job, most)) if most else None
        where = {"cluster": jobs.cluster} if jobs else {"address": job.dask}
        runner = stack.enter_context(DaskTaskRunner(**where))
        try:
            runner.client.scheduler_info()
        except (OSError, ValueError) as error:
            raise OptionError(
                f"No Dask scheduler answers at {job.dask}: {error}.", "Check the address of --dask."
            ) from error
        submit = _as_calls if jobs and _is_server_on_loopback() else _as_tasks
        try:
            yield partial(submit, runner), jobs.keep_running if jobs else None
        except KilledWorker as error:
            raise StorageError(
                f"Dask's workers keep dying: {error}", "Give them more memory, or lower --memory."
            ) from error


def _is_server_on_loopback() -> bool:
    host = urlsplit(get_current_settings().api.url or "").hostname
    return host in (None, "localhost", "127.0.0.1", "::1")
