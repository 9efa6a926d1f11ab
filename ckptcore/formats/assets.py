"""The config, tokenizer and other side files that go with the weights."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import manifest
from ckptcore.containers.documents import read_json, read_json_list
from ckptcore.errors import IncompleteError, SourceError, parsing, some
from ckptcore.formats import detection
from ckptcore.formats.export import Export
from ckptcore.models.config.validity import check_structure
from ckptcore.report import Report
from ckptcore.storage import read_bytes, store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs

_MODULES = "modules.json"  # sentence-transformers' list of what follows the model
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|tokenizer\.model(\.v[0-9]+\w*)?|special_tokens_map\.json"
    r"|(added_tokens|tekken|normalizer|byte_maps|emoji|word_(pronunciation|shape))\.json"
    r"|(\w+_)?vocab([-_]\w+)?\.(json|txt)|(merges|dict)\.txt|bpe\.codes|\w+\.tokenizer"
    r"|(spiece|sentencepiece(\.bpe)?|spm(_char)?|tiktoken|ice_text)\.model|.*\.(tiktoken|spm)"
)
_TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates")
_LAYERS = re.compile(r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json")

# What is wanted, so that the model's weights are never copied; a folder is copied with all in it.
# Each group comes from one place: half of one tokenizer and half of another would be neither.
_OF_A_RUN = (  # what all steps of a run share
    re.compile(r"generation_config\.json"),
    _TOKENIZER,
    _TEMPLATES,
    re.compile(
        r"(video_)?(pre)?processor_config\.json|audio_tokenizer_config\.json|\w+_tokenizer"
        r"|spk_dict\.pt|speaker_embeddings(_path\.json)?"
    ),
    re.compile(r"(configuration|modeling|tokenization|(image_)?processing)_\w+\.py"),
)
_GROUPS = (
    *_OF_A_RUN,
    re.compile(r"hf_quant_config\.json|quantize_config\.json"),
    _LAYERS,
    re.compile(r"(?i)(\w+[-_])?(licen[sc]e|notice|use_policy)([-_]\w+)?(\.(md|txt))?"),
)
_MODEL_KEYS = {"model_type", "architectures", "hidden_size", "tie_word_embeddings", "_class_name"}
_POINTER = b"version https://git-lfs"


def is_asset(name: str) -> bool:
    """Whether a file of this relative name is one that an export would carry."""
    first = name.partition("/")[0]
    return name == "config.json" or any(group.fullmatch(first) for group in _GROUPS)


def is_shared(name: str) -> bool:
    """Whether a file of this name in a run's folder holds for each of its checkpoints."""
    is_config = name in ("config.json", "adapter_config.json", "params.json")
    return is_config or any(group.fullmatch(name) for group in _OF_A_RUN)


def shared_by_run(url: str | None, nearer: Sequence[Folder], inputs: Inputs) -> list[Folder]:
    """The run's folder with only what is shared, unless it is known to be another model's."""
    if url is None or any(folder.url == url for folder in nearer):
        return []
    run = Folder(url, inputs)
    run.entries = {name: entry for name, entry in run.entries.items() if is_shared(name)}
    if own := next(filter(None, map(_model_config, nearer)), None):
        # Only looked at: a config that is not used must not change the job's fingerprint.
        theirs = _model_config(Folder(url, Inputs(inputs.roots))) or own
        if any(own.get(key) != theirs.get(key) for key in ("model_type", "vocab_size")):
            return []
    return [run]


class FoundConfig(NamedTuple):
    config: dict[str, Any]
    entry: Entry

    @property
    def url(self) -> str:
        return self.entry.url


def find_config(folders: Sequence[Folder]) -> FoundConfig | None:
    """The first config.json in `folders` that is a model's."""
    for folder in folders:
        if config := _model_config(folder):
            return FoundConfig(config, folder.file("config.json"))
    return None


def find_side_files(
    folders: Sequence[Folder], checkpoint: Checkpoint, found: FoundConfig | None, report: Report
) -> dict[str, Entry]:
    """Each kind of file is taken from the first of `folders` that has it."""
    files: dict[str, Entry] = {}
    for group in _GROUPS:
        places = _until_own_template(folders) if group is _TEMPLATES else folders
        if group is _LAYERS:  # they may have been trained, so the checkpoint's own come first
            places = sorted(folders, key=lambda folder: folder.url != checkpoint.url)
        if folder := _first_with(group, places):
            files |= _files(folder, list(filter(group.fullmatch, folder.entries)))
            if _MODULES in files and group.fullmatch(_MODULES):
                files |= _files(folder, _module_folders(folder))
    if found and "auto_map" in found.config:  # its code may be in any module beside it
        folder = next(each for each in folders if each.url == urls.parent(found.url))
        files |= {name: folder.file(name) for name in folder.names if name.endswith(".py")}
    _refuse_hollow(files)
    _note_passed_over(folders, files | ({"config.json": found.entry} if found else {}), report)
    return files | checkpoint.step_files


def _note_passed_over(folders: Sequence[Folder], taken: dict[str, Entry], report: Report) -> None:
    for folder in folders:
        others = [n for n in folder.names if n in taken and taken[n].url != folder.entries[n].url]
        if others:
            report.note(f"Passed over in {folder.url}, for files found earlier: {some(others, 4)}")


def refuse_stale_layers(export: Export, is_merged: bool) -> None:
    """sentence-transformers' further layers are carried as files, so nothing can change them."""
    files = [
        name
        for name in export.side_files
        if name.endswith((".safetensors", ".bin")) and "/" in name
    ]
    if _MODULES not in export.side_files or not files:
        return
    if is_merged:
        raise SourceError(f"--average and --diff cannot reach the weights in {some(files)}.")
    if own := [name for name in export.tensors if re.match(r"(.*\.)?[0-9]+\.linear\.", name)]:
        raise SourceError(
            f"{export.url} has trained {some(own, 2)}, but {some(files)} would be another "
            "folder's. Load it with sentence-transformers, and save it with that."
        )


def left_behind(folders: Sequence[Folder], export: Export, checkpoint: Checkpoint) -> list[str]:
    """What lies in `folders` that is neither read nor carried, nor known to be weights."""
    names = (
        f"{name}/" if entry.is_folder else name
        for folder in folders
        for name, entry in folder.entries.items()
        if not any(
            url == entry.url or url.startswith(f"{entry.url}/") for url in folder.inputs.used
        )
        if not (name[0] == "." or name == manifest.NAME or detection.is_weight_file(name))
        if name not in (*export.side_files, *checkpoint.unread, "config.json")
    )
    return list(dict.fromkeys(names))


def _first_with(wanted: re.Pattern[str], folders: Sequence[Folder]) -> Folder | None:
    for folder in folders:
        if dangling := list(filter(wanted.fullmatch, folder.dangling)):
            raise IncompleteError(
                f"{some(dangling)} in {folder.url} is a link that leads nowhere, as when a Hub "
                "cache's snapshot is copied without its blobs. Copy the folder with `cp -L`."
            )
        if any(map(wanted.fullmatch, folder.entries)):
            return folder
    return None


def _files(folder: Folder, names: list[str]) -> Iterator[tuple[str, Entry]]:
    for name in names:
        entry = folder.entries[name]
        inside = store(entry.url).walk(entry.url) if entry.is_folder else [entry]
        for each in inside:
            yield each.url.removeprefix(urls.join(folder.url, "")), folder.inputs.use(each)


def _until_own_template(folders: Sequence[Folder]) -> Sequence[Folder]:
    """A template file overrides one inside the tokenizer's config, which a base's must not do."""
    folder = _first_with(_TOKENIZER, folders)
    entry = folder.entries.get("tokenizer_config.json") if folder else None
    if folder and entry and b'"chat_template"' in (read_bytes(folder.inputs.use(entry).url) or b""):
        return folders[: [each.url for each in folders].index(folder.url) + 1]
    return folders


def _module_folders(folder: Folder) -> list[str]:
    entry = folder.file(_MODULES)
    with parsing(entry.url):
        modules = {module["path"]: module["type"] for module in read_json_list(entry)}
        # Normalize has no settings, so its folder is empty, and lost in git and object stores.
        needed = [path for path, kind in modules.items() if path and "Normalize" not in kind]
    if "" not in modules:
        raise SourceError(
            f"{entry.url} has its model in a subfolder, which is not supported. Load it with "
            "sentence-transformers, and save it again."
        )
    if lost := [path for path in needed if path not in folder.entries]:
        raise IncompleteError(f"{entry.url} names {some(lost)}, which is missing beside it.")
    return [path for path in modules if path in folder.entries]


def _refuse_hollow(assets: dict[str, Entry]) -> None:
    for name, entry in assets.items():
        may_be_empty = name == "merges.txt" and "vocab.json" not in assets
        if not entry.size and _TOKENIZER.fullmatch(name) and not may_be_empty:
            raise IncompleteError(f"{entry.url} is empty, so the tokenizer would not load.")
        if 0 < entry.size < 256 and (read_bytes(entry.url) or b"").startswith(_POINTER):
            raise SourceError(f"{entry.url} is a Git LFS pointer. Fetch it with `git lfs pull`.")


def _model_config(folder: Folder) -> dict[str, Any] | None:
    """Accessory and trainers keep their own settings under the same name."""
    if not _first_with(re.compile(r"config\.json"), [folder]):
        return None
    config = read_json(entry := folder.file("config.json"))
    if not config.keys() & _MODEL_KEYS:
        return None
    check_structure(config, entry.url)
    return config
