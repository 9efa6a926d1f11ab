"""Takes each kind of side file from the first folder that has that kind."""

from collections.abc import Sequence

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import manifest
from ckptcore.errors import some
from ckptcore.formats import detection, reference_file
from ckptcore.formats.assets import kinds
from ckptcore.formats.assets.configs import FoundConfig
from ckptcore.formats.assets.layers import layer_files
from ckptcore.formats.assets.listing import files_of_kind, refuse_hollow
from ckptcore.formats.export import Export
from ckptcore.report import Report
from ckptcore.storage import read_bytes
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs


def find_side_files(
    folders: Sequence[Folder],
    checkpoint: Checkpoint,
    found: FoundConfig | None,
    preferred: str | None,
    report: Report,
) -> dict[str, Entry]:
    """The side files that are known by their names. `remote_code.py` finds the others."""
    files: dict[str, Entry] = {}
    for kind in kinds.KINDS:
        for folder in _places_for(kind, folders, preferred):
            if own := files_of_kind(kind, folder):
                own |= layer_files(folder) if kinds.MODULES in own else {}
                files |= {path: folder.inputs.use(entry) for path, entry in own.items()}
                break
    refuse_hollow(files)
    _note_passed_over(folders, files | ({"config.json": found.entry} if found else {}), report)
    return files | checkpoint.step_files


def _places_for(
    kind: kinds.Kind, folders: Sequence[Folder], preferred: str | None
) -> Sequence[Folder]:
    if kind is kinds.LAYERS:  # they may have been trained, so even preferred assets come last
        return sorted(folders, key=lambda folder: folder.url == preferred)
    return _until_own_template(folders) if kind is kinds.TEMPLATES else folders


def _until_own_template(folders: Sequence[Folder]) -> Sequence[Folder]:
    """The folders up to the tokenizer's folder, if the tokenizer's config has a chat template.

    A template file overrides the template in that config, which a base's file must not do.
    """
    for count, folder in enumerate(folders, 1):
        if tokenizer := files_of_kind(kinds.TOKENIZER, folder):
            config = tokenizer.get(kinds.TOKENIZER_CONFIG)
            text = read_bytes(folder.inputs.use(config).url) if config else None
            return folders[:count] if b'"chat_template"' in (text or b"") else folders
    return folders


def _note_passed_over(folders: Sequence[Folder], taken: dict[str, Entry], report: Report) -> None:
    for folder in folders:
        others = [n for n in folder.names if n in taken and taken[n].url != folder.entries[n].url]
        if others:
            report.note(f"Passed over in {folder.url}, for files found earlier: {some(others, 4)}")


def left_behind(folders: Sequence[Folder], export: Export, checkpoint: Checkpoint) -> list[str]:
    """What lies in `folders` that is neither read nor carried, nor known to be weights."""
    names = (
        f"{name}/" if entry.is_folder else name
        for folder in folders
        for name, entry in folder.entries.items()
        if not _is_used(entry, folder.inputs)
        if not (name[0] == "." or name == manifest.NAME or detection.is_weight_file(name))
        if not name.endswith(reference_file.SUFFIX)
        if name not in (*export.side_files, *checkpoint.unread, "config.json")
    )
    return list(dict.fromkeys(names))


def _is_used(entry: Entry, inputs: Inputs) -> bool:
    if entry.is_folder:
        return any(url.startswith(f"{entry.url}/") for url in inputs.used)
    return entry.url in inputs.used
