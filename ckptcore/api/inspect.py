"""What a checkpoint holds, and what converting it would take."""

from contextlib import suppress
from typing import Any

from ckptcore.api.reading import reading_context
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.optimizer.state import Unmovable
from ckptcore.errors import (
    CkptError,
    IncompleteError,
    OptionError,
    SourceError,
    redact,
    storage_faults,
)
from ckptcore.formats.steps import list_steps
from ckptcore.storage import pin, urls
from ckptcore.storage.folder import Folder
from ckptcore.transforms.context import Context
from ckptcore.transforms.export import build_export
from ckptcore.transforms.load import load_source
from ckptcore.transforms.optimizer.read import read_optimizer
from ckptcore.transforms.select import select


def inspect(source: str) -> dict[str, Any]:
    """Given a run's folder, it lists the steps and describes the last one."""
    context = reading_context()
    with storage_faults():
        url = pin(urls.as_source(source))
        steps = _steps_in(url, context)
        try:
            checkpoint, choice = context.open(url), []
        except (OptionError, IncompleteError):
            if not steps:
                raise
            step = _last_whole(steps, context)
            url, choice = steps[step][0], ["--step", "latest" if step == max(steps) else str(step)]
            checkpoint = context.open(url)
        files = len(context.inputs.used)
        return _describe(checkpoint) | {
            "files": files,
            "steps": {} if checkpoint.url == url and not choice else _by_step(steps),
            "optimizer": _optimizer(url, context),
            "command": ["ckptflow", "convert", source, "DEST", *choice],
            **_lacks(url, context),
        }


def _steps_in(url: str, context: Context) -> dict[int, list[str]]:
    with suppress(CkptError):
        return list_steps(Folder(url, context.inputs))
    return {}


def _last_whole(steps: dict[int, list[str]], context: Context) -> int:
    """The newest step may still be being saved."""
    for step in sorted(steps, reverse=True):
        with suppress(SourceError):
            context.open(steps[step][0])
            return step
    return max(steps)


def _by_step(steps: dict[int, list[str]]) -> dict[str, list[str]]:
    return {str(number): steps[number] for number in sorted(steps)}


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        model = select(checkpoint, "model", {}, checkpoint.report)
        size = sum(node.nbytes for node in model.tensors.values())
        selection = {"tensors": len(model.tensors), "size": size, "notes": checkpoint.report.notes}
    except CkptError as error:
        selection = {"tensors": 0, "size": 0, "notes": [str(error)]}
    return {
        "source": redact(checkpoint.file or checkpoint.url),
        "format": checkpoint.format,
        "ranks": checkpoint.world_size,
        "details": checkpoint.details,
        "size": sum(node.nbytes for node in checkpoint.tensors.values()),
        "selection": selection,
        "warnings": list(map(str, checkpoint.report.warnings)),
        "tensors": {
            name: {"dtype": node.dtype.name, "shape": list(node.shape), "size": node.nbytes}
            for name, node in checkpoint.tensors.items()
        },
        "values": list(checkpoint.values),
    }


def _optimizer(url: str, context: Context) -> dict[str, Any] | None:
    try:
        optimizer = read_optimizer(load_source(url, context.with_options(select="model")), context)
    except Unmovable as refusal:
        return {"can_move": False, "reason": refusal.cause}
    except CkptError:  # `lacks` says what keeps the model from being read
        return None
    if optimizer is None:
        return None
    groups = [
        {key: group[key] for key in ("lr", "weight_decay", "betas") if key in group}
        | {"weights": len(optimizer.members(number))}
        for number, group in enumerate(optimizer.groups)
    ]
    return {"can_move": True, "kind": optimizer.kind, "step": optimizer.step, "groups": groups}


def _lacks(url: str, context: Context) -> dict[str, Any]:
    """What `convert` would refuse or warn of, without any option."""
    exporting = context.for_export()
    try:
        build_export(url, exporting)
    except CkptError as error:
        return {"lacks": [str(error)], "is_refused": True}
    return {"lacks": list(map(str, exporting.report.warnings)), "is_refused": False}
