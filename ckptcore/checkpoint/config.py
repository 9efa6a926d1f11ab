"""A model's config.json as plain data, and the lookup of nested keys in it."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

ABSENT: Any = object()  # a default for `lookup` that tells a missing key from a null


def lookup(config: Config, key: str, default: Any = None) -> Any:
    """The value of a key such as `text_config.hidden_size`."""
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, Mapping) or part not in value:
            return default
        value = value[part]
    return value
