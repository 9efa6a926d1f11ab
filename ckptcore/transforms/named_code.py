"""Carries the Python files that the export's configs name, and no other Python file.

If named code is found nowhere, the name is left out where the export loads without that code.
Otherwise the job is refused.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.containers.documents import MAX_JSON, dump_json
from ckptcore.errors import IncompleteError, some
from ckptcore.formats.assets import kinds
from ckptcore.formats.assets.layers import layer_classes
from ckptcore.formats.assets.remote_code import (
    Code,
    class_in,
    find_code,
    find_vocabulary,
    places_from,
    references_in,
)
from ckptcore.formats.assets.tokenizer_config import for_both_versions
from ckptcore.models import catalogue, diffusers
from ckptcore.models.config.overrides import set_keys
from ckptcore.models.model import Model
from ckptcore.report import Report
from ckptcore.storage import read_bytes
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input

_MAP, _PIPELINES, _TOKENIZER = "auto_map", "custom_pipelines", "AutoTokenizer"
_CLASS_KEYS = {  # the key from which an auto class learns its class, if `auto_map` has no entry
    _TOKENIZER: "tokenizer_class",
    "AutoProcessor": "processor_class",
    "AutoImageProcessor": "image_processor_type",
    "AutoVideoProcessor": "video_processor_type",
    "AutoFeatureExtractor": "feature_extractor_type",
}


@dataclass
class _Search:
    """The search for the code that one config file names.

    Attributes:
        must_load: Whether missing code refuses the job. Otherwise missing code is a warning.
        files: The code that has been found, and is to be carried.
    """

    config_name: str
    places: list[Folder]
    must_load: bool
    report: Report
    files: dict[str, Entry] = field(default_factory=dict)

    def find(self, value: object) -> Code:
        return find_code(references_in(value), self.places)

    def take(self, value: object) -> list[str]:
        """Carry the code of one value if that code is whole. Returns the files that are missing."""
        code = self.find(value)
        self.files |= {} if code.missing else code.files
        return code.missing

    def require(self, value: object) -> None:
        self.files |= (code := self.find(value)).files
        if not code.missing:
            return
        cause = (
            f"{self.config_name} names code that transformers needs to load the export, and these "
            f"files of that code were not found: {some(code.missing)}."
        )
        remedy = "Put the code beside the checkpoint, or pass --assets with a folder that has it."
        if self.must_load:
            raise IncompleteError(cause, remedy)
        self.report.warn(cause, remedy)

    def note_left_out(self, key: str, missing: list[str]) -> None:
        self.report.note(
            f"{self.config_name}: {key} is left out, since {some(missing, 3)} was not found and "
            "the model loads without that code"
        )


def add_model_code(model: Model, source: Input, context: Context) -> Model:
    """`model` with the code that its config names, and without names that lead nowhere."""
    entry = source.found_config.entry if source.found_config else None
    search = _start_search("config.json", entry, model, source, context)
    config, fixed = dict(model.config), set_keys(context.options.set)
    if context.options.selection == "all" or any(key.startswith(_MAP) for key in fixed):
        search.require([r for value in _auto_map(config).values() for r in references_in(value)])
    else:
        config = _replace_table(config, _MAP, _settle_model_classes(model, search))
    if isinstance(pipelines := config.get(_PIPELINES), dict):
        config = _replace_table(config, _PIPELINES, _settle_pipelines(pipelines, search))
    for inner in config.values():  # only the model's own code would load an inner config's classes
        for value in _auto_map(inner).values():
            search.take(value)
    return replace(model, side_files={**model.side_files, **search.files}).with_config(config)


def _start_search(
    name: str, config: Entry | None, model: Model, source: Input, context: Context
) -> _Search:
    options = context.options
    is_model = options.selection != "all" and model.adapter_config is None
    must_load = options.target.is_pretrained and is_model and "/" not in name
    return _Search(name, places_from(config, source.folders), must_load, context.report)


def _auto_map(config: object) -> dict[str, Any]:
    """Older tokenizers have their own pair of classes in the place of the whole map."""
    found = config.get(_MAP) if isinstance(config, dict) else None
    return found if isinstance(found, dict) else {_TOKENIZER: found} if found else {}


def _replace_table(config: Config, key: str, kept: dict[str, Any]) -> dict[str, Any]:
    """`config` with only the `kept` entries under `key`, and without `key` if none is kept."""
    if kept == (_auto_map(config) if key == _MAP else config[key]):
        return dict(config)
    return {**config, key: kept} if kept else {k: v for k, v in config.items() if k != key}


def _settle_model_classes(model: Model, search: _Search) -> dict[str, Any]:
    """The entries of config.json's `auto_map` that stay."""
    auto_map = _auto_map(model.config)
    needed = _entries_that_load_model(auto_map, model.config)
    references = [reference for key in needed for reference in references_in(auto_map[key])]
    if (missing := search.find(references).missing) and _is_built_in(model.config, references):
        search.note_left_out(_MAP, missing)
        return {}
    search.require(references)
    kept = dict(auto_map)
    for key, value in auto_map.items():
        if key not in needed and (missing := search.take(value)):
            search.note_left_out(f"{_MAP}.{key}", missing)
            del kept[key]
    return kept


def _entries_that_load_model(auto_map: dict[str, Any], config: Config) -> list[str]:
    """The config's class and the model's class. Other entries are for other heads."""
    stated = config.get("architectures") or ()
    models = [key for key in auto_map if key not in ("AutoConfig", *_CLASS_KEYS)]
    own = [
        key for key in models if any(class_in(r) in stated for r in references_in(auto_map[key]))
    ]
    return [key for key in auto_map if key == "AutoConfig" or key in (own or models)]


def _is_built_in(config: Config, references: list[str]) -> bool:
    """Whether the model's library has the model type and the class itself."""
    if diffusers.roots_of(config):
        return True
    named = [name for name in map(class_in, references) if not name.endswith("Config")]
    built_in = catalogue.classes(config.get("model_type") or "")
    return bool(built_in) and set(config.get("architectures") or named) <= built_in.keys()


def _settle_pipelines(pipelines: dict[str, Any], search: _Search) -> dict[str, Any]:
    kept = dict(pipelines)
    for task, pipeline in pipelines.items():
        if isinstance(pipeline, dict) and (missing := search.take(pipeline.get("impl"))):
            search.note_left_out(f"{_PIPELINES}.{task}", missing)
            del kept[task]
    return kept


def add_side_code(model: Model, source: Input, context: Context) -> Model:
    """`model` with the code of its tokenizer, processors and further layers.

    A config file that has to change is rewritten. Every other file stays a copy.
    """
    files = dict(model.side_files)
    for path, entry in model.side_files.items():
        if not isinstance(entry, Entry):
            continue
        folder, slash, name = path.rpartition("/")
        search = _start_search(path, entry, model, source, context)
        if path == kinds.MODULES:  # a name with more dots is that of an installed package
            search.require([each for each in layer_classes(entry).values() if each.count(".") == 1])
        elif name in (kinds.TOKENIZER_CONFIG, *kinds.PROCESSOR_CONFIGS):
            before = _read_if_valid(entry)
            after = _settle_side_config(before, search)
            if name == kinds.TOKENIZER_CONFIG:
                after = _settle_tokenizer(after, search)
            if after != before:
                files[path] = dump_json(after)
        files = {folder + slash + each: file for each, file in search.files.items()} | files
    return replace(model, side_files=files)


def _read_if_valid(entry: Entry) -> dict[str, Any]:
    """A file that does not parse names no code. The check decides whether that file is a fault."""
    try:
        document = json.loads(read_bytes(entry.url, MAX_JSON) or b"")
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _settle_side_config(config: Config, search: _Search) -> dict[str, Any]:
    """A processor's config holds the configs of its parts, each with an `auto_map` of its own."""
    kept = dict(auto_map := _auto_map(config))
    for key, value in auto_map.items():
        references = references_in(value)
        for slow in references[:-1]:  # the loader takes a fast class where there is one
            search.take(slow)
        missing = search.find(references[-1:]).missing
        if missing and _has_built_in_class(config, key, references[-1]):
            search.note_left_out(f"{_MAP}.{key}", missing)
            del kept[key]
        else:
            search.require(references[-1:])
    parts = {k: _settle_side_config(v, search) for k, v in config.items() if _auto_map(v)}
    return _replace_table(config, _MAP, kept) | parts


def _has_built_in_class(config: Config, auto_class: str, reference: str) -> bool:
    name = config.get(_CLASS_KEYS.get(auto_class, "")) or class_in(reference)
    return str(name).removesuffix("Fast") in kinds.BUILT_IN_CLASSES


def _settle_tokenizer(config: Config, search: _Search) -> dict[str, Any]:
    if _auto_map(config):
        search.files |= find_vocabulary(search.files, search.places)
    versions = references_in(config.get("fast_tokenizer_files"))
    search.files |= {
        name: search.places[0].file(name)
        for name in versions
        if name.startswith("tokenizer.") and name in search.places[0].names
    }
    if (result := for_both_versions(config)) != config:
        search.report.note(f"{search.config_name}: spelled so that transformers 4 loads it too")
    return result
