"""Refuses a config that transformers would reject, or that would fail in the forward pass."""

import json
from collections.abc import Iterator
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.errors import CkptError, SourceError, suggestion
from ckptcore.models.architecture import Architecture
from ckptcore.models.config.keys import Types, activations, keys_of, rope_types, type_of
from ckptcore.models.config.restate import is_inner_config
from ckptcore.models.config.values import describe

_NUMBER: Types = frozenset({"float"})
_WHOLE: Types = frozenset({"int"})
ROPE_KEYS: dict[str, Types] = {
    **dict.fromkeys(("rope_type", "type"), frozenset({"text"})),
    **dict.fromkeys(("rope_theta", "factor", "partial_rotary_factor", "attention_factor"), _NUMBER),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"), _NUMBER),
    **dict.fromkeys(("mscale", "mscale_all_dim"), _NUMBER),
    **dict.fromkeys(("short_factor", "long_factor", "mrope_section"), frozenset({"list"})),
    "original_max_position_embeddings": _WHOLE,
    "truncate": frozenset({"bool"}),
}
_ROPE_NEEDS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
_STRUCTURE = {
    "model_type": (str, "text"),
    "architectures": (list, "a list of class names"),
    "tie_word_embeddings": (bool, "true or false"),
    "text_config": (dict, "keys with values"),
    "id2label": (dict, "keys with values"),
}

Fault = tuple[str, str]  # a key, and what is wrong with its value


def check_structure(config: Config, origin: str, error: type[CkptError] = SourceError) -> None:
    """Check the few keys that ckptflow itself reads of every config."""
    for key, (kind, words) in _STRUCTURE.items():
        value = config.get(key)
        items = value if isinstance(value, list) else ()
        if not isinstance(value, kind | None) or not all(isinstance(item, str) for item in items):
            raise error(f"{origin} must give {key} as {words}, not {value!r}.")
    for key, value in config.items():
        if is_inner_config(key, value):
            check_structure(value, origin, error)


def check_values(architecture: Architecture) -> None:
    """Check the config of a model that transformers' own code runs."""
    if architecture.is_custom:
        return
    config = architecture.config
    holders = {"": config} | {f"{k}.": v for k, v in config.items() if is_inner_config(k, v)}
    for prefix, holder in holders.items():
        faults = [*_layer_faults(holder), *_routing_faults(holder)]
        if architecture.family:  # any other class is built by transformers, which finds these
            faults = [
                *_type_faults(holder),
                *faults,
                *_activation_faults(holder),
                # A vision tower has rotary types of its own.
                *(() if prefix == "vision_config." else _rope_faults(holder)),
            ]
        for key, fault in (*faults, *_token_faults(holder, has_family=bool(architecture.family))):
            raise SourceError(
                f"config.json has {prefix}{key} as {json.dumps(holder.get(key))[:200]}, {fault}",
                f"Give the value that the model was trained with: --set {prefix}{key}=VALUE.",
            )


def _fits(value: Any, types: Types) -> bool:
    kind = type_of(value)
    return not types or kind in types or (kind == "int" and "float" in types)


def _type_faults(config: Config) -> Iterator[Fault]:
    known = (keys_of(config) or {}) | {
        "rope_theta": _NUMBER,
        "rope_scaling": frozenset({"table", "null"}),
    }
    for key, types in known.items():
        if key in config and not _fits(config[key], types):
            yield key, f"and transformers takes only {describe(types)}."


def _activation_faults(config: Config) -> Iterator[Fault]:
    for key in ("hidden_act", "hidden_activation"):
        if isinstance(name := config.get(key), str) and name not in activations():
            yield key, f"which is no activation of transformers.{suggestion(name, activations())}"


def _rope_faults(config: Config) -> Iterator[Fault]:
    for key in ("rope_parameters", "rope_scaling"):
        stated = config.get(key)
        if isinstance(stated, dict):
            per_layer_type = [each for each in stated.values() if isinstance(each, dict)]
            for rope in per_layer_type or [stated]:
                yield from ((key, fault) for fault in _faults_in_rope(rope, config))


def _faults_in_rope(rope: Config, config: Config) -> Iterator[str]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    is_older_name = config.get("model_type") == "phi3" and kind in ("su", "yarn")
    kind = "longrope" if is_older_name else kind
    if kind not in rope_types():
        yield f"and {kind} is no rotary type of transformers."
        return
    for key in _ROPE_NEEDS.get(kind, ()):
        if rope.get(key) is None:
            yield f"which lacks the {key} that {kind} needs."
    for key, types in ROPE_KEYS.items():
        if rope.get(key) is not None and not _fits(rope[key], types):
            yield f"whose {key} must be {describe(types)}."
    if isinstance(base := rope.get("rope_theta"), int | float) and base <= 0:
        yield "whose rope_theta must be above 0."


def _layer_faults(config: Config) -> Iterator[Fault]:
    types, layers = config.get("layer_types"), config.get("num_hidden_layers")
    if isinstance(types, list) and type(layers) is int and len(types) != layers:
        yield "layer_types", f"which is {len(types)} layer_types for {layers} layers."


def _whole(config: Config, *keys: str) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)


def _routing_faults(config: Config) -> Iterator[Fault]:
    experts = _whole(config, "n_routed_experts", "num_local_experts", "num_experts")
    chosen, groups = _whole(config, "num_experts_per_tok"), _whole(config, "n_group")
    if experts > 1 and chosen > experts:
        yield "num_experts_per_tok", f"but the model has only {experts} experts."
    if experts > 1 and groups > 1 and experts % groups:
        yield "n_group", f"which does not divide the {experts} experts."
    if experts > 1 and groups and _whole(config, "topk_group") > groups:
        yield "topk_group", f"but n_group is only {groups}."


def _token_faults(config: Config, has_family: bool) -> Iterator[Fault]:
    """Without a family, `vocab_size` may count something other than the tokenizer's tokens."""
    if not (has_family and (size := _whole(config, "vocab_size"))):
        return
    for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        ids = config.get(key)
        if any(
            type(i) is int and not -size <= i < size
            for i in (ids if isinstance(ids, list) else [ids])
        ):
            yield key, f"but the vocabulary has only {size} tokens."
