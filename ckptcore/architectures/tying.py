"""A head that is tied to the embedding, which some formats store once and others twice."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckptcore.tensors.node import Node

HEAD = "lm_head.weight"
EMBEDDING = re.compile(
    r"((model|transformer|backbone|gpt_neox|bert\.embeddings|roberta\.embeddings)\.)?((language_model|decoder)\.)?"
    r"(embed_tokens|embed_in|wte|word_embeddings|embeddings|shared)\.weight"
)
_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# transformers 4 left tie_word_embeddings out of config.json where it was true.
TIED_BY_DEFAULT = {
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
# Families whose head has another name, which is left as the source has it.
_OTHER_HEADS = {"whisper", "gpt_neox", "biogpt", "trocr", "rwkv", "bert", "roberta", "xlm-roberta"}

Config = Mapping[str, Any] | None
Tensors = Mapping[str, Node]


class Tie(NamedTuple):
    """A head that is left out as a copy of the embedding `name`. Dedup proves that it is one."""

    name: str
    embedding: Node
    head: Node


def has_head(config: Config) -> bool | None:
    """None if the config does not say."""
    names = (config or {}).get("architectures")
    return any(name.endswith(_WITH_HEAD) for name in names) if names else None


def with_head(tensors: Tensors, config: Config) -> dict[str, Node]:
    """With a tied head under its own name too."""
    is_named_so = (config or {}).get("model_type") not in _OTHER_HEADS
    name = is_named_so and has_head(config) is not False and _tied_embedding(config, tensors)
    return {**tensors, HEAD: tensors.get(HEAD, tensors[name])} if name else dict(tensors)


def without_head(tensors: Tensors, config: Config) -> tuple[dict[str, Node], Tie | None]:
    """With a tied head left out, as transformers saves it."""
    name, rest = _tied_embedding(config, tensors), dict(tensors)
    if name is None or HEAD not in rest:
        return rest, None
    return rest, Tie(name, rest[name], rest.pop(HEAD))


def alike(a: Tensors, b: Tensors, config: Config) -> tuple[dict[str, Node], dict[str, Node]]:
    """With a tied head on both sides, if either stores it."""
    if HEAD in a or HEAD in b:
        return with_head(a, config), with_head(b, config)
    return dict(a), dict(b)


def is_broken(before: Tensors, after: Tensors, config: Config) -> bool:
    """Whether a change has touched the embedding or the head that were tied."""
    name = _tied_embedding(config, before)
    return name is not None and any(after.get(n) is not before.get(n) for n in (name, HEAD))


def _tied_embedding(config: Config, names: Iterable[str]) -> str | None:
    """The name of the embedding, if the config ties the head to it."""
    config = config or {}
    text = config.get("text_config") or {}
    default = config.get("model_type") in TIED_BY_DEFAULT or text.get("tie_word_embeddings")
    if config.get("tie_word_embeddings", default) is not True:
        return None
    if config.get("scale_decoder_outputs") is False:  # how transformers 5 marks an untied T5
        return None
    found = [name for name in names if EMBEDDING.fullmatch(name)]
    return "shared.weight" if "shared.weight" in found else found[0] if len(found) == 1 else None
