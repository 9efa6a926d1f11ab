"""Reads a value of `--set` as people type it, by the type that its key has."""

import ast
import json
import re
from contextlib import suppress
from math import isfinite
from typing import Any

from ckptcore.job.overrides import parse_truth
from ckptcore.models.config.keys import Types, type_of

_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "text": "text",
    "list": "a list such as [1, 2]",
    "table": 'a table such as {"factor": 8}',
    "null": "null",
}


def describe(types: Types) -> str:
    return " or ".join(text for word, text in _DESCRIPTIONS.items() if word in types)


def parse_value(text: str, types: Types) -> Any:
    """The value of one of `types` that `text` spells. Raises ValueError if it spells none."""
    if not types:
        return _guess(text)
    if "null" in types and text.lower() in ("null", "none", "~"):
        return None
    truth = (
        parse_truth(text)
        if types & {"int", "float"}
        else {"1": True, "0": False}.get(text, parse_truth(text))
    )
    if "bool" in types and truth is not None:
        return truth
    # Where a list is allowed too, 128,001 could be one number or two.
    if (number := _number(text, allows_commas="list" not in types)) is not None:
        if (
            "int" in types
            and number == int(number)
            and not ("float" in types and isinstance(number, float))
        ):
            return int(number)
        if "float" in types:
            return float(number)
    literal = _literal(text)
    if type_of(literal) in types & {"list", "table", "text"}:
        return literal
    if "text" in types:
        return text
    raise ValueError(f"it takes {describe(types)}")


def _guess(text: str) -> Any:
    if text.lower() in ("null", "none"):
        return None
    if (truth := parse_truth(text)) is not None:
        return truth
    if re.fullmatch(r"[-+0-9.]+,[-+0-9., ]+", text):
        raise ValueError("its type is not known, so write a number without commas, or a list in []")
    number = _number(text, allows_commas=False)
    return _literal(text) if number is None else number


def _number(text: str, allows_commas: bool) -> int | float | None:
    digits = text.replace(",", "") if allows_commas and _GROUPED.fullmatch(text) else text
    with suppress(ValueError):
        return int(digits)
    with suppress(ValueError):
        return number if isfinite(number := float(digits)) else None
    return None


def _literal(text: str) -> Any:
    """As JSON, or as Python writes it, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text)))
    return text
