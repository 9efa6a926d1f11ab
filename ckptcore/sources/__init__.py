"""Source formats. Each is a module with `NAME`, `detect(names)` and `describe(folder)`."""

import re
from collections.abc import Iterator
from typing import Protocol

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.find_model import is_training_state
from ckptcore.containers import manifest
from ckptcore.errors import IncompleteError, OptionError, SourceError, parsing, some
from ckptcore.sources import colossal, dcp, deepspeed, dtensor, hf, hf_ranks, meta, torch_save
from ckptcore.storage import read_bytes, urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.util.gc_pause import without_gc

MAX_DEPTH = 3  # how far below a given folder its one checkpoint may lie

# Folders that a trainer makes inside what its user thinks of as the checkpoint.
_INNER = re.compile(r"pytorch_model_fsdp(_[0-9]+)?|global_step[0-9]+|sharded")


class Format(Protocol):
    NAME: str

    def detect(self, names: list[str]) -> bool:
        """Whether files of these names are this format's, even if some are missing."""

    def describe(self, folder: Folder) -> Checkpoint:
        """Read the metadata, and no weights."""


# The first that detects a folder wins, so the formats with the loosest names come last.
FORMATS: tuple[Format, ...] = (dcp, colossal, deepspeed, dtensor, hf_ranks, hf, meta, torch_save)


def open_source(url: str, inputs: Inputs) -> Checkpoint:
    form, folder = locate(url, inputs)
    checkpoint = describe(form, folder)
    if not folder.focus and (others := _passed_over(folder)):
        checkpoint.notes.append(f"Not read, though they may hold weights: {some(others, 4)}")
    return checkpoint


def _passed_over(folder: Folder) -> list[str]:
    return [
        name
        for name, entry in folder.entries.items()
        if entry.url not in folder.inputs.used
        and (
            _INNER.fullmatch(name)
            if entry.is_folder
            else hf.detect([name]) or torch_save.has_named_weights([name])
        )
    ]


def describe(form: Format, folder: Folder) -> Checkpoint:
    with parsing(folder.url), without_gc():
        return form.describe(folder)


def detect(folder: Folder) -> Format | None:
    return next((form for form in FORMATS if form.detect(folder.names)), None)


def locate(url: str, inputs: Inputs) -> tuple[Format, Folder]:
    """The one checkpoint at or below `url`."""
    url = urls.normalize(url)
    entry = inputs.stat(url)
    if entry is None:
        raise IncompleteError(f"{url} does not exist.")
    if not entry.is_folder:
        name = urls.name(url)
        form = next((form for form in FORMATS if form.detect([name])), torch_save)
        return form, Folder(urls.parent(url), inputs, focus=name)
    top = Folder(url, inputs)
    found = list(find_all(top, MAX_DEPTH, follow_latest=True))
    # An export that was put beside its checkpoint does not make the choice harder.
    found = [each for each in found if manifest.NAME not in each[1].names] or found
    if len(found) > 1:
        choices = some((folder.url for _, folder in found), 20)
        raise OptionError(f"{url} holds {len(found)} checkpoints. Give one of them: {choices}.")
    if not found:
        raise (SourceError if top.entries else IncompleteError)(
            f"{url} holds no checkpoint in a known format. "
            f"It has: {some(top.entries) or 'nothing'}."
        )
    return found[0]


def find_all(
    folder: Folder, depth: int, follow_latest: bool = False
) -> Iterator[tuple[Format, Folder]]:
    form = detect(folder)
    if form and form is not torch_save:
        yield form, folder
        return
    if follow_latest and (tagged := _latest(folder)):
        yield deepspeed, tagged
        return
    inner = [
        found
        for child in (folder.subfolders() if depth else ())
        if not is_training_state(urls.name(child.url))
        for found in find_all(child, depth - 1, follow_latest)
    ]
    yield from inner
    # A loose .pt beside a sharded checkpoint is the trainer's own state, unless named as weights.
    is_sharded = any(found is not torch_save for found, _ in inner)
    if form and (not is_sharded or torch_save.has_named_weights(folder.names)):
        yield form, folder


def outer_folder(url: str) -> str:
    """The folder that users call the checkpoint, given the one that holds its files."""
    return urls.parent(url) if _INNER.fullmatch(urls.name(url)) else url


def _latest(folder: Folder) -> Folder | None:
    """The tag folder that DeepSpeed's `latest` file names."""
    if "latest" not in folder.names:
        return None
    folder.inputs.check(url := folder.entries["latest"].url)
    tag = (read_bytes(url, limit=4096) or b"").decode("utf-8-sig", "replace").strip()
    if not urls.stays_inside(tag):
        raise SourceError(f"{url} must name a folder beside it, not {tag!r}.")
    tagged = folder.at(urls.join(folder.url, tag))
    if not tagged.entries:
        raise IncompleteError(f"{url} names {tag!r}, which is missing. Give a tag folder instead.")
    return tagged if deepspeed.detect(tagged.names) else None
