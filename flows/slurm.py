"""Dask workers that run as Slurm jobs for the length of one conversion.

dask-jobqueue writes the job script from its own settings, under `jobqueue.slurm`. The jobs are
submitted here, because its `scale` would only log a refusal by `sbatch`, and then wait for ever.
"""

import logging
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ckptcore.errors import OptionError, StorageError
from ckptcore.job.options import Job
from ckptcore.util.sizes import GiB

log = logging.getLogger(__name__)

_CORES = 8  # of a job, unless the settings say otherwise
_TASKS_PER_JOB = 2  # a task uses all cores, and the second hides the wait for a flush
_ASK_SECONDS = 5  # between questions to Slurm's controller
_PATIENCE_SECONDS = 600  # with a controller that does not answer
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


class SlurmJobs:
    def __init__(self, cluster: Any, most: int, logs: Path) -> None:
        self.cluster, self._most, self._logs = cluster, most, logs
        self._jobs: list[Any] = []
        self.have_failed = False
        self._asked, self._answered = -math.inf, time.monotonic()
        self._left_at_submission: tuple[str, int] | None = None

    def keep_running(self, stage: str, left: int) -> None:
        """Submit jobs for the `left` files of a stage, unless some are running or waiting."""
        if time.monotonic() < self._asked + _ASK_SECONDS:
            return
        self._asked = time.monotonic()
        if self._jobs and self._is_any_queued():
            return
        if self._left_at_submission == (stage, left):
            self.have_failed = True
            raise StorageError(
                f"The Slurm jobs ended without finishing a file. Their logs are in {self._logs}.",
                "The nodes need this Python, these paths, a route to this machine, and a "
                "`walltime` that is long enough for one file.",
            )
        self._left_at_submission, self._answered = (stage, left), time.monotonic()
        for _ in range(min(self._most, -(-left // _TASKS_PER_JOB))):
            self._submit()

    def close(self) -> None:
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
        command = ["squeue", f"--user={os.getuid()}", "--noheader", "--format=%A"]
        try:
            listed = subprocess.check_output(command, text=True, timeout=_PATIENCE_SECONDS)
        except subprocess.SubprocessError as error:
            if time.monotonic() > self._answered + _PATIENCE_SECONDS:
                raise StorageError(f"Slurm does not say what its jobs do: {error}") from error
            return True
        self._answered = time.monotonic()
        return not {job.job_id for job in self._jobs}.isdisjoint(listed.split())


@contextmanager
def slurm_jobs(job: Job, most: int) -> Iterator[SlurmJobs]:
    """Start a scheduler for up to `most` jobs. Leaving the block cancels the jobs."""
    for program in ("sbatch", "squeue", "scancel"):
        if not shutil.which(program):
            raise OptionError(f"--dask slurm needs {program}, which is not on the path.")
    # The nodes read their certificate from here, and write their logs here.
    shared = Path(_setting("shared-temp-directory") or "~/.cache/ckptflow").expanduser()
    shared.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir=shared))
    logs = Path(_setting("log-directory") or folder)
    jobs = None
    try:
        with (
            _cluster(job, folder, logs) as cluster,
            closing(SlurmJobs(cluster, most, logs)) as jobs,
        ):
            yield jobs
    finally:
        if not (jobs and jobs.have_failed):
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
