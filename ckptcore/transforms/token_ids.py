"""Makes the export stop and pad where the trainer's model does.

Trainer takes the `eos`, `bos` and `pad` ids from its tokenizer, and changes both configs only in
memory. A checkpoint that has the tokenizer but not the configs must have that change made again.
"""

from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.containers.documents import dump_json, read_json
from ckptcore.formats.tokenizer import special_token_ids, tokenizer_file
from ckptcore.models.config.overrides import apply_generation_overrides, set_keys
from ckptcore.models.config.restate import with_value
from ckptcore.models.model import Model
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input

_FILE = "generation_config.json"
_END = "eos_token_id"


def settle_token_ids(model: Model, source: Input, context: Context) -> Model:
    """Of the tokenizer and the two configs, the file nearest to the run has the last word."""
    options, stored = context.options, model.side_files.get(_FILE)
    tokenizer_place = _place(tokenizer_file(model.side_files), source)
    config_place = _place(source.found_config and source.found_config.entry, source)
    generation_place = _place(stored, source)
    is_outdated = tokenizer_place < max(config_place, generation_place if stored else 0)
    ids = special_token_ids(model.side_files) if is_outdated and model.config else {}
    config = _align_config(model.config, ids) if tokenizer_place < config_place else model.config
    stated = _ids_in(config) if config != model.config or config_place < generation_place else {}
    before = read_json(stored) if isinstance(stored, Entry) else {}
    generation = before
    if stored:
        generation = _align(
            before, _ends(stated) | (ids if tokenizer_place < generation_place else {})
        )
    elif _ids_in(model.config).get(_END) is not None and stated.get(_END, None) not in (
        None,
        _ids_in(model.config)[_END],
    ):
        generation = _align(_ids_in(model.config), ids)  # as the loader makes one of the config
    if config != model.config or generation != before:
        context.report.note("Config: the ids of eos, bos and pad follow the run's own files")
    if (
        not source.found_config
        and config
        and _END not in {*_ids_in(config), *set_keys(options.set)}
    ):
        context.report.warn(
            "Nothing says which token ends a text, so the model would not stop generating.",
            "Pass --assets with the run's tokenizer, or --set eos_token_id=ID.",
        )
    generation = _apply_set(generation, config, context)
    files = {_FILE: dump_json(generation)} if generation != before else {}
    return replace(model, side_files={**model.side_files, **files}).with_config(config)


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


def _ends(ids: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in ids.items() if key == _END}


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


def _align(generation: Config, ids: dict[str, Any]) -> dict[str, Any]:
    """An end token is added to those that the generation config has, and never replaces one."""
    result = dict(generation)
    for key, value in ids.items():
        old = _listed(generation.get(key))
        if new := [token for token in _listed(value) if token not in old]:
            result[key] = [*new, *old] if key == _END else value
    return result


def _apply_set(generation: Config, config: Config, context: Context) -> dict[str, Any]:
    """A new generation config takes the place of the config's ids, so it must have them too."""
    edited = apply_generation_overrides(generation, context.options.set)
    return _ids_in(config) | edited if edited and not generation else edited
