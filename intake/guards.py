"""What the service refuses to publish, beyond what `convert` refuses.

It publishes no export that does not load, never replaces a model by a worse one, and never
replaces files that somebody has edited.
"""

from ckptcore.containers import manifest
from ckptcore.errors import SourceError, some
from ckptcore.formats.assets import is_shared
from ckptcore.job.options import Job
from ckptcore.models.check.request import CheckResult
from ckptcore.stages.pipeline import Stages
from ckptcore.stages.plan import PlanReceipt
from ckptcore.stages.rounding import Rounding
from ckptcore.workspace.destination import export_at
from ckptcore.workspace.plan_store import Summary, Workspace
from ckptflow.intake.ownership import note_as_ours, require_unedited
from ckptflow.intake.records import Record
from ckptflow.intake.site import Site

_CONFIG = "config.json"


def guard_stages(site: Site, note: Record, stages: Stages) -> Stages:
    """Wrap the stages in the service's checks, which so run while the destination is locked.

    `note` goes into the record of the export, once that is published.
    """

    def plan(job: Job) -> PlanReceipt:
        planned = stages.plan(job)
        _check(site, job, planned.summary)  # before any weight is written
        return planned

    def consolidate(workspace: Workspace, verdict: CheckResult | None) -> Rounding | None:
        planned = workspace.plan()
        _check(site, planned.job, planned.summary.with_check(verdict))
        return stages.consolidate(workspace, verdict)

    def verify_published(workspace: Workspace) -> None:
        stages.verify_published(workspace)
        note_as_ours(site, workspace.dest, note)

    def publish(workspace: Workspace) -> None:
        if export_at(workspace.dest):
            require_unedited(site, workspace.dest)  # again, since a gate may take hours
        stages.publish(workspace)
        note_as_ours(site, workspace.dest, note)

    return stages._replace(
        plan=plan, consolidate=consolidate, verify_published=verify_published, publish=publish
    )


def _check(site: Site, job: Job, new: Summary) -> None:
    if old := export_at(job.dest) if job.overwrite else None:
        _refuse_loss(job, old, new)
        require_unedited(site, job.dest)
    if new.loads is False and not site.allow_unloadable and not _asks_for_a_part(job, new):
        raise SourceError(
            " ".join([f"The export of {new.source} would not load.", *_causes(new)]),
            " ".join(
                [
                    *filter(None, (message.remedy for message in new.messages)),
                    "The sweep tries again when the checkpoint's files or options change. For "
                    "models that have no config, the operator can pass `serve --allow-unloadable`.",
                ]
            ),
        )


def _asks_for_a_part(job: Job, new: Summary) -> bool:
    """Whether the job's own options, and no missing config, keep the export from loading."""
    edits_names = job.include or job.exclude or job.rename or job.names or job.select == "all"
    return bool(edits_names) and any(file.name == _CONFIG for file in new.files)


def _refuse_loss(job: Job, old: manifest.Manifest, new: Summary) -> None:
    """Refuse a replacement that is worse. A trainer deletes an old checkpoint file by file."""
    lost = set(filter(is_shared, old["files"])) - {file.name for file in new.files}
    options = job.output_options() | {"source": old["job"]["source"]}
    if any(old["job"].get(key) != value for key, value in options.items()):
        lost &= {_CONFIG} if old["job"]["to"] == job.to else set()  # other options, other files
    remedy = f"Restore what is missing. To have the new export as it is, delete {new.dest}."
    if lost:
        raise SourceError(
            f"{new.source} has lost {some(sorted(lost))}, so {new.dest} is not replaced.", remedy
        )
    if new.loads is False and ("model" not in old or old["model"]["loads"] is not False):
        cause = f"A new export of {new.source} would not load, so {new.dest} is not replaced."
        raise SourceError(" ".join([cause, *_causes(new)]), remedy)


def _causes(summary: Summary) -> list[str]:
    return [message.cause for message in summary.messages]
