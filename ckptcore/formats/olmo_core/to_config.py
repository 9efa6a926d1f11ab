"""Says under transformers' keys what OLMo-core's config says of an OLMo 2 or an OLMo 3.

OLMo 3 is OLMo 2 with a sliding window in some layers, and only its other layers scale the rotary
embedding. OLMo-core configures each layer by itself, so the layers must agree where transformers
has one value for all of them.
"""

from collections.abc import Iterable
from typing import Any

from ckptcore.checkpoint.config import lookup
from ckptcore.errors import Unsupported, some
from ckptcore.formats.olmo_core.sections import (
    Section,
    attention_of,
    blocks_of,
    unsupported_settings,
)
from ckptcore.models.evidence import layer_types

SLIDING, FULL = "sliding_attention", "full_attention"

_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}
_NO_WINDOW = -1
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_LENGTHS = ("train_module.max_sequence_length", "dataset.sequence_length")


def trained_settings(model: Section) -> dict[str, Any]:
    """The keys that decide what the model computes, spelled as `settings_of` spells them."""
    if unsupported := unsupported_settings(model):
        raise Unsupported(
            f"OLMo-core's names are translated for OLMo 2 and OLMo 3, and this model has "
            f"{some(unsupported)}"
        )
    blocks = blocks_of(model)
    layers = [_layer_settings(block, model["d_model"]) for block in blocks]
    norms = [model["lm_head"]["layer_norm"]]
    norms += [n for block in blocks for n in (block["layer_norm"], attention_of(block)["qk_norm"])]
    return {
        "vocab_size": model["vocab_size"],
        "hidden_size": model["d_model"],
        "num_hidden_layers": len(blocks),
        "tie_word_embeddings": model.get("tie_word_embeddings", False),
        "rms_norm_eps": _one("rms_norm_eps", (norm.get("eps", 1e-5) for norm in norms)),
        **{key: _one(key, (layer[key] for layer in layers)) for key in layers[0]},
        **_position_settings([attention_of(block) for block in blocks]),
    }


def to_config(experiment: Section) -> dict[str, Any]:
    config = trained_settings(experiment["model"])
    plain = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    rope = plain | (config.pop("rope_scaling") or {})
    if SLIDING in config["layer_types"]:
        config |= {"model_type": "olmo3", "architectures": ["Olmo3ForCausalLM"]}
        config["rope_parameters"] = {SLIDING: plain, FULL: rope}
    else:
        config |= {"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"]}
        config["rope_parameters"] = rope
        del config["layer_types"]
    if config["head_dim"] * config["num_attention_heads"] == config["hidden_size"]:
        del config["head_dim"]
    if length := next(filter(None, (lookup(experiment, key) for key in _LENGTHS)), None):
        config["max_position_embeddings"] = length
    # An id that is left out would get transformers' default, which is of another tokenizer.
    return config | {key: lookup(experiment, f"dataset.tokenizer.{key}") for key in _TOKEN_IDS}


def _layer_settings(block: Section, hidden_size: int) -> dict[str, Any]:
    attention, feed_forward = attention_of(block), block["feed_forward"]
    heads = attention["n_heads"]
    return {
        "intermediate_size": feed_forward["hidden_size"],
        "hidden_act": _ACTIVATIONS[feed_forward.get("activation", "silu")],
        "num_attention_heads": heads,
        "num_key_value_heads": attention.get("n_kv_heads") or heads,
        "head_dim": attention.get("head_dim") or hidden_size // heads,
        "attention_bias": attention.get("bias", True),
        "rope_theta": float(attention["rope"]["theta"]),
    }


def _position_settings(attentions: list[Section]) -> dict[str, Any]:
    """The sliding window, the layers that have it, and the scaling of the other layers."""
    windows = [_window(each, layer, len(attentions)) for layer, each in enumerate(attentions)]
    kinds = layer_types(window != _NO_WINDOW for window in windows)
    scalings: dict[str, list[Any]] = {FULL: [], SLIDING: []}
    for kind, attention in zip(kinds, attentions, strict=True):
        scalings[kind].append(_scaling(attention["rope"]))
    if any(scalings[SLIDING]):
        raise Unsupported("its sliding layers scale the rotary embedding, and OLMo 3's do not")
    settings = {
        "layer_types": kinds,
        "rope_scaling": _one("rope_scaling", scalings[FULL] or [None]),
    }
    if sizes := [window for window in windows if window != _NO_WINDOW]:
        settings["sliding_window"] = _one("sliding_window", sizes)
    return settings


def _window(attention: Section, layer: int, layers: int) -> int:
    if not (window := attention.get("sliding_window")):
        return _NO_WINDOW
    skips_first = window.get("force_full_attention_on_first_layer", True)
    skips_last = window.get("force_full_attention_on_last_layer", True)
    if (skips_first and layer == 0) or (skips_last and layer == layers - 1):
        return _NO_WINDOW
    size = window["pattern"][(layer - skips_first) % len(window["pattern"])]
    if type(size) is not int:
        raise Unsupported("the pattern of its sliding window is not a list of sizes")
    return size


def _scaling(rope: Section) -> dict[str, Any] | None:
    if not (yarn := rope.get("scaling")):
        return None
    return {
        "rope_type": "yarn",
        "factor": float(yarn["factor"]),
        "beta_fast": float(yarn["beta_fast"]),
        "beta_slow": float(yarn["beta_slow"]),
        "original_max_position_embeddings": yarn["old_context_len"],
    }


def _one(key: str, values: Iterable[Any]) -> Any:
    first, *others = values
    if any(other != first for other in others):
        raise Unsupported(f"its layers differ in {key}, of which transformers has only one")
    return first
