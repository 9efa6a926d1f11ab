"""A trainer's step folder as a whole, so that the trainer can resume from its export."""

import re
from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError, some
from ckptcore.formats.dcp import source as dcp
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder
from ckptcore.transforms.inputs import JobInputs

# What Trainer, Accelerate and Lightning save beside a DCP.
_STATE = re.compile(
    r"meta\.pt|(trainer_state|adapter_config)\.json|training_args\.bin|rng_state(_[0-9]+)?\.pth"
    r"|(optimizer|scheduler|scaler|sampler|dl_state_dict)(_[0-9]+)?\.(pt|bin)"
    r"|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)
_OPTIMIZER = re.compile(r"optimizer_[0-9]+")  # Accelerate's folders


def with_trainer_state(source: Checkpoint, folders: list[Folder], reading: JobInputs) -> Checkpoint:
    """With the optimizer's folder, and for a DCP also with the layout and the small files."""
    is_inner = dcp.SOURCE.inner_folders.fullmatch(urls.name(source.url))
    step = urls.parent(source.url) if is_inner and reading.job.source != source.url else source.url
    folder = next((each for each in folders if each.url == step), None)
    if folder is None:
        return source
    files = [name for name in folder.names if _STATE.fullmatch(name)]
    optimizers = list(filter(_OPTIMIZER.fullmatch, folder.entries)) if is_inner else []
    places = dict.fromkeys(_keys(source), urls.name(source.url)) if step != source.url else {}
    for name in optimizers:
        other = reading.open(urls.join(step, name)).checkpoint
        if shared := _keys(other) & places.keys():
            raise SourceError(
                f"{other.url} and another folder of that step both hold {some(shared)}. Reshard "
                "each folder by itself."
            )
        places |= dict.fromkeys(_keys(other), name)
        source = replace(
            source,
            tensors=source.tensors | other.tensors,
            values=source.values | other.values,
            paths=source.paths | other.paths,
            ranks=source.ranks | other.ranks,
            warnings=[*source.warnings, *other.warnings],
        )
    if source.format == reading.job.to == dcp.NAME and (files or optimizers):
        carried = {name: folder.file(name) for name in files}
        return replace(source, assets=source.assets | carried, folders=places)
    if lost := [name for name in files if name != "adapter_config.json"]:
        warning = (
            f"{some(lost)} in {step} are left out, so its trainer cannot resume from the export."
        )
        return replace(source, warnings=[*source.warnings, warning])
    return source


def _keys(checkpoint: Checkpoint) -> set[str]:
    return {name.partition(".")[0] for name in (*checkpoint.tensors, *checkpoint.values)}
