"""The order of the stages. `--direct` runs them as they are, and the flow as Prefect tasks."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from ckptcore.errors import Stopped
from ckptcore.job.options import Job
from ckptcore.models.check.request import CheckResult
from ckptcore.stages.check import check
from ckptcore.stages.consolidate import consolidate
from ckptcore.stages.dedup import Savings, dedup
from ckptcore.stages.evaluate import ModelRun, evaluate
from ckptcore.stages.gate import GateResult, gate
from ckptcore.stages.plan import PlanReceipt, plan
from ckptcore.stages.publish import publish
from ckptcore.stages.result import Result
from ckptcore.stages.rounding import Rounding
from ckptcore.stages.verify import verify, verify_file, verify_published
from ckptcore.stages.write import Written, write
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import Run

T = TypeVar("T")


class Stages(NamedTuple):
    """The stages, or stand-ins that call them."""

    plan: Callable[[Job], PlanReceipt] = plan
    check: Callable[[Workspace], CheckResult | None] = check
    dedup: Callable[[Workspace], Savings] = dedup
    write: Callable[[Workspace, str], Written] = write
    consolidate: Callable[[Workspace, CheckResult | None], Rounding | None] = consolidate
    verify_file: Callable[[Workspace, str], list[str]] = verify_file
    verify: Callable[[Workspace, list[str]], None] = verify
    verify_published: Callable[[Workspace], None] = verify_published
    evaluate: Callable[[Workspace, bool], ModelRun] = evaluate
    gate: Callable[[Workspace, bool], GateResult] = gate
    publish: Callable[[Workspace], None] = publish


class PerFile(Protocol):
    def __call__(self, stage: Callable[[Workspace, str], T], planned: PlanReceipt) -> list[T]:
        """Run `stage` for each weight file, several at a time. Raise at the first failure."""


def run_stages(run: Run, stages: Stages, per_file: PerFile) -> Result:
    with run.timed("plan"):
        planned = stages.plan(run.job)
    workspace, size = planned.workspace, planned.summary.size
    if planned.is_published:
        with run.timed("verify", size):
            stages.verify_published(workspace)
        ran = _evaluate_if_needed(run, stages, planned)
        return Result.of(run, planned, ran, _gate_if_needed(run, stages, planned))
    with _beside(run, partial(stages.check, workspace)) as checking:
        with run.timed("dedup"):
            savings = stages.dedup(workspace)
        with run.timed("write", size):
            written = per_file(stages.write, planned)
        with run.timed("check"):
            verdict = checking.result()
    with run.timed("consolidate"):
        rounding = stages.consolidate(workspace, verdict)
    with run.timed("verify", size):
        not_finite = per_file(stages.verify_file, planned)
        stages.verify(workspace, [name for names in not_finite for name in names])
    ran = _evaluate_if_needed(run, stages, planned)
    gated = _gate_if_needed(run, stages, planned)
    with run.timed("publish"):
        stages.publish(workspace)
    return Result.of(run, planned, ran, gated, verdict, savings, written, rounding)


def _evaluate_if_needed(run: Run, stages: Stages, planned: PlanReceipt) -> ModelRun:
    if not planned.needs_evaluation:
        return ModelRun()
    with run.timed("evaluate", planned.summary.size):
        return stages.evaluate(planned.workspace, planned.is_published)


def _gate_if_needed(run: Run, stages: Stages, planned: PlanReceipt) -> GateResult:
    if not run.job.gate:
        return GateResult(None, {})
    with run.timed("gate"):
        return stages.gate(planned.workspace, planned.is_published)


@contextmanager
def _beside(run: Run, stage: Callable[[], T]) -> Iterator["Future[T]"]:
    """Run `stage` on a thread. Whichever fails first, it or the block, stops the other."""

    def guarded() -> T:
        try:
            return stage()
        except BaseException:
            run.pool.stop.set()
            raise

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(copy_context().run, guarded)
        try:
            yield future
        except BaseException as error:
            run.pool.stop.set()
            if isinstance(error, Stopped):
                future.result()  # raises the cause, if that was the stage
            raise
