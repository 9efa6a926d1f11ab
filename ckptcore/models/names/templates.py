"""Names with holes, such as `layers.{layer}.(lm_head|output)`.

`{word}` stands for a number. Of `(a|b)` either is read, and the first is written. A template also
matches every name below it, so `model.norm` covers `model.norm.weight`.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from ckptcore.checkpoint.names import skeleton

T = TypeVar("T")
Numbers = Mapping[str, int]

_HOLE = re.compile(r"\{(\w+)\}")
_CHOICE = re.compile(r"\(([^()]*)\)")


@cache
def holes(template: str) -> tuple[str, ...]:
    return tuple(_HOLE.findall(template))


@cache
def spellings(template: str) -> tuple[str, ...]:
    """Each way to spell it, beginning with the one that is written."""
    choices = [piece.split("|") for piece in _CHOICE.split(template)]
    return tuple(map("".join, product(*choices)))


def fill(template: str, numbers: Numbers) -> str:
    return spellings(template)[0].format_map(numbers)


class Match(NamedTuple, Generic[T]):
    value: T
    numbers: dict[str, int]
    rest: str  # of the name, from its dot


class Matcher(Generic[T]):
    """Finds the template that covers the most of a name. In a tie, the fewest holes win."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._by_skeleton: dict[str, list[tuple[str, T]]] = {}
        for template, value in sorted(entries, key=lambda entry: len(holes(entry[0]))):
            for spelled in spellings(template):
                self._by_skeleton.setdefault(skeleton(spelled), []).append((spelled, value))
        self._candidates = cache(self._longest_first)

    def match(self, name: str) -> Match[T] | None:
        for template, value in self._candidates(skeleton(name)):
            if found := _pattern(template).match(name):
                numbers = {hole: int(text) for hole, text in found.groupdict().items()}
                return Match(value, numbers, name[found.end() :])
        return None

    def _longest_first(self, name: str) -> list[tuple[str, T]]:
        parts = name.split(".")
        stems = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        return [entry for stem in stems for entry in self._by_skeleton.get(stem, ())]


@cache
def _pattern(template: str) -> re.Pattern[str]:
    pieces = _HOLE.split(template)
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = (f"(?P<{hole}>0|[1-9][0-9]{{0,8}})" for hole in pieces[1::2])
    return re.compile("".join(pieces) + r"(?=\.|$)")
