"""Reads a trainer's whole step folder, so that the trainer can resume from its export."""

import re
from collections.abc import Callable
from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError, some
from ckptcore.formats.dcp import source as dcp
from ckptcore.report import Message
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder

# What Trainer, Accelerate and Lightning save beside a DCP.
_STATE = re.compile(
    r"meta\.pt|(trainer_state|adapter_config)\.json|training_args\.bin|rng_state(_[0-9]+)?\.pth"
    r"|(optimizer|scheduler|scaler|sampler|dl_state_dict)(_[0-9]+)?\.(pt|bin)"
    r"|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)
_OPTIMIZER = re.compile(r"optimizer_[0-9]+")  # Accelerate's folders


def read_whole_step(
    checkpoint: Checkpoint,
    given: str,
    folders: list[Folder],
    read: Callable[[str], Checkpoint],
    target: str,
) -> Checkpoint:
    """`checkpoint` with the optimizer's folder beside it, if the user has `given` the whole step.

    From DCP to DCP, the layout of the folders and the trainer's small files are kept too.
    """
    is_inner = dcp.SOURCE.inner_folders.fullmatch(urls.name(checkpoint.url))
    step = urls.parent(checkpoint.url) if is_inner and given != checkpoint.url else checkpoint.url
    folder = next((each for each in folders if each.url == step), None)
    if folder is None:
        return checkpoint
    files = [name for name in folder.names if _STATE.fullmatch(name)]
    optimizers = list(filter(_OPTIMIZER.fullmatch, folder.entries)) if is_inner else []
    places = (
        dict.fromkeys(_top_level_keys(checkpoint), urls.name(checkpoint.url))
        if step != checkpoint.url
        else {}
    )
    for name in optimizers:
        other = read(urls.join(step, name))
        if shared := _top_level_keys(other) & places.keys():
            raise SourceError(
                f"{other.url} and another folder of that step both hold {some(shared)}.",
                "Reshard each folder by itself.",
            )
        places |= dict.fromkeys(_top_level_keys(other), name)
        checkpoint = _join(checkpoint, other)
    if checkpoint.format == target == dcp.NAME and (files or optimizers):
        return replace(checkpoint, step_files={n: folder.file(n) for n in files}, subfolders=places)
    if lost := [name for name in files if name != "adapter_config.json"]:
        cause = (
            f"{some(lost)} in {step} are left out, so its trainer cannot resume from the export."
        )
        message = Message(cause, "Only an export from DCP with --to dcp keeps them.")
        return replace(checkpoint, state_warnings=[*checkpoint.state_warnings, message])
    return checkpoint


def _join(first: Checkpoint, second: Checkpoint) -> Checkpoint:
    return replace(
        first,
        tensors=first.tensors | second.tensors,
        values=first.values | second.values,
        paths=first.paths | second.paths,
        ranks=first.ranks | second.ranks,
        state_warnings=[*first.state_warnings, *second.report.warnings],
    )


def _top_level_keys(checkpoint: Checkpoint) -> set[str]:
    return {name.partition(".")[0] for name in checkpoint.names}
