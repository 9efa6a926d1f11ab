"""Where the trainer's recorded output lies beside a checkpoint."""

from collections.abc import Iterable

from ckptcore.storage.folder import Folder

SUFFIX = ".ckptflow-reference"
IN_FOLDER = f"model{SUFFIX}"  # a checkpoint that is one file has its own name before the suffix


def find_reference(file_name: str | None, folders: Iterable[Folder]) -> str | None:
    """Return the URL of the nearest reference. `file_name` is set if the checkpoint is one file."""
    names = [f"{file_name}{SUFFIX}", IN_FOLDER] if file_name else [IN_FOLDER]
    found = (f.entries[name].url for f in folders for name in names if name in f.entries)
    return next(found, None)
