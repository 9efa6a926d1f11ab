"""The KEY=VALUE texts of --set. What a value means depends on its key, so it stays text here."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Override(NamedTuple):
    """One `--set`. `is_new` says that a `+` stood before the key, to add an unknown key."""

    key: str
    text: str
    is_new: bool


def split(text: str) -> Override:
    found = re.fullmatch(r"\s*(\+?)(\w+(?:\.\w+)*)\s*=(.*\S.*)", text, re.DOTALL)
    if not found:
        raise ValueError(f"{text!r} must be KEY=VALUE, such as vocab_size=32001")
    return Override(found[2], found[3].strip(), bool(found[1]))


def parse_truth(text: str) -> bool | None:
    return _TRUTH.get(text.lower())


def as_texts(value: Any) -> Any:
    """A job file may give the overrides as keys with values."""
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    return [
        f"{key}={v if isinstance(v, str) else json.dumps(_typed(v))}" for key, v in value.items()
    ]


def _typed(value: Any) -> Any:
    """Inside a YAML list or table, numbers and truth values arrive as text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    if (truth := parse_truth(value)) is not None:
        return truth
    for parse in (int, float):
        with suppress(ValueError):
            return parse(value)
    return value
