"""Whether a destination may be written, or replaced."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ckptcore import sources
from ckptcore.containers import manifest
from ckptcore.errors import StorageError, VerificationError, some
from ckptcore.job.options import Job, checkpoints_read
from ckptcore.storage import store, urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.transforms.assets import TEMPLATES
from ckptcore.util.sizes import format_size

_CHECKPOINT_FILE = re.compile(
    r".*\.(safetensors|bin|pth?|distcp|metadata|json|model|tiktoken|jinja|txt|md|gitattributes|chk)"
    r"|(configuration|modeling|tokenization)_\w+\.py|LICENSE|latest|\.DS_Store"
)
_OWN_FOLDERS = {TEMPLATES, ".cache"}  # the second is the Hugging Face client's


def export_at(dest: str) -> manifest.Manifest | None:
    with suppress(VerificationError):
        return manifest.read(dest)
    return None


def check_free(job: Job, weight_files: Iterable[str] = ()) -> None:
    """Raise unless the destination is absent, empty, or a checkpoint that the job may replace."""
    dest, place = job.dest, store(job.dest)
    entry = place.stat(dest)
    # Some object stores show an empty folder as an empty object.
    if entry and not entry.is_folder and (place.is_local or entry.size):
        raise StorageError(f"{dest} is a file. Give the name of a folder to create.")
    folder = Folder(dest, Inputs())
    if not (os.listdir(dest) if entry and place.is_local else folder.entries):
        return
    for url in (*checkpoints_read(job), *weight_files):
        if urls.contains(dest, url):
            raise StorageError(f"{dest} contains the source {url}. Choose another destination.")
    if not job.overwrite:
        other = "another export" if manifest.NAME in folder.names else "files"
        raise StorageError(
            f"{dest} already holds {other}. Choose another destination, or pass --overwrite."
        )
    if manifest.NAME not in folder.names and not _is_checkpoint(folder):
        raise StorageError(
            f"{dest} is no checkpoint, so --overwrite will not replace it. It has: "
            f"{some(folder.entries)}."
        )
    if inner := [n for n, e in folder.entries.items() if e.is_folder and n not in _OWN_FOLDERS]:
        raise StorageError(
            f"{dest} also holds the folders {some(inner)}, which --overwrite would delete. "
            "Move them away, or choose another destination."
        )


def warnings(dest: str) -> Iterator[str]:
    if store(dest).is_local and urls.real(dest) == urls.real(os.curdir):
        yield f"The working folder {dest} is replaced by the export: `cd` into it again."
    if dest.endswith((".safetensors", ".pt", ".pth", ".bin")):
        yield f"{urls.name(dest)} is named like a file, but an export is always a folder."


def _is_checkpoint(folder: Folder) -> bool:
    """A project's folder may well have a stray tensor file among its scripts and results."""
    source = sources.detect(folder)
    if source is None or (source.usual_files and not folder.matches(source.usual_files)):
        return False
    return all(_CHECKPOINT_FILE.fullmatch(name) for name in folder.names)


def check_space(folder: str, needed: int) -> None:
    """Only a local disk can tell."""
    if store(folder).is_local and needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"Not enough space: the export needs {format_size(needed)} more, and the disk of "
            f"{urls.parent(folder)} has {format_size(free)} free. Nothing was written."
        )
