"""Holds the weights against what config.json says of them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ckptcore.architectures.tying import EMBEDDING, HEAD, has_head
from ckptcore.errors import IncompleteError, SourceError, some
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import files_of

_LAYER = re.compile(r"(?:model\.)?layers\.([0-9]{1,9})\.(.+)")

# Families whose layers are known to be Llama's. Others reuse the names with other shapes.
_DENSE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "granite", "olmo2", "smollm3"}
_SPARSE = {"mixtral", "qwen2_moe", "qwen3_moe", "olmoe"}
_OWN_HEAD_DIM = {"qwen3", "gemma", "gemma2"}  # their default is not hidden_size / heads
# A model's body lies under the name of its family, or else under these.
_BASE_PREFIXES = {
    **dict.fromkeys(("gpt2", "gptj", "gpt_neo", "gpt_bigcode", "bloom", "falcon"), "transformer"),
    **dict.fromkeys(("xlm-roberta", "camembert"), "roberta"),
    "deberta-v2": "deberta",
}


def knows_shapes(config: Mapping[str, Any] | None) -> bool:
    return bool(_layer_shapes(config or {}))


def check_shapes(config: Mapping[str, Any], tensors: Mapping[str, Node]) -> None:
    """A lost last rank leaves no hole, only a smaller tensor. The config is what reveals it."""
    packed = "quantization_config" in config
    layer = _layer_shapes(config)
    for name, node in tensors.items():
        match = _LAYER.fullmatch(name)
        expected = layer.get(match[2]) if match else _outer_shape(config, name, node.shape)
        if expected and expected != node.shape and (node.dtype.floating or not packed):
            raise SourceError(
                f"Tensor {name} is {list(node.shape)} in {some(files_of(node), 3)}, but "
                f"config.json makes it {list(expected)}. A rank's file is missing, or the config "
                "is another model's (see --assets)."
            )


def check_complete(config: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Refuse a model that transformers would fill up with random weights. Returns warnings."""
    required, count = _layer_shapes(config), config.get("num_hidden_layers")
    if not isinstance(count, int):
        return []
    present = {name.removeprefix("model.") for name in names}
    layers = {int(match[1]) for name in present if (match := _LAYER.fullmatch(name))}
    if not required or "quantization_config" in config:
        is_short = 0 < len(layers) < count
        return [f"The weights have {len(layers)} of config.json's {count} layers."] * is_short
    if not layers:
        return [f"The names are not those of a {config['model_type']}, so it will not load as one."]
    if max(layers) >= count:
        raise SourceError(
            f"The weights have layer {max(layers)}, but config.json has only {count} layers. "
            "The config is another model's (see --assets)."
        )
    needed = ["embed_tokens.weight", "norm.weight"]
    needed += [f"layers.{i}.{n}" for i in range(min(count, max(layers) + 2)) for n in required]
    if config.get("tie_word_embeddings") is True and HEAD in present:
        needed.remove("embed_tokens.weight")
    if has_head(config) and not config.get("tie_word_embeddings"):
        needed.append(HEAD)
    if missing := [name for name in needed if name not in present]:
        raise IncompleteError(
            f"config.json calls for {some(missing, 4)}, which the checkpoint lacks, and "
            "transformers would make them random. A rank's file is missing, or the config is "
            "another model's. If the names have a prefix, give it to --select. To export a "
            "part on purpose, name it with --include."
        )
    return []


def check_unwrapped(config: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Warn of a wrapper's attribute, such as Lightning's `model.`, before a family's own prefix."""
    own = _BASE_PREFIXES.get(family := str(config.get("model_type")), family)
    paths = [name.split(".") for name in names]
    if any(path[0] == own for path in paths):
        return []
    wrappers = sorted({path[0] for path in paths if path[1:2] == [own]})
    return [
        f"The names begin with {wrapper}.{own}., and from_pretrained may not find them. If "
        f"{wrapper} is a wrapper's attribute, pass --rename '^{re.escape(wrapper)}\\.='."
        for wrapper in wrappers[:1]
    ]


def _outer_shape(config: Mapping[str, Any], name: str, actual: Shape) -> Shape | None:
    vocabulary, hidden = config.get("vocab_size"), config.get("hidden_size")
    known = config.get("model_type") in _DENSE | _SPARSE and isinstance(hidden, int)
    if name == "model.norm.weight" and known:
        return (config["hidden_size"],)
    if not isinstance(vocabulary, int) or (len(actual) != 2 and not known):
        return None
    if known and name in (HEAD, "model.embed_tokens.weight"):
        return (vocabulary, config["hidden_size"])
    # Other families may add rows to the vocabulary, but none has fewer.
    is_short = (
        EMBEDDING.fullmatch(name) and "decoder_vocab_size" not in config and actual < (vocabulary,)
    )
    return (vocabulary, *actual[1:]) if is_short else None


def _layer_shapes(config: Mapping[str, Any]) -> dict[str, Shape]:
    """The weights that every layer has."""
    family = config.get("model_type")
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if family not in _DENSE | _SPARSE or not isinstance(hidden, int) or not isinstance(heads, int):
        return {}
    shapes: dict[str, Shape] = {"post_attention_layernorm.weight": (hidden,)}
    if family != "olmo2":
        shapes["input_layernorm.weight"] = (hidden,)
    if size := config.get("head_dim") or (family not in _OWN_HEAD_DIM and hidden // heads):
        shapes["self_attn.q_proj.weight"] = (heads * size, hidden)
        shapes["self_attn.o_proj.weight"] = (hidden, heads * size)
        if kv := config.get("num_key_value_heads") or (family == "llama" and heads):
            shapes["self_attn.k_proj.weight"] = (kv * size, hidden)
            shapes["self_attn.v_proj.weight"] = (kv * size, hidden)
    if family in _DENSE and isinstance(ffn := config.get("intermediate_size"), int):
        shapes["mlp.gate_proj.weight"] = shapes["mlp.up_proj.weight"] = (ffn, hidden)
        shapes["mlp.down_proj.weight"] = (hidden, ffn)
    return shapes


def check_types(config: Mapping[str, Any], url: str) -> None:
    """A count typed as text would pass every check here, and fail in transformers."""
    counts = ("hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads")
    if config.get("model_type") in _DENSE | _SPARSE:
        for key in (*counts, "num_key_value_heads", "head_dim", "intermediate_size"):
            if (value := config.get(key)) is not None and (type(value) is not int or value < 1):
                raise SourceError(f"{url} must give {key} as a whole number, not {value!r}.")
    if not isinstance(tied := config.get("tie_word_embeddings"), bool | None):
        raise SourceError(f"{url} must give tie_word_embeddings as true or false, not {tied!r}.")
