"""The stages of ckptcore as Prefect tasks. Only addresses and small receipts pass through Prefect.

None has Prefect's retries: storage retries transient errors itself, and other errors last.
"""

from prefect import task
from prefect.cache_policies import NO_CACHE

from ckptcore.job.options import Job
from ckptcore.models.check.request import CheckResult
from ckptcore.stages import check as checking
from ckptcore.stages import consolidate as consolidating
from ckptcore.stages import dedup as deduplicating
from ckptcore.stages import evaluate as evaluating
from ckptcore.stages import gate as gating
from ckptcore.stages import plan as planning
from ckptcore.stages import publish as publishing
from ckptcore.stages import register as registering
from ckptcore.stages import verify as verifying
from ckptcore.stages import write as writing
from ckptcore.stages.pipeline import Stages
from ckptcore.stages.rounding import Rounding
from ckptcore.workspace.plan_store import Workspace
from ckptflow.tasks.reporting.logs import forward_logs


@task(task_run_name="plan", cache_policy=NO_CACHE, persist_result=False)
def plan(job: Job) -> planning.PlanReceipt:
    """Describe the source, apply the transforms and lay out the files."""
    return planning.plan(job)


@task(task_run_name="check", cache_policy=NO_CACHE, persist_result=False)
def check(workspace: Workspace) -> CheckResult | None:
    """Hold the names and shapes against the config's class."""
    return checking.check(workspace)


@task(task_run_name="dedup", cache_policy=NO_CACHE, persist_result=False)
def dedup(workspace: Workspace) -> deduplicating.Savings:
    """Prove that replicas and tied weights are equal."""
    return deduplicating.dedup(workspace)


@task(task_run_name="write {file}", cache_policy=NO_CACHE, persist_result=False)
def write(workspace: Workspace, file: str) -> writing.Written:
    """Stream one weight file into the staging area."""
    forward_logs()  # this may be a cluster's worker
    return writing.write(workspace, file)


@task(task_run_name="consolidate", cache_policy=NO_CACHE, persist_result=False)
def consolidate(workspace: Workspace, verdict: CheckResult | None) -> Rounding | None:
    """Add the index, config, tokenizer and manifest."""
    return consolidating.consolidate(workspace, verdict)


@task(task_run_name="verify {file}", cache_policy=NO_CACHE, persist_result=False)
def verify_file(workspace: Workspace, file: str) -> list[str]:
    """Read one weight file back."""
    forward_logs()
    return verifying.verify_file(workspace, file)


@task(task_run_name="verify", cache_policy=NO_CACHE, persist_result=False)
def verify(workspace: Workspace, not_finite: list[str]) -> None:
    """Reload the whole export, to the job's level."""
    verifying.verify(workspace, not_finite)


@task(task_run_name="verify the existing export", cache_policy=NO_CACHE, persist_result=False)
def verify_published(workspace: Workspace) -> None:
    """The destination is this export already."""
    verifying.verify_published(workspace)


@task(task_run_name="evaluate", cache_policy=NO_CACHE, persist_result=False)
def evaluate(workspace: Workspace, is_published: bool) -> evaluating.ModelRun:
    """Run the export, and hold its output against the trainer's and against the job's bounds."""
    return evaluating.evaluate(workspace, is_published)


@task(task_run_name="gate", cache_policy=NO_CACHE, persist_result=False)
def gate(workspace: Workspace, is_published: bool) -> gating.GateResult:
    """Let the job's own command judge the export."""
    return gating.gate(workspace, is_published)


@task(task_run_name="publish", cache_policy=NO_CACHE, persist_result=False)
def publish(workspace: Workspace) -> None:
    """Make the export visible, all at once."""
    publishing.publish(workspace)


@task(task_run_name="register", cache_policy=NO_CACHE, persist_result=False)
def register(job: Job, source: str) -> str:
    """Add the published export to the model registry."""
    return registering.register(job, source)


TASKS = Stages(
    plan=plan,
    check=check,
    dedup=dedup,
    write=write,
    consolidate=consolidate,
    verify_file=verify_file,
    verify=verify,
    verify_published=verify_published,
    evaluate=evaluate,
    gate=gate,
    publish=publish,
)
