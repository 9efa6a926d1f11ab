"""Lists the side files in one folder, and refuses files that only stand in for their content."""

from collections.abc import Callable, Mapping

from ckptcore.errors import IncompleteError, SourceError, some
from ckptcore.formats.assets.kinds import INNER_TOKENIZER, INNER_TOKENIZER_MARK, TOKENIZER, Kind
from ckptcore.storage import read_bytes
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder

_LFS_POINTER = b"version https://git-lfs"


def files_of_kind(kind: Kind, folder: Folder) -> dict[str, Entry]:
    refuse_dangling(folder, kind.has_name)
    files = {name: folder.entries[name] for name in folder.names}
    for name, entry in folder.entries.items():
        if entry.is_folder and kind.subfolders.fullmatch(name):
            inside = visible_files(folder.at(entry.url))
            is_tokenizer = any(map(INNER_TOKENIZER_MARK.fullmatch, inside))
            if is_tokenizer or not INNER_TOKENIZER.fullmatch(name):
                files |= {f"{name}/{path}": file for path, file in inside.items()}
    return {path: file for path, file in files.items() if kind.paths.fullmatch(path)}


def visible_files(folder: Folder) -> dict[str, Entry]:
    """Each file below `folder` by its path from there, without hidden files and folders."""
    files: dict[str, Entry] = {}
    for name, entry in folder.entries.items():
        if name.startswith("."):
            continue
        if entry.is_folder:
            inside = visible_files(folder.at(entry.url))
            files |= {f"{name}/{path}": file for path, file in inside.items()}
        else:
            files[name] = entry
    return files


def refuse_dangling(folder: Folder, is_wanted: Callable[[str], bool]) -> None:
    if dangling := list(filter(is_wanted, folder.dangling)):
        raise IncompleteError(
            f"{some(dangling)} in {folder.url} is a link that leads nowhere, as when a Hub "
            "cache's snapshot is copied without its blobs.",
            "Copy the folder with `cp -L`.",
        )


def refuse_hollow(files: Mapping[str, Entry]) -> None:
    for name, entry in files.items():
        may_be_empty = name == "merges.txt" and "vocab.json" not in files
        if not entry.size and TOKENIZER.paths.fullmatch(name) and not may_be_empty:
            raise IncompleteError(
                f"{entry.url} is empty, so the tokenizer would not load.", "Copy the file again."
            )
        if 0 < entry.size < 256 and (read_bytes(entry.url) or b"").startswith(_LFS_POINTER):
            raise SourceError(f"{entry.url} is a Git LFS pointer.", "Fetch it with `git lfs pull`.")
