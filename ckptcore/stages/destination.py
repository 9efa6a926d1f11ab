"""Whether a destination may be written, or replaced."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

from ckptcore import manifest, sources
from ckptcore.config import Job, split_weight
from ckptcore.errors import StorageError, VerificationError, some
from ckptcore.sizes import format_size
from ckptcore.storage import store, urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.transforms.assets import TEMPLATES

_OWN_FOLDERS = {TEMPLATES, ".cache"}  # the second is the Hugging Face client's


def is_this_export(job: Job, fingerprint: str) -> bool:
    with suppress(VerificationError):
        found = manifest.read(job.dest)
        return found is not None and found["fingerprint"] == fingerprint
    return False


def check_free(job: Job, weight_files: Iterable[str] = ()) -> None:
    """Raise unless the destination is absent, empty, or a checkpoint that the job may replace."""
    dest, place = job.dest, store(job.dest)
    entry = place.stat(dest)
    if entry and not entry.is_folder:
        raise StorageError(f"{dest} is a file. Give the name of a folder to create.")
    folder = Folder(dest, Inputs())
    if not (os.listdir(dest) if entry and place.is_local else folder.entries):
        return
    read = (job.source, job.lora, *job.diff, *(split_weight(text)[0] for text in job.average))
    for url in (*filter(None, read), *weight_files):
        if urls.contains(dest, url):
            raise StorageError(f"{dest} contains the source {url}. Choose another destination.")
    if not job.overwrite:
        other = "another export" if manifest.NAME in folder.names else "files"
        raise StorageError(
            f"{dest} already holds {other}. Choose another destination, or pass --overwrite."
        )
    form = sources.detect(folder)
    is_loose = form is sources.torch_save and not any("pytorch_model" in n for n in folder.names)
    if manifest.NAME not in folder.names and (form is None or is_loose):
        raise StorageError(
            f"{dest} is no checkpoint, so --overwrite will not replace it. It has: "
            f"{some(folder.entries)}."
        )
    if inner := [n for n, e in folder.entries.items() if e.is_folder and n not in _OWN_FOLDERS]:
        raise StorageError(
            f"{dest} also holds the folders {some(inner)}, which --overwrite would delete. "
            "Move them away, or choose another destination."
        )


def check_space(folder: str, needed: int) -> None:
    """Only a local disk can tell."""
    if store(folder).is_local and needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"Not enough space: the export needs {format_size(needed)} more, and the disk of "
            f"{urls.parent(folder)} has {format_size(free)} free. Nothing was written."
        )
