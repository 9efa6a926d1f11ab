"""Looks a module up in `rank_pattern` or `alpha_pattern`, by PEFT's rule.

The first key wins that, as a regular expression, matches the end of the module's name from a dot
on. An adapter may have a key for each of its thousands of modules, so a key that only spells a
name is looked up, and not tried in turn.
"""

import re
from collections.abc import Iterator, Mapping

_SPELLED_NAME = re.compile(r"(?:\w|\\?\.)+")


class ModulePatterns:
    def __init__(self, values: Mapping[re.Pattern[str], float]) -> None:
        self._values = list(values.values())
        self._keys = [re.compile(rf"(.*\.)?({key.pattern})$") for key in values]
        self._expressions: list[int] = []
        # A dot in a key matches any character, so the names are grouped by where their dots are.
        self._names: dict[tuple[int, ...], dict[str, list[int]]] = {}
        for number, key in enumerate(values):
            if _SPELLED_NAME.fullmatch(key.pattern):
                name = key.pattern.replace("\\", "")
                lengths = tuple(map(len, name.split(".")))
                self._names.setdefault(lengths, {}).setdefault(name, []).append(number)
            else:
                self._expressions.append(number)

    def get(self, module: str, default: float) -> float:
        candidates = sorted([*self._expressions, *self._spelled_like(module)])
        return next((self._values[n] for n in candidates if self._keys[n].match(module)), default)

    def _spelled_like(self, module: str) -> Iterator[int]:
        for lengths, names in self._names.items():
            yield from names.get(_ending(module, lengths), ())


def _ending(module: str, lengths: tuple[int, ...]) -> str:
    """The end of `module` as parts of these lengths, with a dot for the character between two."""
    start, parts = len(module) + 1 - sum(lengths) - len(lengths), []
    for length in lengths:
        parts.append(module[start : start + length])
        start += length + 1
    return ".".join(parts)
