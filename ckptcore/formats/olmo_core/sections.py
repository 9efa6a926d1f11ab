"""Walks OLMo-core's config of a model, and says which settings no OLMo 2 or OLMo 3 can have.

The keys are those of OLMo-core 3.0. A saved config leaves out the keys whose value is None.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptcore.errors import expect

Section = dict[str, Any]

_MOST_LAYERS = 10_000
_OFF = (None, False)
_ONE = (None, 1)


class Keys(NamedTuple):
    """The known keys of one kind of section.

    Attributes:
        only: The keys that transformers has no setting for, each with the values that it computes.
        free: The keys that config.json gets, or that do not change what the model computes.
    """

    only: dict[str, tuple[Any, ...]]
    free: str


_MODEL = Keys(
    {"name": (None, "default"), "embedding_norm": (None,), "embed_scale": _ONE},
    "d_model vocab_size n_layers block block_pattern block_overrides lm_head tie_word_embeddings "
    "init_method init_seed init_std embedding_init_std freeze_params",
)
_HEAD = Keys({"name": (None, "default"), "bias": (False,)}, "layer_norm loss_implementation")
_BLOCK = Keys(
    {
        "name": ("reordered_norm",),
        "feed_forward_moe": (None,),
        "attention_residual_alpha": _ONE,
        "feed_forward_residual_alpha": _ONE,
    },
    "sequence_mixer attention layer_norm feed_forward dropout",
)
_ATTENTION = Keys(
    {
        "type": (None, "attention"),
        "name": (None, "default"),
        "gate": (None,),
        "clip_qkv": (None,),
        "use_head_qk_norm": _OFF,
        "qk_norm_per_head_gains": _OFF,
        "scalable_softmax": _OFF,
        "attention_sinks": _OFF,
    },
    "n_heads n_kv_heads head_dim bias rope qk_norm sliding_window dropout use_flash backend "
    "use_recompute_qkv_prep mxfp8_save_qkv_for_backward",
)
_WINDOW = Keys({}, "pattern force_full_attention_on_first_layer force_full_attention_on_last_layer")
_ROPE = Keys(
    {"name": (None, "default"), "no_global_rope": _OFF, "partial_rotary_factor": _ONE},
    "theta scaling full_precision",
)
_SCALING = Keys(
    {"_CLASS_": ("olmo_core.nn.rope.YaRNRoPEScalingConfig",)},
    "factor beta_fast beta_slow old_context_len",
)
_FEED_FORWARD = Keys(
    {"name": (None, "default"), "bias": (False,), "activation": (None, "silu", "gelu_tanh")},
    "hidden_size",
)
_NORM = Keys(
    {
        "name": ("rms", "fused_rms", "cute_rms", "qwen_rms", "nemotron_rms"),
        "bias": (False,),
        "elementwise_affine": (None, True),
    },
    "eps full_precision",
)


def blocks_of(model: Section) -> list[Section]:
    """The config of each layer."""
    if (count := model["n_layers"]) not in range(1, _MOST_LAYERS):
        raise ValueError(f"n_layers is {count}")
    if pattern := model.get("block_pattern"):
        return [model["block"][pattern[layer % len(pattern)]] for layer in range(count)]
    overrides: dict[str, Section] = model.get("block_overrides") or {}
    return [overrides.get(str(layer)) or model["block"] for layer in range(count)]


def attention_of(block: Section) -> Section:
    """Older releases have only attention, under its own name."""
    return expect(block.get("sequence_mixer") or block["attention"], dict)


def unsupported_settings(model: Section) -> list[str]:
    """Each setting that transformers' OLMo 2 and OLMo 3 do not compute, with its value."""
    found = []
    for path, section, keys in _sections(model):
        if section is None:
            found.append(f"no {path}")
            continue
        wrong = (key for key, values in keys.only.items() if section.get(key) not in values)
        found += [_describe(f"{path}.{key}", section.get(key)) for key in wrong]
    return list(dict.fromkeys(found))


def unknown_settings(model: Section) -> list[str]:
    """The keys that are turned on, and that OLMo-core 3.0 does not have."""
    found = (
        f"{path}.{key}"
        for path, section, keys in _sections(model)
        for key, value in (section or {}).items()
        if value and key not in ("_CLASS_", "dtype", *keys.only, *keys.free.split())
    )
    return list(dict.fromkeys(found))


def _describe(path: str, value: Any) -> str:
    if value is None:
        return f"the default {path}"
    return path if isinstance(value, dict) else f"{path}={value}"


def _sections(model: Section) -> Iterator[tuple[str, Section | None, Keys]]:
    """Each section with its path. It is None if the model lacks a part that OLMo 2 has."""
    yield "model", model, _MODEL
    yield "lm_head", model["lm_head"], _HEAD
    yield "lm_head.layer_norm", model["lm_head"].get("layer_norm"), _NORM
    for block in blocks_of(model):
        attention = attention_of(block)
        yield "block", block, _BLOCK
        yield "block.layer_norm", block.get("layer_norm"), _NORM
        yield "feed_forward", block.get("feed_forward"), _FEED_FORWARD
        yield "attention", attention, _ATTENTION
        yield "attention.qk_norm", attention.get("qk_norm"), _NORM
        yield "attention.rope", attention.get("rope"), _ROPE
        if window := attention.get("sliding_window"):
            yield "attention.sliding_window", window, _WINDOW
        if scaling := (attention.get("rope") or {}).get("scaling"):
            yield "attention.rope.scaling", scaling, _SCALING
