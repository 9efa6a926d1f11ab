"""Reads values out of a `quantization_config`. An unexpected value raises `UnknownVariant`."""

from fnmatch import fnmatchcase
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.scheme import UnknownVariant
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.encoding import WHOLE


def require_one_of(settings: Config, key: str, *values: Any) -> None:
    if settings.get(key) not in values:
        raise _unknown(settings, key)


def read_table(settings: Config, key: str) -> Config:
    if not isinstance(table := settings.get(key) or {}, dict):
        raise _unknown(settings, key)
    return table


def read_count(settings: Config, key: str) -> int:
    if not _is_count(count := settings.get(key, 0)):
        raise _unknown(settings, key)
    return int(count)


def read_group_size(settings: Config) -> int:
    """How many columns share a scale. Writers give -1 for a whole row."""
    return WHOLE if settings.get("group_size") == -1 else read_count(settings, "group_size")


def read_block(settings: Config, key: str) -> Shape:
    sides = settings.get(key)
    if not (isinstance(sides, list) and len(sides) == 2 and all(map(_is_count, sides))):
        raise _unknown(settings, key)
    return tuple(sides)


def read_names(settings: Config, key: str) -> list[str]:
    names = settings.get(key) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise _unknown(settings, key)
    return names


def is_outside(listed: list[str], module: str) -> bool:
    """Whether a module is none of the listed ones, and lies in none. A name may hold a `*`."""
    dotted = f".{module}."
    return not any(
        fnmatchcase(dotted, f"*.{name}.*") if "*" in name else f".{name}." in dotted
        for name in listed
    )


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _unknown(settings: Config, key: str) -> UnknownVariant:
    return UnknownVariant(f"{key} = {str(settings.get(key))[:60]}")
