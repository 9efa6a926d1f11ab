"""The keys that transformers 4 needs in a config.json that 5 wrote."""

from functools import cache
from typing import Any

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.models.data import FOLDER, Data, read_toml

ROTARY_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_local_base_freq")


class _Facts(Data):
    flat: tuple[str, ...]
    scaled_by_default: tuple[str, ...]
    aliases: dict[str, dict[str, str]]


@cache
def _facts() -> _Facts:
    return _Facts.model_validate(read_toml(FOLDER / "version_4.toml"))


def spellings(config: Config, key: str) -> tuple[str, ...]:
    """The keys that mean `key` in this model's config. The last is that of transformers 5."""
    pairs = ((old, new) for old, new in aliases(config).items() if "." not in new)
    return next((pair for pair in pairs if key in pair), (key,))


def keys_for(config: Config) -> dict[str, Any]:
    """The keys to add to `config`, with their values."""
    rotary = rotary_keys(config)
    aliased = {old: lookup({**config, **rotary}, new) for old, new in aliases(config).items()}
    return rotary | {key: value for key, value in aliased.items() if value is not None}


def aliases(config: Config) -> dict[str, str]:
    """Each key of transformers 4 that this model type has, with the key that has its value."""
    return _facts().aliases.get(str(config.get("model_type")), {})


def rotary_keys(config: Config) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and would use its default base in silence."""
    rope, keys = config.get("rope_parameters"), {}
    if isinstance(rope, dict) and config.get("model_type") in _facts().flat:
        if local := lookup(rope, "sliding_attention.rope_theta"):
            keys["rope_local_base_freq"] = local
        rope = rope.get("full_attention", rope)
    if not isinstance(rope, dict):
        return keys
    flat = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        keys["rope_scaling"] = {key: value for key, value in rope.items() if key not in flat}
    elif config.get("model_type") in _facts().scaled_by_default:
        keys["rope_scaling"] = config.get("rope_scaling")
    return {**keys, **flat}
