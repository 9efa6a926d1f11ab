"""The stages in one process, without Prefect."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from ckptcore.containers.manifest import Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, storage_faults
from ckptcore.job.options import Job
from ckptcore.stages.consolidate import consolidate
from ckptcore.stages.dedup import dedup
from ckptcore.stages.plan import PlanReceipt, lay_out_export, plan
from ckptcore.stages.publish import publish
from ckptcore.stages.result import Result
from ckptcore.stages.verify import check_export, verify, verify_file, verify_published
from ckptcore.stages.write import write
from ckptcore.storage import urls
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import FILES_AT_ONCE, Run

T = TypeVar("T")


def convert(job: Job | Mapping[str, Any]) -> Result:
    """Run a job. The destination ends up whole and verified, or as it was before.

    Memory is bound by `job.memory` and the size of the metadata. Raises a `CkptError`.
    """
    job = Job.parse(job)
    if job.dask:
        raise OptionError("--dask needs the Prefect flow, so it does not go with --direct.")
    with Run(job) as run:
        with run.timed("plan"):
            planned = plan(run)
        workspace, size = planned.workspace, planned.summary.size
        if planned.is_published:
            with run.timed("verify", size):
                verify_published(workspace)
            return Result.of(run, planned)
        with run.timed("dedup"):
            savings = dedup(workspace)
        with run.timed("write", size):
            written = _per_file(write, planned, run)
        with run.timed("consolidate"):
            consolidate(workspace)
        with run.timed("verify", size):
            verify(
                workspace,
                [name for names in _per_file(verify_file, planned, run) for name in names],
            )
        with run.timed("publish"):
            publish(run, workspace)
        return Result.of(run, planned, savings, written)


def dry_run(job: Job) -> Result:
    """What `convert` would do. Reads metadata and writes nothing."""
    return Result(**dict(lay_out_export(job.absolute()).plan.summary), status="planned")


def verify_export(url: str) -> Manifest:
    """Check a published export against its manifest, or raise `VerificationError`."""
    url = urls.normalize(url)
    with storage_faults(), WorkerPool(remote=bool(urls.protocol(url))) as pool:
        return check_export(url, pool)


def _per_file(stage: Callable[[Workspace, str], T], planned: PlanReceipt, run: Run) -> list[T]:
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        try:
            futures = [
                pool.submit(stage, planned.workspace, f) for f in planned.summary.weight_files
            ]
            return [future.result() for future in as_completed(futures)]
        except BaseException:
            run.pool.stop.set()
            raise
