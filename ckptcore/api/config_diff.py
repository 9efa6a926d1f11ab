"""The settings in which two configs differ."""

from collections.abc import Iterator
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.models.config.restate import restate

# These say who saved a config, or repeat another key.
_IGNORED = ("transformers_version", "_name_or_path", "_diffusers_version", "torch_dtype")


def compare_configs(a: Config, b: Config) -> dict[str, list[Any]]:
    """Both values by dotted key. A key that one side lacks has null there."""
    if not (a and b) or ("peft_type" in a) != ("peft_type" in b):
        return {}
    left, right = (dict(_flatten(restate(config))) for config in (a, b))
    pairs = {key: [left.get(key), right.get(key)] for key in sorted(left.keys() | right.keys())}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _flatten(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif key not in _IGNORED:
            yield f"{prefix}{key}", value
