"""Edits that a config needs for the export: its dtype, its labels, and both majors' keys."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.models.config import version_4
from ckptcore.tensors.node import Node

DTYPE_KEYS = ("dtype", "torch_dtype")


def is_inner_config(key: str, value: Any) -> bool:
    """Whether `value` is the config of a model inside this one."""
    return isinstance(value, dict) and ("model_type" in value or key == "text_config")


def is_of_diffusers(config: Config) -> bool:
    """A few of diffusers' classes have a setting called `model_type`, as transformers' all do."""
    is_saved_by_diffusers = "_diffusers_version" in config and "architectures" not in config
    return "_class_name" in config and (is_saved_by_diffusers or "model_type" not in config)


def restate(config: Config) -> dict[str, Any]:
    """`config` with the keys that transformers 4 needs, and without a wrapper's class prefix."""
    if is_of_diffusers(config):
        return {**config, "_class_name": str(config["_class_name"]).removeprefix("FSDP")}
    result = {k: restate(v) if is_inner_config(k, v) else v for k, v in config.items()}
    if names := result.get("architectures"):
        result["architectures"] = [name.removeprefix("FSDP") for name in names]
    return result | version_4.keys_for(result)


def with_dtype(config: Config, tensors: Iterable[Node]) -> dict[str, Any]:
    """`config` with the dtype that most of the tensors' bytes have."""
    sizes: Counter[str] = Counter()
    for node in tensors:
        if node.dtype.floating and node.dtype.size > 1:
            sizes[node.dtype.name] += node.nbytes
    if not (sizes and config) or is_of_diffusers(config):  # diffusers' configs have no dtype
        return dict(config)
    stated = dict.fromkeys(DTYPE_KEYS, max(sorted(sizes), key=sizes.__getitem__))
    return _replace_dtype(config, stated) | stated


def _replace_dtype(config: Config, stated: dict[str, str]) -> dict[str, Any]:
    result = {
        k: _replace_dtype(v, stated) if is_inner_config(k, v) else v for k, v in config.items()
    }
    return result | stated if result.keys() & stated.keys() else result


def label_count(config: Config) -> Any:
    return len(config.get("id2label") or ()) or config.get("num_labels", 2)


def with_labels(config: Config, count: int) -> dict[str, Any]:
    """`config` with `count` labels. The labels' names are kept if there are that many."""
    names = config.get("id2label") or {}
    result = dict(config) | ({"num_labels": count} if "num_labels" in config else {})
    if len(names) != count:
        result["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        result["label2id"] = {f"LABEL_{number}": number for number in range(count)}
    return result


def without_quantization(config: Config) -> dict[str, Any]:
    return {
        key: without_quantization(value) if is_inner_config(key, value) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def with_value(config: Config, path: str, value: Any) -> dict[str, Any]:
    """`config` with a value under a key such as `text_config.vocab_size`."""
    key, _, rest = path.partition(".")
    return {**config, key: with_value(config.get(key) or {}, rest, value) if rest else value}
