"""Reads values out of a `quantization_config`. An unexpected value raises `UnknownVariant`."""

from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.scheme import UnknownVariant
from ckptcore.tensors.boxes import Shape

WHOLE = 2**62  # the side of a block that spans its dim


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


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _unknown(settings: Config, key: str) -> UnknownVariant:
    return UnknownVariant(f"{key} = {str(settings.get(key))[:60]}")
