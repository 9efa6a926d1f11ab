"""Checks that the files of a checkpoint's ranks are of one save, each in its own place.

Shapes cannot show either fault, because every rank and every step has the same ones.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptcore.containers.zipread import LOCAL
from ckptcore.errors import SourceError
from ckptcore.storage import store
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.compute import read_scalar
from ckptcore.tensors.node import Node

ONE_SAVE = "Copy all ranks' files again from one save, or export an earlier step."
OWN_NAMES = "Give each rank's file the name that the trainer gave it."

_ZIP_START = 512  # bytes: a zip's first header, with the name of its first member


def read_step(counter: Any) -> int | None:
    """The value of an optimizer's step counter, which is a number or a tensor of one element."""
    if isinstance(counter, Node) and counter.numel == 1:
        counter = read_scalar(counter)
    return int(counter) if type(counter) in (int, float) and abs(counter) < 2**63 else None


def first_step(counters: Iterable[Any]) -> int | None:
    """The value of the first of `counters` that has one."""
    return next((step for step in map(read_step, counters) if step is not None), None)


def require_one_step(steps: Mapping[str, int | None]) -> None:
    """`steps` has the value of one counter in each rank's file, by the file's URL."""
    files = {step: url for url, step in reversed(list(steps.items())) if step is not None}
    if len(files) > 1:
        low, high = min(files), max(files)
        raise SourceError(
            f"The ranks' files are of different steps: {files[low]} is of step {low}, and "
            f"{files[high]} of step {high}.",
            ONE_SAVE,
        )


def require_own_names(folder: Folder, names: Sequence[str]) -> None:
    """Refuse a `torch.save` file that was saved under the name of another of `names`."""
    if len(names) < 2:
        return
    by_stem = {name.rpartition(".")[0]: name for name in names}
    for name, stem in zip(names, folder.each(_saved_stem, names), strict=True):
        if by_stem.get(stem, name) != name:
            raise SourceError(
                f"{folder.file(name).url} was saved as {by_stem[stem]}, so it holds another "
                "rank's part of the weights.",
                OWN_NAMES,
            )


def _saved_stem(entry: Entry) -> str:
    """`torch.save` to a path names the zip's top folder after the file, without its extension."""
    start = store(entry.url).open(entry.url).read(0, min(entry.size, _ZIP_START))
    return start[LOCAL.size :].partition(b"/")[0].decode("latin1")
