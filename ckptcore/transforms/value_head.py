"""Carries a value head that lies in a file of its own beside a whole model."""

from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError, some
from ckptcore.formats.assets.listing import refuse_dangling, refuse_hollow
from ckptcore.formats.detection import outer_folder
from ckptcore.formats.peft.files import VALUE_HEADS
from ckptcore.job.paths import split_weight
from ckptcore.models.model import Model
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input


def add_value_head(model: Model, source: Input, context: Context) -> Model:
    """A head fits only the weights that it was trained with, so no other folder's head is taken."""
    options = context.options
    own = _heads_beside(source.checkpoint, source.own_folders)
    if own and options.lora:
        context.report.note(f"Left behind, since --lora changes the model below it: {some(own)}")
        own = {}
    summed = [*options.diff, *(split_weight(each)[0] for each in options.average)]
    heads = [
        file
        for url in summed
        for file in _heads_beside(context.open(url), context.own_folders(url)).values()
    ]
    heads += own.values() if summed else ()
    if options.average:  # an adapter's head is among the side files already
        heads += (f for n in VALUE_HEADS if isinstance(f := model.side_files.get(n), Entry))
    if heads:
        raise SourceError(
            "--average and --diff cannot reach the value head in "
            f"{some(dict.fromkeys(head.url for head in heads), 3)}.",
            "If the export needs no value head, move such files out of the checkpoints' folders.",
        )
    return replace(model, side_files={**own, **model.side_files})


def _heads_beside(checkpoint: Checkpoint, folders: list[Folder]) -> dict[str, Entry]:
    if checkpoint.file and checkpoint.file.endswith(VALUE_HEADS):
        return {}
    for folder in folders:
        if folder.url in (checkpoint.url, outer_folder(checkpoint.url)):
            refuse_dangling(folder, VALUE_HEADS.__contains__)
            if heads := {name: folder.file(name) for name in VALUE_HEADS if name in folder.names}:
                refuse_hollow(heads)
                return heads
    return {}
