"""One run of a job: its lock on the destination, its threads, and the tidying when it ends."""

import errno
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import ClassVar, Self

from ckptcore.containers.manifest import Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import (
    BusyError,
    OptionError,
    SourceError,
    Stopped,
    StorageError,
    VerificationError,
    redact,
    storage_faults,
)
from ckptcore.formats import registry
from ckptcore.job.options import Job, checkpoints_read
from ckptcore.report import Message
from ckptcore.storage import store, urls
from ckptcore.storage.background import stopping_after, stopping_on
from ckptcore.storage.base import Entry
from ckptcore.storage.lock import Lock
from ckptcore.util.heap import return_free_memory
from ckptcore.util.periodic import every
from ckptcore.workspace.destination import export_at, staging_of
from ckptcore.workspace.disk_staging import TemporaryStaging
from ckptcore.workspace.journal import UnreadableJournal
from ckptcore.workspace.placed import PlacedFiles
from ckptcore.workspace.plan_store import Workspace

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5  # how often a worker on another machine asks whether its run is still on
_TIDY_SECONDS = 3  # for tidying up after a stop, since the store may hang


class Run:
    """A context that locks the job's destination. After the context, no thread writes any more."""

    _here: ClassVar[dict[str, "Run"]] = {}  # the runs of this process, by destination

    def __init__(self, job: Job) -> None:
        self.job = job.absolute()
        self.staging = staging_of(self.job.dest)
        remote = any(map(urls.protocol, (self.job.dest, *checkpoints_read(self.job))))
        self.pool = WorkerPool(job.workers, job.memory, remote, self.staging.url)
        self.workspace: Workspace | None = None
        self.has_recovered = False  # whether this run has published an earlier run's export
        self._stage, self._total = "plan", 0
        self.seconds: dict[str, float] = {}
        self.parsed_manifest: tuple[Entry, Manifest] | None = None  # the staged one, with its file

    def __enter__(self) -> Self:
        with storage_faults():
            self.lock = self._claim()
        self._here[self.staging.dest] = self
        try:
            with storage_faults():
                self.staging.refuse_namesakes()
                self.has_recovered = self.staging.recover(self.pool)
                if self.has_recovered:
                    self.staging.clear()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def _claim(self) -> Lock:
        try:
            self.staging.check_able()
            return self.staging.claim()
        except (OSError, StorageError) as error:
            is_final = isinstance(error, BusyError | UnreadableJournal)
            if is_final or self.job.overwrite or not export_at(self.job.dest):
                raise
            # Repeating a finished export needs no right to write.
            self.staging = TemporaryStaging(self.staging.dest, error)
            return self.staging.claim()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        patience = partial(stopping_after, _TIDY_SECONDS) if _is_stop(error) else nullcontext
        try:
            self.pool.close()
            with patience():
                self._tidy(error)
        except (OSError, StorageError, Stopped) as fault:
            cause = redact(f"Could not tidy {self.staging.url} ({fault}).")
            log.warning(Message(cause, "Run `ckptflow clean` on the destination, with --remove."))
        finally:
            del self._here[self.staging.dest]
            with patience():
                self.staging.release(self.lock)

    @classmethod
    def on(cls, dest: str) -> "Run | None":
        """The run of this process that is writing `dest`."""
        return cls._here.get(urls.real(urls.normalize(dest)))

    @classmethod
    def holding(cls, dest: str) -> "Run":
        run = cls.on(dest)
        if run is None:
            raise Stopped(f"No run of this process holds {dest}.")
        return run

    def begin(self, name: str, fingerprint: str) -> Workspace:
        self.workspace = Workspace(
            dest=self.staging.dest,
            folder=urls.join(self.staging.url, name),
            fingerprint=fingerprint,
            workers=self.job.workers,
            memory=self.job.memory,
            remote=self.pool.remote,
            check_finite=self.job.check_finite,
            reads_once=registry.target(self.job.to).reads_once,
        )
        return self.workspace

    @contextmanager
    def timed(self, stage: str, total: int = 0) -> Iterator[None]:
        self._stage, self._total, self.pool.done = stage, total, 0
        started = time.perf_counter()
        yield
        return_free_memory()
        self.seconds[stage] = time.perf_counter() - started

    def progress(self) -> tuple[str, int, int]:
        """The current stage, its bytes done and its total. The total is 0 if nothing is counted."""
        return self._stage, min(self.pool.done, self._total), self._total

    def _tidy(self, error: BaseException | None) -> None:
        """Clear the staging folder, but keep finished files if a next run could succeed."""
        if self.workspace is None:
            return
        self.lock.check()
        self.staging.store.remove(self.workspace.running)
        if folder := self.staging.only_copy():
            remedy = (
                f"The same command, or `ckptflow clean {redact(self.staging.dest)} --remove`, "
                "puts a whole model at the destination."
            )
            log.warning(Message(f"Publishing broke off, and {redact(folder)} is kept.", remedy))
            return
        hopeless = isinstance(error, OptionError | SourceError | VerificationError)
        kept = [self.workspace.receipts]
        if _is_stop(error):  # an abandoned request may still place a file, which needs its note
            kept.append(PlacedFiles(self.workspace.folder, self.workspace.dest).folder)
        if error is None or hopeless or not any(map(self.staging.store.entries, kept)):
            self.staging.clear()


def _is_stop(error: BaseException | None) -> bool:
    return isinstance(error, Stopped) or not isinstance(error, Exception | None)


@contextmanager
def pool_for(workspace: Workspace) -> Iterator[WorkerPool]:
    """Give a stage its threads. Outside the run's process, they stop when the run has ended."""
    with storage_faults(), _blame_lost_inputs(workspace):
        if run := Run.on(workspace.dest):
            run.pool.raise_if_stopped()
            with stopping_on(run.pool.stop):
                yield run.pool
            return
        if not store(workspace.running).stat(workspace.running):
            raise Stopped(
                f"The run that was writing {workspace.dest} has ended, or this worker cannot see "
                f"{workspace.folder}.",
                "Give all workers the same paths.",
            )
        pool = WorkerPool(workspace.workers, workspace.memory, workspace.remote, workspace.folder)
        watching = every(_WATCH_SECONDS, lambda: _stop_if_ended(workspace, pool))
        with pool, watching, stopping_on(pool.stop):
            yield pool


@contextmanager
def _blame_lost_inputs(workspace: Workspace) -> Iterator[None]:
    """Blame a missing file on the source if the trainer has deleted the checkpoint meanwhile."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE:
            workspace.plan().touched_inputs()
        raise


def _stop_if_ended(workspace: Workspace, pool: WorkerPool) -> None:
    with suppress(OSError):
        if not store(workspace.running).stat(workspace.running):
            pool.stop.set()
