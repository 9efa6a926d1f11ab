"""Where the trainer's recorded output lies beside a checkpoint."""

from collections.abc import Iterable

from ckptcore.storage import urls
from ckptcore.storage.folder import Folder

SUFFIX = ".ckptflow-reference"
IN_FOLDER = f"model{SUFFIX}"  # a checkpoint that is one file has its own name before the suffix


def find_reference(file: str | None, folders: Iterable[Folder]) -> str | None:
    """Return the URL of the nearest reference. `file` is set if the checkpoint is one file."""
    files = (urls.real(file), file) if file else ()  # Lightning's last.ckpt may be a link
    names = [*(urls.name(each) + SUFFIX for each in files), IN_FOLDER]
    found = (f.entries[name].url for f in folders for name in names if name in f.entries)
    return next(found, None)
