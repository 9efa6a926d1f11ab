"""Makes the export stop and pad where the trainer's model does.

A trainer takes the `eos`, `bos` and `pad` ids from its tokenizer, and may change the configs
only in memory. If a checkpoint has the tokenizer but not the configs, that change is made here.
"""

from dataclasses import replace
from functools import reduce
from typing import Any

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.containers.documents import dump_json, read_json
from ckptcore.errors import some
from ckptcore.formats.tokenizer import special_token_ids, tokenizer_file
from ckptcore.models.config.keys import generation_keys
from ckptcore.models.config.overrides import apply_generation_overrides, set_keys
from ckptcore.models.config.restate import with_value
from ckptcore.models.model import Model
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input

_FILE = "generation_config.json"
_END = "eos_token_id"


def align_token_ids(model: Model, source: Input, context: Context) -> Model:
    """Of the tokenizer and the two configs, the file nearest to the run has the last word."""
    fixed, config = set_keys(context.options.set), model.config
    config_file = source.found_config.entry if source.found_config else None
    generation_file = model.side_files.get(_FILE) or config_file

    def newer_ids(than: Entry | bytes | None) -> dict[str, int]:
        if not config or _place(tokenizer_file(model.side_files), source) >= _place(than, source):
            return {}
        return {k: i for k, i in special_token_ids(model.side_files).items() if k not in fixed}

    aligned = _align_config(config, newer_ids(config_file))
    is_newer = _place(config_file, source) < _place(generation_file, source)
    set_ends = [lookup(aligned, key) for key in sorted(fixed) if key.endswith(_END)]
    ends = {_END: set_ends[0] if set_ends else _ids_in(aligned).get(_END) if is_newer else None}
    files = _generation_config(model, aligned, [ends, newer_ids(generation_file)], context)
    if aligned != config:
        context.report.note("Config: the ids of eos, bos and pad are the tokenizer's")
    if config and not config_file and _END not in _ids_in(aligned):
        context.report.warn(
            "Nothing says which token ends a text, so the model would not stop generating.",
            "Pass --assets with the run's tokenizer, or --set eos_token_id=ID.",
        )
    return replace(model, side_files={**model.side_files, **files}).with_config(aligned)


def _generation_config(
    model: Model, config: Config, newer: list[dict[str, Any]], context: Context
) -> dict[str, bytes]:
    """The file to write, if the one that the loader would use has to change.

    Without a file, the loader makes a generation config of the keys in config.json.
    """
    stored = model.side_files.get(_FILE)
    before = read_json(stored) if isinstance(stored, Entry) else _generation_keys_in(model.config)
    aligned = reduce(_align_generation, newer, before)
    edited = apply_generation_overrides(aligned, context.options.set, config)
    unchanged = before if stored else _generation_keys_in(config)
    if all(_listed(value) == _listed(unchanged.get(key)) for key, value in edited.items()):
        return {}
    context.report.note(
        f"{_FILE} is edited: {some(k for k in edited if edited[k] != before.get(k))}"
    )
    return {_FILE: dump_json(edited)}


def _place(file: Entry | bytes | None, source: Input) -> int:
    """How far from the run a file was found. A file that is missing is the farthest."""
    folders = [folder.url for folder in source.folders]
    folder = urls.parent(file.url) if isinstance(file, Entry) else None
    return folders.index(folder) if folder in folders else len(folders)


def _text_prefix(config: Config) -> str:
    return "text_config." if config.get("text_config") else ""


def _ids_in(config: Config) -> dict[str, Any]:
    keys = ("bos_token_id", _END, "pad_token_id")
    found = {key: lookup(config, _text_prefix(config) + key, config.get(key)) for key in keys}
    return {key: value for key, value in found.items() if value is not None}


def _generation_keys_in(config: Config) -> dict[str, Any]:
    stated = {**(config.get("text_config") or {}), **config}
    found = {key: stated[key] for key in generation_keys() if stated.get(key) is not None}
    return found | _ids_in(config)


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _align_config(config: Config, ids: dict[str, int]) -> dict[str, Any]:
    result, before = dict(config), _ids_in(config)
    for key, token in ids.items():
        if token not in _listed(old := before.get(key)):
            value = [token, *old] if key == _END and isinstance(old, list) else token
            result = with_value(result, _text_prefix(config) + key, value)
            result |= {key: value} if result.get(key) is not None else {}
    return result


def _align_generation(generation: Config, ids: dict[str, Any]) -> dict[str, Any]:
    """An end token is added to those that the generation config has, and never replaces one."""
    result = dict(generation)
    for key, value in ids.items():
        old = _listed(generation.get(key))
        if new := [token for token in _listed(value) if token not in old]:
            result[key] = [*new, *old] if key == _END else value
    return result
