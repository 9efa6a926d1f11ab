"""Reads a family's file together with the file that it extends, and with the files of its parts."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from ckptcore.models.data import files_in, read_toml

Fields = dict[str, Any]


def read_fields(name: str) -> Fields:
    """`name` is a model type, or the name of a file in `parts/`."""
    own = read_toml((files_in("families") | files_in("parts"))[name])
    extended = own.pop("extends", [])
    fields: Fields = {}
    for parent in [extended] if isinstance(extended, str) else extended:
        fields = _merged(fields, read_fields(parent))
    if not own.pop("alias", False):
        # Whether a trainer has this family, and in which order of rows, is never assumed: the file
        # must list the naming, and only then inherits how. The settings' defaults are its own too.
        own["namings"] = _spelled_out(own.get("namings", {}), fields.get("namings", {}))
        fields |= {"model_type": name, "namings": {}, "settings": {}}
    for part in own.get("parts", {}).values():
        part["family"] = read_fields(part["family"])
        fields = _merged(fields, _as_part(part["family"], part["config"], part["published"]))
    without = own.pop("without", ())
    tensors = fields.get("tensors", {}).items()
    fields["tensors"] = {n: t for n, t in tensors if not any(fnmatchcase(n, g) for g in without)}
    return _merged(fields, own)


def move(name: str, prefixes: Mapping[str, str]) -> str:
    """Return a part's published name as the whole model has it."""
    old = next((old for old in prefixes if name.startswith(old)), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)


def _spelled_out(namings: Fields, inherited: Fields) -> Fields:
    """In place of a table, a file may say "inherited", or name another of its namings."""
    own = {name: inherited[name] if how == "inherited" else how for name, how in namings.items()}
    return {name: own[how] if isinstance(how, str) else how for name, how in own.items()}


def _merged(fields: Fields, own: Fields) -> Fields:
    return fields | {
        key: fields.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in own.items()
    }


def _as_part(part: Fields, config: str, prefixes: Mapping[str, str]) -> Fields:
    """Return what a part adds to the whole: its tensors, and their sizes and kinds of layer."""

    def nested(table: Fields) -> Fields:
        keys = {field: table[field] for field in ("key", "except_listed") if field in table}
        return table | {
            field: f"{config}.{key}" if isinstance(key, str) else [f"{config}.{k}" for k in key]
            for field, key in keys.items()
        }

    ties = part.get("ties", {}).items()
    return {
        "ties": {move(copy, prefixes): move(kept, prefixes) for copy, kept in ties},
        "sizes": {name: nested(size) for name, size in part["sizes"].items()},
        "layer_kinds": {name: nested(kind) for name, kind in part.get("layer_kinds", {}).items()},
        "defaults": {f"{config}.{key}": value for key, value in part["defaults"].items()},
        "tensors": {move(name, prefixes): tensor for name, tensor in part["tensors"].items()},
    }
