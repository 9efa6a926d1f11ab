"""Llama as Meta and as Hugging Face spell it. One table serves both directions."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckptcore.errors import OptionError, SourceError, some
from ckptcore.tensors.node import Node
from ckptcore.tensors.views import Shuffle


class Module(NamedTuple):
    meta: str
    hf: str
    split: int | None  # the weight's dim under tensor parallelism
    heads: str | None = None  # for rotary weights, the config field that counts their heads


EMBEDDING = Module("tok_embeddings", "model.embed_tokens", 1)  # Llama 3 splits it on dim 0
MODULES = (
    EMBEDDING,
    Module("layers.#.attention.wq", "model.layers.#.self_attn.q_proj", 0, "num_attention_heads"),
    Module("layers.#.attention.wk", "model.layers.#.self_attn.k_proj", 0, "num_key_value_heads"),
    Module("layers.#.attention.wv", "model.layers.#.self_attn.v_proj", 0),
    Module("layers.#.attention.wo", "model.layers.#.self_attn.o_proj", 1),
    Module("layers.#.feed_forward.w1", "model.layers.#.mlp.gate_proj", 0),
    Module("layers.#.feed_forward.w2", "model.layers.#.mlp.down_proj", 1),
    Module("layers.#.feed_forward.w3", "model.layers.#.mlp.up_proj", 0),
    Module("layers.#.attention_norm", "model.layers.#.input_layernorm", None),
    Module("layers.#.ffn_norm", "model.layers.#.post_attention_layernorm", None),
    Module("norm", "model.norm", None),
    Module("output", "lm_head", 0),
)
_BY_HF = {module.hf: module for module in MODULES}
_BY_META = {module.meta: module for module in MODULES}
# Newer torchtitan.
_BY_META |= {m.meta.replace(".attention.w", ".attention.qkv_linear.w"): m for m in MODULES}
_BY_META["lm_head"] = _BY_META["output"]

# Both sides compute these again at load.
_DERIVED = re.compile(r"(.*\.)?(rope\.freqs|freqs_cis|rotary_emb\.inv_freq)")
_NAME = re.compile(r"(.+?)\.((?:lora_[ab]\.)?weight|bias)")
_LAYER = re.compile(r"(?<=layers\.)[0-9]+")
_META_ONLY = re.compile(
    r"tok_embeddings\.weight|layers\.[0-9]+\.attention\.(qkv_linear\.)?w[qkvo]\..*"
)


class Weight(NamedTuple):
    module: Module
    layer: str
    leaf: str

    @property
    def split(self) -> int | None:
        """A bias and LoRA's B follow the rows of their layer, and LoRA's A its columns."""
        follows = {"bias": 0, "lora_b.weight": 0, "lora_a.weight": 1}.get(self.leaf)
        return self.module.split if follows in (None, self.module.split) else None


def identify(name: str, meta: bool = True) -> Weight | None:
    match, layer = _NAME.fullmatch(name), _LAYER.search(name)
    module = match and (_BY_META if meta else _BY_HF).get(_LAYER.sub("#", match[1]))
    return Weight(module, layer[0] if layer else "", match[2]) if match and module else None


def meta_spelling(name: str) -> str:
    """Meta's own spelling of a name that torchtitan may spell otherwise."""
    weight = identify(name)
    return f"{weight.module.meta.replace('#', weight.layer)}.{weight.leaf}" if weight else name


def is_derived(name: str) -> bool:
    return bool(_DERIVED.fullmatch(name))


def maps(name: str, meta: bool) -> bool:
    """Whether `translate` knows what to do with a name."""
    weight = identify(name, meta)
    return not weight.leaf.startswith("lora") if weight else is_derived(name)


def has_meta_names(names: Iterable[str]) -> bool:
    return any(_META_ONLY.fullmatch(name) for name in names)


def translate(
    tensors: Mapping[str, Node], config: Mapping[str, Any] | None, to_meta: bool
) -> dict[str, Node]:
    """The same weights under the other side's names, with the rotary rows in its order."""
    if unknown := [name for name in tensors if not maps(name, meta=not to_meta)]:
        raise SourceError(
            f"The Llama mapping does not know {some(unknown)}. Drop them with --exclude, or keep "
            "all names and rows as they are with --select all."
        )
    result = {}
    for name, node in tensors.items():
        if (weight := identify(name, meta=not to_meta)) is None:
            continue  # derived
        module = weight.module
        if module.heads:
            node = _reorder(name, node, _head_count(config, module.heads), to_meta)
        stem = (module.meta if to_meta else module.hf).replace("#", weight.layer)
        if (new := f"{stem}.{weight.leaf}") in result:
            raise SourceError(f"{name} is there under two spellings. Drop one with --exclude.")
        result[new] = node
    return result


def _head_count(config: Mapping[str, Any] | None, field: str) -> int:
    count = config and (config.get(field) or config.get("num_attention_heads"))
    if not isinstance(count, int) or count < 1:
        raise OptionError(
            "Meta's and Hugging Face's Llama order the rows of each attention head differently, "
            "and the head counts are not in the weights. Without the reorder the model would load "
            "and talk nonsense. Pass --assets with a folder that has its config.json, or keep "
            "names and rows as they are with --select all."
        )
    return count


def _reorder(name: str, node: Node, heads: int, to_meta: bool) -> Node:
    """Meta rotates neighbouring rows of a head together, and Hugging Face its two halves."""
    if not node.numel or not node.shape or node.shape[0] % (2 * heads):
        raise SourceError(f"Tensor {name} is {list(node.shape)}, which is not {heads} heads.")
    size = node.shape[0] // heads
    order = (*range(0, size, 2), *range(1, size, 2))
    if to_meta:
        order = tuple(sorted(range(size), key=order.__getitem__))
    return Shuffle(node.dtype, node.shape, node, order)
