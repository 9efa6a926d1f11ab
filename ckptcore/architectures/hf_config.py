"""What an export's config.json must say."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ckptcore.architectures.tying import TIED_BY_DEFAULT
from ckptcore.tensors.node import Node

# These have rotary settings per layer type, and take the older keys as the full layers'.
_FLAT_IN_VERSION_4 = {"gemma3_text", "gemma3n_text", "olmo3"}


def for_export(config: Mapping[str, Any], tensors: Iterable[Node]) -> dict[str, Any]:
    """`config` with the exported dtype, plain class names, and rotary keys for both majors."""
    sizes: Counter[str] = Counter()
    for node in tensors:
        if node.dtype.floating and node.dtype.size > 1:
            sizes[node.dtype.name] += node.nbytes
    result = _restated(config, max(sorted(sizes), key=sizes.__getitem__, default=None), top=True)
    if names := result.get("architectures"):
        result["architectures"] = [name.removeprefix("FSDP") for name in names]
    return result


def _restated(config: Mapping[str, Any], dtype: str | None, top: bool) -> dict[str, Any]:
    result = {
        key: _restated(value, dtype, top=False) if _is_sub_config(key, value) else value
        for key, value in config.items()
    }
    if dtype and (top or result.keys() & {"dtype", "torch_dtype"}):
        result["dtype"] = result["torch_dtype"] = dtype
    if result.get("model_type") in TIED_BY_DEFAULT:
        result.setdefault("tie_word_embeddings", True)
    rope = result.get("rope_parameters")
    if isinstance(rope, dict) and result.get("model_type") in _FLAT_IN_VERSION_4:
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        result |= {"rope_local_base_freq": local} if local else {}
        rope = rope.get("full_attention", rope)
    return result | _older_rotary_keys(rope)


def _is_sub_config(key: str, value: Any) -> bool:
    return isinstance(value, dict) and ("model_type" in value or key == "text_config")


def _older_rotary_keys(rope: Any) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and would use its default base in silence."""
    if not isinstance(rope, dict):
        return {}
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        keys["rope_scaling"] = {key: value for key, value in rope.items() if key not in keys}
    return keys
