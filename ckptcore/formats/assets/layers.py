"""The layers that sentence-transformers puts after a model. Each layer has a folder of its own."""

import re

from ckptcore.containers.documents import read_json, read_json_list
from ckptcore.errors import IncompleteError, SourceError, parsing, some
from ckptcore.formats.assets.kinds import INNER_MODEL, MODULES
from ckptcore.formats.assets.listing import visible_files
from ckptcore.formats.export import Export
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder

_BUILT_IN = "sentence_transformers."
_ROUTER_CONFIGS = ("router_config.json", "config.json")
_OWN_FILES = re.compile(
    r"(router|cnn|lstm|wordembedding|phrasetokenizer|whitespacetokenizer|adapter)_config\.json"
    r"|idf\.json|adapter_model\.(safetensors|bin)"
)


def layer_classes(modules: Entry) -> dict[str, str]:
    """The class of each layer in a modules.json, by the layer's folder."""
    with parsing(modules.url):
        return {str(layer["path"]): str(layer["type"]) for layer in read_json_list(modules)}


def layer_files(folder: Folder) -> dict[str, Entry]:
    """The files in the folders that `folder`'s modules.json names."""
    classes = layer_classes(entry := folder.file(MODULES))
    if "" not in classes:
        raise SourceError(
            f"{entry.url} has its model in a subfolder, which is not supported.",
            "Load the model with sentence-transformers, and save it again.",
        )
    # Normalize has no settings, so its folder is empty, and is lost in git and object stores.
    needed = [path for path, name in classes.items() if path and "Normalize" not in name]
    if lost := [path for path in needed if path not in folder.entries]:
        raise IncompleteError(
            f"{entry.url} names {some(lost)}, which is missing beside it.",
            "Copy the model's folder again, with its subfolders.",
        )
    return _files_of_layers(folder, classes)


def _files_of_layers(parent: Folder, classes: dict[str, str]) -> dict[str, Entry]:
    files: dict[str, Entry] = {}
    for name, entry in parent.entries.items():
        if name in classes and entry.is_folder and not name.startswith("."):
            inside = _files_of_layer(parent.at(entry.url), classes[name])
            files |= {f"{name}/{path}": file for path, file in inside.items()}
    return files


def _files_of_layer(folder: Folder, class_name: str) -> dict[str, Entry]:
    files = visible_files(folder)
    if not class_name.startswith(_BUILT_IN):  # only the layer's own code knows what it has saved
        return {path: file for path, file in files.items() if not path.endswith((".py", ".pyc"))}
    known = {p: f for p, f in files.items() if INNER_MODEL.fullmatch(p) or _OWN_FILES.fullmatch(p)}
    config = next((name for name in _ROUTER_CONFIGS if name in files), None)
    if config and class_name.endswith((".Router", ".Asym")):  # these hold further layers
        with parsing(files[config].url):
            inner = {path: str(name) for path, name in read_json(files[config])["types"].items()}
        known |= _files_of_layers(folder, inner)
    return known


def refuse_stale_layers(export: Export, is_merged: bool) -> None:
    """Refuse a job that would have to change these layers, which are carried as files."""
    files = [n for n in export.side_files if n.endswith((".safetensors", ".bin")) and "/" in n]
    if MODULES not in export.side_files or not files:
        return
    if is_merged:
        raise SourceError(f"--average and --diff cannot reach the weights in {some(files)}.")
    if own := [name for name in export.tensors if re.match(r"(.*\.)?[0-9]+\.linear\.", name)]:
        raise SourceError(
            f"{export.url} has trained {some(own, 2)}, but {some(files)} would be another "
            "folder's.",
            "Load the checkpoint with sentence-transformers, and save it with that library.",
        )
