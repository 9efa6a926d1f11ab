"""Finds the empty tensors that a sharded model leaves when it is saved without being gathered."""

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError, some
from ckptcore.formats import detection
from ckptcore.formats.peft.files import CONFIG
from ckptcore.report import Report
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Tensors


def check_placeholders(
    checkpoint: Checkpoint, tensors: Tensors, is_surely_a_model: bool, report: Report
) -> None:
    """Refuse ZeRO-3's placeholders in a model. In unknown tensors they are only a warning."""
    empty = [
        name for name, node in tensors.items() if node.shape == (0,) and name.endswith("weight")
    ]
    if not empty:
        return
    cause = (
        f"{some(empty, 3)} in {checkpoint.url} are empty, as ZeRO-3's placeholders are when a "
        "model is saved without gathering it."
    )
    if is_surely_a_model or _sharded_folders(checkpoint):
        raise SourceError(cause, where_the_weights_are(checkpoint))
    report.warn(cause, where_the_weights_are(checkpoint))


def refuse_empty_adapter(checkpoint: Checkpoint, folder: Folder) -> None:
    """An adapter that is saved without being gathered may have no tensors at all."""
    if not checkpoint.tensors and CONFIG in folder.names:
        raise SourceError(
            f"The adapter {checkpoint.url} is empty: it has no tensors.",
            where_the_weights_are(checkpoint),
        )


def where_the_weights_are(checkpoint: Checkpoint) -> str:
    """The remedy for a file that was saved without its weights."""
    whole = some(_sharded_folders(checkpoint)) or "the step's sharded folder, such as global_stepN"
    return f"The weights are then in {whole}: give that as the source."


def _sharded_folders(checkpoint: Checkpoint) -> list[str]:
    inner = filter(detection.is_inner_folder, checkpoint.unread)
    return [urls.join(checkpoint.url, name) for name in inner]
