"""What the service refuses to publish, beyond what `convert` refuses.

It publishes no export that does not load, never replaces a model by one that lacks its files, and
never replaces files that somebody has edited.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptcore.containers import manifest
from ckptcore.errors import SourceError, TakenError, some
from ckptcore.formats.assets import is_shared
from ckptcore.job.options import Job
from ckptcore.models.check.request import CheckResult
from ckptcore.stages.pipeline import Stages
from ckptcore.stages.plan import PlanReceipt
from ckptcore.stages.rounding import Rounding
from ckptcore.workspace.destination import export_at
from ckptcore.workspace.plan_store import Plan, Summary, Workspace
from ckptflow.intake.ownership import note_as_ours, require_unedited
from ckptflow.intake.records import Record
from ckptflow.intake.site import Site

# With another value for one of these options, an export may rightly have other side files.
_CHOOSING_FILES = ("to", "assets", "prefer_assets", "base", "lora", "dequantize", "quantize")


def guard_stages(site: Site, note: Record, stages: Stages) -> Stages:
    """Wrap the stages in the service's checks, which so run while the destination is locked.

    `note` goes into the record of the export, once that is published.
    """

    def plan(job: Job) -> PlanReceipt:
        with _blaming_the_checkpoint(job):
            planned = stages.plan(job)
        _check(site, job, planned.summary)  # before any weight is written
        return planned

    def consolidate(workspace: Workspace, verdict: CheckResult | None) -> Rounding | None:
        planned = workspace.plan()
        _check(site, planned.job, planned.summary.with_check(verdict))
        return stages.consolidate(workspace, verdict)

    def verify_published(workspace: Workspace) -> None:
        stages.verify_published(workspace)
        note_as_ours(site, workspace.dest, note | _paths_of(workspace.plan()))

    def publish(workspace: Workspace) -> None:
        if export_at(workspace.dest):
            require_unedited(site, workspace.dest)  # again, since a gate may take hours
        with _blaming_the_checkpoint(workspace.plan().job):
            stages.publish(workspace)
        note_as_ours(site, workspace.dest, note | _paths_of(workspace.plan()))

    return stages._replace(
        plan=plan, consolidate=consolidate, verify_published=verify_published, publish=publish
    )


def _paths_of(plan: Plan) -> Record:
    """What a public manifest leaves out."""
    job = plan.job.redacted()
    paths = {"source": job.source, "read_from": plan.summary.source, "job": job.output_options()}
    return paths if job.has_card else {}


@contextmanager
def _blaming_the_checkpoint(job: Job) -> Iterator[None]:
    """Blame the checkpoint when ckptcore refuses to replace a model by a worse export.

    The sweep then waits for the checkpoint's files to change.
    """
    try:
        yield
    except TakenError as error:
        if not job.overwrite:
            raise
        raise SourceError(error.cause, _restore_or_delete(job)) from error


def _check(site: Site, job: Job, new: Summary) -> None:
    if old := site.export_at(job.dest) if job.overwrite else None:
        _refuse_lost_files(job, old, new)
        require_unedited(site, job.dest)
    if new.loads is False and not site.allow_unloadable:
        _refuse_unloadable(job, new)


def _refuse_lost_files(job: Job, old: manifest.Manifest, new: Summary) -> None:
    """Refuse a replacement that lacks a config or tokenizer file which the export has.

    A trainer deletes an old checkpoint file by file, and each state looks like a new save.
    """
    options = job.output_options()
    takes_other_files = any(old["job"].get(key) != options.get(key) for key in _CHOOSING_FILES)
    lost = set(filter(is_shared, old["files"])) - {file.name for file in new.files}
    if lost and not takes_other_files:
        raise SourceError(
            f"{new.source} has lost {some(sorted(lost))}, so {new.dest} is not replaced.",
            _restore_or_delete(job),
        )


def _refuse_unloadable(job: Job, new: Summary) -> None:
    """Refuse an export that does not load, unless its own options ask for a part or other names."""
    if not any(file.name == "config.json" for file in new.files):
        raise SourceError(
            f"{new.source} has no config.json, so its export would not load.",
            "Put the model's config.json into the checkpoint or its run's folder, or name a folder "
            "with --assets, and the sweep tries again. For models that have no config, the "
            "operator can pass `serve --allow-unloadable`.",
        )
    if not (job.include or job.exclude or job.rename or job.names or job.select == "all"):
        causes = " ".join(message.cause for message in new.messages)
        remedies = " ".join(message.remedy for message in new.messages if message.remedy)
        raise SourceError(f"The export of {new.source} would not load. {causes}", remedies)


def _restore_or_delete(job: Job) -> str:
    return f"Restore what the checkpoint lacks. To have the new export as it is, delete {job.dest}."
