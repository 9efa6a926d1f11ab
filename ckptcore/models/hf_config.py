"""config.json: checked once when it is read, and restated for the export."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.errors import CkptError, SourceError
from ckptcore.job import overrides
from ckptcore.models import stored_head, version_4
from ckptcore.tensors.node import Node

_TYPES = {
    "model_type": (str, "text"),
    "architectures": (list, "a list of class names"),
    "tie_word_embeddings": (bool, "true or false"),
    "text_config": (dict, "keys with values"),
    "id2label": (dict, "keys with values"),
}


def check_types(config: Config, origin: str, error: type[CkptError] = SourceError) -> None:
    """Of the keys that every model's config is read for. A family checks its sizes."""
    for key, (kind, words) in _TYPES.items():
        value = config.get(key)
        items = value if isinstance(value, list) else ()
        if not isinstance(value, kind | None) or not all(isinstance(item, str) for item in items):
            raise error(f"{origin} must give {key} as {words}, not {value!r}.")
    for key, value in config.items():
        if _is_sub_config(key, value):
            check_types(value, origin, error)


def overridden(config: Config, settings: Iterable[str]) -> dict[str, Any]:
    """With each `KEY=VALUE` of --set. A key such as `text_config.vocab_size` goes inside."""
    result = copy.deepcopy(dict(config))
    for path, value in map(overrides.split, settings):
        *outer, key = path.split(".")
        holder = result
        for part in outer:
            if not isinstance(holder.get(part), dict):
                holder[part] = {}
            holder = holder[part]
        keys = version_4.spellings(holder, key)
        if keys[-1] in version_4.ROTARY_KEYS and version_4.rotary_keys(holder):
            holder |= version_4.keys_for(holder)
            del holder["rope_parameters"]  # it would win, and both majors read the older keys
        is_one_class = key == "architectures" and isinstance(value, str)
        holder |= dict.fromkeys(keys, [value] if is_one_class else value)
        if key == "num_labels" and type(value) is int and 0 < value < 2**20:
            holder |= with_labels(holder, value)
    return result


def label_count(config: Config) -> Any:
    return len(config.get("id2label") or ()) or config.get("num_labels", 2)


def with_labels(config: Config, count: int) -> dict[str, Any]:
    """With `count` labels, whose names are kept if there are so many."""
    names = config.get("id2label") or {}
    result = dict(config) | ({"num_labels": count} if "num_labels" in config else {})
    if len(names) != count:
        result["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        result["label2id"] = {f"LABEL_{number}": number for number in range(count)}
    return result


def without_quantization(config: Config) -> dict[str, Any]:
    return {
        key: without_quantization(value) if _is_sub_config(key, value) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def is_of_diffusers(config: Config | None) -> bool:
    return bool(config and "_class_name" in config and "model_type" not in config)


def for_export(config: Config, tensors: Iterable[Node]) -> dict[str, Any]:
    """`config` with the exported dtype, plain class names, and the keys of both majors."""
    if is_of_diffusers(config):  # whose configs have no dtype
        return {**config, "_class_name": str(config["_class_name"]).removeprefix("FSDP")}
    sizes: Counter[str] = Counter()
    for node in tensors:
        if node.dtype.floating and node.dtype.size > 1:
            sizes[node.dtype.name] += node.nbytes
    result = _restated(config, max(sorted(sizes), key=sizes.__getitem__, default=None), top=True)
    if names := result.get("architectures"):
        result["architectures"] = [name.removeprefix("FSDP") for name in names]
    return result


def _restated(config: Config, dtype: str | None, top: bool) -> dict[str, Any]:
    result = {
        key: _restated(value, dtype, top=False) if _is_sub_config(key, value) else value
        for key, value in config.items()
    }
    if dtype and (top or result.keys() & {"dtype", "torch_dtype"}):
        result["dtype"] = result["torch_dtype"] = dtype
    if result.get("model_type") in stored_head.facts().tied_by_default:
        result.setdefault("tie_word_embeddings", True)
    return result | version_4.keys_for(result)


def _is_sub_config(key: str, value: Any) -> bool:
    return isinstance(value, dict) and ("model_type" in value or key == "text_config")
