"""Small helpers for tensor names."""

import re

# The number of a layer or an expert, and not the number in a name such as `w13` or `w2`.
INDEX = re.compile(r"\b[0-9]+\b")
_NUMBER = re.compile(r"\{\w+\}|[0-9]+")


def natural_key(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `layers.2` before `layers.10`."""
    runs = re.split(r"([0-9]+)", name)
    return [(len(run) if position % 2 else 0, run) for position, run in enumerate(runs)]


def skeleton(name: str) -> str:
    """The name with `#` for each number or `{hole}`, so that all layers have the same one."""
    return _NUMBER.sub("#", name)
