"""Megatron-Core: `torch_dist`, which is a DCP of global tensors, or legacy files per rank."""

import re
from contextlib import suppress
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.documents import read_json
from ckptcore.errors import IncompleteError, SourceError, parsing
from ckptcore.formats.dcp import source as dcp
from ckptcore.formats.megatron import legacy, settings
from ckptcore.formats.megatron.run import MegatronRun
from ckptcore.formats.source import Source
from ckptcore.storage import read_bytes, urls
from ckptcore.storage.folder import Folder

NAME = "megatron"
TRACKER, MARKER, COMMON = "latest_checkpointed_iteration.txt", "metadata.json", "common.pt"
RELEASE = "release"

_STEP = re.compile(rf"iter_[0-9]{{7,}}|{RELEASE}")
_COMMON_ITEM = "common_state/shard_0_1"  # from 0.19, in place of the file


def detect(folder: Folder) -> bool:
    """A DCP in a step's folder may be one whose marker is still to come."""
    if legacy.ranks_in(folder) and not folder.focus:
        return True
    is_step = _STEP.fullmatch(urls.name(folder.url)) or COMMON in folder.names
    return bool(dcp.SOURCE.detect(folder) and (is_step or _marker(folder)))


def _marker(folder: Folder) -> dict[str, Any]:
    if MARKER in folder.names and folder.inputs.allows(folder.entries[MARKER].url):
        with suppress(SourceError):  # any DCP may have a file of that name
            marker = read_json(folder.entries[MARKER])
            return marker if "sharded_backend" in marker else {}
    return {}


def describe(folder: Folder) -> Checkpoint:
    if legacy.ranks_in(folder):
        checkpoint, common = legacy.describe(Checkpoint(folder.url, format=NAME), folder)
    else:
        checkpoint = dcp.describe(folder)
        if not _marker(folder):
            return _unmarked(checkpoint)
        checkpoint.format, common = NAME, _common_state(checkpoint, folder)
    fields = settings.found(common, folder)
    checkpoint.side_folders = settings.side_folders(folder)
    checkpoint.details = settings.details(common, fields)
    checkpoint.settings = MegatronRun(folder.url, fields)
    return checkpoint


def _unmarked(checkpoint: Checkpoint) -> Checkpoint:
    if any("/shard_" in name for name in checkpoint.values):
        raise IncompleteError(
            f"{checkpoint.url} has no whole {MARKER}, which Megatron writes last. Let the save "
            "finish, or copy the checkpoint again."
        )
    return checkpoint  # of Megatron's FSDP trainers, or of another program


def _common_state(checkpoint: Checkpoint, folder: Folder) -> dict[str, Any]:
    marker = _marker(folder)
    folder.file(MARKER)
    with parsing(folder.url):
        if COMMON in folder.names or (
            "common_backend" in marker and _COMMON_ITEM not in checkpoint.values
        ):
            return dict(torchzip.load_file(folder.file(COMMON)))
        return dict(checkpoint.value(_COMMON_ITEM)[0]) if _COMMON_ITEM in checkpoint.values else {}


def latest(run: Folder) -> Folder | None:
    """verl keeps a file of the same name beside folders of its own."""
    if TRACKER not in run.names or not any(map(_STEP.fullmatch, run.entries)):
        return None
    url = run.entries[TRACKER].url
    run.inputs.check(url)
    text = (read_bytes(url, 1024) or b"").decode("utf-8-sig", "replace").strip()
    if not re.fullmatch(rf"[0-9]{{1,12}}|{RELEASE}", text):
        raise SourceError(f"{url} must hold an iteration or the word release, not {text!r}.")
    name = text if text == RELEASE else f"iter_{int(text):07}"
    if name not in run.entries:
        raise IncompleteError(f"{url} names {name}, which is missing. Give a step's own folder.")
    step = run.at(urls.join(run.url, name))
    if not detect(step) and _marker(step).get("sharded_backend") == "zarr":
        raise SourceError(f"{step.url} is in Megatron's zarr format, which is not supported.")
    if not detect(step):
        raise IncompleteError(f"{url} names {name}, which holds no checkpoint of Megatron's.")
    return step


SOURCE = Source(
    NAME,
    detect,
    describe,
    inner_folders=re.compile(rf"iter_[0-9]{{7,}}|dist_ckpt|{legacy.FOLDER.pattern}"),
    latest=latest,
)
