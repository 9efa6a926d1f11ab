"""The KEY=VALUE texts of --set."""

import ast
import json
import re
from contextlib import suppress
from typing import Any


def as_texts(value: Any) -> Any:
    """A job file may give them as keys with values."""
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    return [
        f"{key}={v if isinstance(v, str) else json.dumps(_typed(v))}" for key, v in value.items()
    ]


def _typed(value: Any) -> Any:
    """A YAML file's numbers and truth values arrive as text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return _parse(value) if isinstance(value, str) else value


def _parse(text: str) -> Any:
    """As JSON, or as Python writes True and 1_000, or else as the text that it is."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text)))
    return text


def split(text: str) -> tuple[str, Any]:
    if not re.fullmatch(r"\s*\w+(\.\w+)*\s*=.*\S.*", text, re.DOTALL):
        raise ValueError(f"{text!r} must be KEY=VALUE, such as vocab_size=32001")
    key, _, value = text.partition("=")
    return key.strip(), _parse(value.strip())
