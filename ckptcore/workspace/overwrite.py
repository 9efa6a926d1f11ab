"""`--overwrite` never replaces a model that loads by an export that does not load."""

from collections.abc import Collection

from ckptcore.containers.manifest import Manifest
from ckptcore.errors import TakenError
from ckptcore.formats import detection
from ckptcore.job.options import Job
from ckptcore.workspace.destination import export_at
from ckptcore.workspace.plan_store import Summary

_CONFIGS = {"config.json", "adapter_config.json", "params.json"}
_ELSEWHERE = "Choose another destination, or remove the old model first."


def check_planned(job: Job, summary: Summary, old: Collection[str]) -> None:
    """Refuse what the plan already shows. `old` names the files that the export would replace."""
    is_part = _has_filter(job) and summary.loads is False
    _check(job, [file.name for file in summary.files], summary.loads, is_part, old)


def check_staged(job: Job, staged: Manifest, old: Collection[str]) -> None:
    """Refuse a staged export, whose manifest has the final result of the model check.

    If no check could tell whether a filtered model loads, the model counts as a part.
    """
    loads = staged["model"]["loads"]
    is_unchecked_model = loads is None and job.selection != "all"
    is_part = _has_filter(job) and (loads is False or is_unchecked_model)
    _check(job, staged["files"], loads, is_part, old)


def _has_filter(job: Job) -> bool:
    return bool(job.include or job.exclude)


def _check(
    job: Job, files: Collection[str], loads: bool | None, is_part: bool, old: Collection[str]
) -> None:
    if loads or not old:
        return
    export = export_at(job.dest)
    old_loads = export["model"]["loads"] if export and "model" in export else None
    was_part = bool(export and (export["job"].get("include") or export["job"].get("exclude")))
    has_model_files = "config.json" in old and any(map(detection.is_weight_file, old))
    if not (old_loads or (old_loads is None and has_model_files)):
        return
    taken = f"{job.dest} holds a model, which --overwrite does not replace by"
    if is_part and (old_loads or not was_part):
        raise TakenError(f"{taken} the part that --include or --exclude leaves.", _ELSEWHERE)
    if _CONFIGS.isdisjoint(files):
        raise TakenError(
            f"{taken} an export without a config.",
            "Pass --assets with a folder that has this checkpoint's config.json, or choose "
            "another destination.",
        )
    if old_loads and loads is False:
        raise TakenError(f"{taken} an export that does not load.", _ELSEWHERE)
