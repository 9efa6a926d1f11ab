"""Dask workers that run as Slurm jobs for the length of one conversion.

dask-jobqueue writes the job script from its own settings, under `jobqueue.slurm`. The jobs are
submitted here, because its `scale` would only log a refusal by `sbatch`, and then wait for ever.
"""

import logging
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckptcore.errors import OptionError, StorageError
from ckptcore.job.options import Job
from ckptcore.util.sizes import GiB

log = logging.getLogger(__name__)

_CORES = 8  # of a job, unless the settings say otherwise
_TASKS_PER_JOB = 2  # a task uses all cores, and the second hides the wait for a flush
_ASK_SECONDS = 5  # between questions to Slurm's controller
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


class SlurmJobs:
    def __init__(self, cluster: Any, most: int, logs: Path) -> None:
        self.cluster, self._most, self._logs = cluster, most, logs
        self._jobs: list[Any] = []
        self._asked = 0.0
        self._left_at_submission: tuple[str, int] | None = None

    def keep_running(self, stage: str, left: int) -> None:
        """Submit jobs for the `left` files of a stage, unless some are running or waiting."""
        if time.monotonic() < self._asked + _ASK_SECONDS:
            return
        self._asked = time.monotonic()
        if self._jobs and self._is_any_queued():
            return
        if self._left_at_submission == (stage, left):
            raise StorageError(
                f"The Slurm jobs ended without finishing a file. Their logs are in {self._logs}.",
                "The nodes need this Python, these paths, a route to this machine, and a "
                "`walltime` that is long enough for one file.",
            )
        self._left_at_submission = stage, left
        for _ in range(min(self._most, -(-left // _TASKS_PER_JOB))):
            self._submit()

    def cancel(self) -> None:
        for job in self._jobs:
            self.cluster.sync(job.close)

    def _submit(self) -> None:
        address, options = self.cluster.scheduler_address, self.cluster.new_spec["options"]
        job = self.cluster.job_cls(address, name=f"ckptflow-{len(self._jobs)}", **options)
        try:
            self.cluster.sync(job.start)
        except RuntimeError as error:
            raise OptionError(
                f"sbatch refused the job: {str(error).rpartition('stderr:')[2].strip()}",
                "Set `queue`, `account`, `cores` or `memory` under `jobqueue.slurm` in Dask's "
                "settings.",
            ) from error
        self._jobs.append(job)
        log.info(f"Submitted the Slurm job {job.job_id}")

    def _is_any_queued(self) -> bool:
        # squeue fails for a job that it has forgotten, so all of the user's jobs are listed.
        command = ["squeue", "--me", "--noheader", "--format=%A"]
        listed = subprocess.run(command, capture_output=True, text=True, check=False)
        ours = {job.job_id for job in self._jobs}
        return listed.returncode != 0 or not ours.isdisjoint(listed.stdout.split())


@contextmanager
def slurm_jobs(job: Job, most: int) -> Iterator[SlurmJobs]:
    """Start a scheduler for up to `most` jobs. Leaving the block cancels the jobs."""
    if not shutil.which("sbatch"):
        raise OptionError("--dask slurm needs sbatch, which is not on the path.")
    # The nodes read their certificate from here, and write their logs here.
    shared = Path(_setting("shared-temp-directory") or "~/.cache/ckptflow").expanduser()
    shared.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir=shared))
    logs = Path(_setting("log-directory") or folder)
    try:
        with _cluster(job, folder, logs) as cluster:
            jobs = SlurmJobs(cluster, most, logs)
            try:
                yield jobs
            finally:
                jobs.cancel()
    except StorageError:  # the logs may tell why
        raise
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


def _cluster(job: Job, folder: Path, logs: Path) -> Any:
    from dask_jobqueue import SLURMCluster

    quiet = ["--no-dashboard", "--dashboard-address", _NO_DASHBOARD["dashboard_address"]]
    return SLURMCluster(
        processes=1,
        cores=_TASKS_PER_JOB,
        job_cpu=_setting("job-cpu") or _setting("cores") or job.workers or _CORES,
        memory=_setting("memory") or f"{2 * GiB + _TASKS_PER_JOB * job.memory}B",
        security=True,  # or any user of the cluster could run code as this one
        shared_temp_directory=str(folder),
        log_directory=str(logs),
        scheduler_options=_NO_DASHBOARD | _setting("scheduler-options"),
        worker_extra_args=[*quiet, *_setting("worker-extra-args")],
    )


def _setting(key: str) -> Any:
    import dask_jobqueue  # noqa: F401  (it registers its defaults)
    from dask.config import get

    return get(f"jobqueue.slurm.{key}")
