"""The stages in one process, without Prefect."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any, TypeVar

from ckptcore.checkpoint.names import natural_key
from ckptcore.containers import manifest
from ckptcore.containers.manifest import Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.errors import OptionError, TakenError, storage_faults
from ckptcore.job.options import Job, checkpoints_read
from ckptcore.models.check.by_class import check_by_class
from ckptcore.stages.pipeline import Stages, run_stages
from ckptcore.stages.plan import PlanReceipt, lay_out_export
from ckptcore.stages.register import with_registration
from ckptcore.stages.result import Result
from ckptcore.stages.verify import check_export
from ckptcore.storage import pin, urls
from ckptcore.workspace.plan_store import FILES_AT_ONCE, Workspace
from ckptcore.workspace.run import Run

T = TypeVar("T")


def convert(job: Job | Mapping[str, Any]) -> Result:
    """Run a job. The destination ends up whole and verified, or as it was before.

    Memory is bound by `job.memory` and the size of the metadata. Raises a `CkptError`.
    """
    job = Job.parse(job)
    if job.dask:
        raise OptionError("--dask needs the Prefect flow, so it does not go with --direct.")
    with Run(job) as run:
        result = run_stages(run, Stages(), partial(_per_file, run))
    return with_registration(job, result)


def dry_run(job: Job) -> Result:
    """What `convert` would do. Reads metadata and writes nothing."""
    plan, conversion, _, is_published = lay_out_export(job.absolute())
    request, tensors = conversion.check.request, conversion.export.tensors
    checked = check_by_class(request, lambda: None) if request and not is_published else None
    contents = {
        name: {"dtype": tensors[name].dtype.name, "shape": list(tensors[name].shape)}
        for name in sorted(tensors, key=natural_key)
    }
    return Result(**dict(plan.summary.with_check(checked)), status="planned", contents=contents)


def is_current(job: Job) -> bool:
    """Whether the job would give the export that its destination has. It writes nothing."""
    try:
        plan, _, files, is_published = lay_out_export(job.absolute())
    except TakenError:
        return False
    if not plan.needs_byte_check:
        return is_published
    remote = any(map(urls.protocol, checkpoints_read(plan.job)))
    with storage_faults(), WorkerPool(job.workers, job.memory, remote) as pool:
        found = manifest.require(plan.job.dest)
        return all(stream(f.sections, pool).record == found["files"][f.name] for f in files)


def verify_export(url: str) -> Manifest:
    """Check a published export against its manifest, or raise `VerificationError`."""
    url = urls.normalize(url)
    with storage_faults(), WorkerPool(remote=bool(urls.protocol(url))) as pool:
        return check_export(pin(url), pool)


def _per_file(run: Run, stage: Callable[[Workspace, str], T], planned: PlanReceipt) -> list[T]:
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        try:
            futures = [
                threads.submit(stage, planned.workspace, f) for f in planned.summary.weight_files
            ]
            return [future.result() for future in as_completed(futures)]
        except BaseException:
            run.pool.stop.set()
            raise
