"""What is known of diffusers' model classes without importing diffusers."""

import re
from collections.abc import Collection
from functools import cache

from ckptcore.checkpoint.config import Config
from ckptcore.models.config.restate import is_of_diffusers
from ckptcore.models.data import FOLDER, read_toml

PATH = FOLDER / "diffusers.toml"

_DEEPEST = 4  # words of a wrapper's prefix
_OLD_ATTENTION = re.compile(r"attentions\.[0-9]+\.(query|key|value|proj_attn)\.(weight|bias)$")


@cache
def _roots() -> dict[str, str]:
    return read_toml(PATH)


def class_of(config: Config) -> str | None:
    """The class that a config of diffusers names. None for any other config."""
    return str(config["_class_name"]) if is_of_diffusers(config) else None


def roots_of(config: Config) -> set[str]:
    """The words that the names of the config's class can begin with. Empty if that is unknown."""
    name = class_of(config)
    return set(_roots().get(name, "").split()) if name else set()


def find_prefixes(names: Collection[str], config: Config) -> list[str]:
    """The prefixes under which `names` hold the config's model. A bare model has the prefix "".

    A prefix gains a point for each of the class's roots below it, and loses a point for any other
    word there. All prefixes with the most points are returned, and none if no prefix has a point.
    """
    if not (roots := roots_of(config)):
        return []
    words_below: dict[str, set[str]] = {}
    for words in (name.split(".") for name in names):
        for depth, word in enumerate(words[: _DEEPEST + 1]):
            words_below.setdefault("".join(f"{each}." for each in words[:depth]), set()).add(word)
    points = {
        prefix: len(words & roots) - len(words - roots) for prefix, words in words_below.items()
    }
    best = max(points.values(), default=0)
    found = sorted(prefix for prefix, count in points.items() if count == best > 0)
    # One root at the top may be a wrapper's attribute by chance, but two roots are the model's own.
    is_bare = len(words_below.get("", set()) & roots) > 1
    return [""] if is_bare or "" in found else found


def has_old_names(names: Collection[str]) -> bool:
    """Whether attention has its old names, which diffusers converts only in a model of one file."""
    return any(map(_OLD_ATTENTION.search, names))
