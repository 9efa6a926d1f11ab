"""What an export's config.json must say, and what it says about the weights."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ckptcore.boxes import Shape
from ckptcore.errors import IncompleteError, SourceError, some
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import files_of

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(
    r"((model|transformer|backbone|gpt_neox|bert\.embeddings|roberta\.embeddings)\.)?((language_model|decoder)\.)?"
    r"(embed_tokens|embed_in|wte|word_embeddings|embeddings|shared)\.weight"
)
_LAYER = re.compile(r"(?:model\.)?layers\.([0-9]{1,9})\.(.+)")

# Families whose layers are known to be Llama's. Others reuse the names with other shapes.
_DENSE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "granite", "olmo2", "smollm3"}
_SPARSE = {"mixtral", "qwen2_moe", "qwen3_moe", "olmoe"}
# These have rotary settings per layer type, and take the older keys as the full layers'.
_FLAT_IN_VERSION_4 = {"gemma3_text", "gemma3n_text", "olmo3"}
# transformers 4 left the key out of config.json where it was true.
_TIED_BY_DEFAULT = {
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "bloom",
    "opt",
    "cohere",
    "starcoder2",
    "smollm3",
}
_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_OWN_HEAD_DIM = {"qwen3", "gemma", "gemma2"}  # their default is not hidden_size / heads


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
    if result.get("model_type") in _TIED_BY_DEFAULT:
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


def tied_embedding(config: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """The name of the embedding, if the config ties the head to it."""
    text = config.get("text_config") or {}
    if config.get("tie_word_embeddings", text.get("tie_word_embeddings")) is not True:
        return None
    if config.get("scale_decoder_outputs") is False:  # how transformers 5 marks an untied T5
        return None
    found = [name for name in names if _EMBEDDING.fullmatch(name)]
    return "shared.weight" if "shared.weight" in found else found[0] if len(found) == 1 else None


def untied(tensors: Mapping[str, Node], config: Mapping[str, Any] | None) -> dict[str, Node]:
    """With a tied head under its own name too, as some formats store it and others do not."""
    embedding = _has_head(config or {}) is not False and tied_embedding(config or {}, tensors)
    return {**tensors, HEAD: tensors.get(HEAD, tensors[embedding])} if embedding else dict(tensors)


def _has_head(config: Mapping[str, Any]) -> bool | None:
    names = config.get("architectures")
    return any(name.endswith(_WITH_HEAD) for name in names) if names else None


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
    if _has_head(config) and not config.get("tie_word_embeddings"):
        needed.append(HEAD)
    if missing := [name for name in needed if name not in present]:
        raise IncompleteError(
            f"config.json calls for {some(missing, 4)}, which the checkpoint lacks, and "
            "transformers would make them random. A rank's file is missing, or the config is "
            "another model's. If the names have a prefix, give it to --select. To export a "
            "part on purpose, name it with --include."
        )
    return []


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
        _EMBEDDING.fullmatch(name) and "decoder_vocab_size" not in config and actual < (vocabulary,)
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
