"""A head that is tied to the embedding, told from the names and the config alone."""

import re
from collections.abc import Iterable
from functools import cache

from ckptcore.checkpoint.config import Config
from ckptcore.models.data import FOLDER, Data, read_toml
from ckptcore.models.ties import Tie
from ckptcore.tensors.node import Node, Tensors


class _Facts(Data):
    head: str
    embedding: str
    classes: tuple[str, ...]
    tied_by_default: tuple[str, ...]
    other_heads: tuple[str, ...]


@cache
def facts() -> _Facts:
    return _Facts.model_validate(read_toml(FOLDER / "stored_head.toml"))


def with_head(tensors: Tensors, config: Config) -> dict[str, Node]:
    """With a tied head under its own name too."""
    classes, embedding = config.get("architectures"), _tied_embedding(config, tensors)
    has_head = not classes or any(name.endswith(facts().classes) for name in classes)
    if not (embedding and has_head) or config.get("model_type") in facts().other_heads:
        return dict(tensors)
    return {**tensors, facts().head: tensors.get(facts().head, tensors[embedding])}


def without_head(tensors: Tensors, config: Config) -> tuple[dict[str, Node], list[Tie]]:
    """With a tied head left out."""
    name, rest = _tied_embedding(config, tensors), dict(tensors)
    if name is None or facts().head not in rest:
        return rest, []
    return rest, [Tie(name, facts().head, rest[name], rest.pop(facts().head))]


def _tied_embedding(config: Config, names: Iterable[str]) -> str | None:
    """The name of the embedding, if the config ties the head to it."""
    if not config:
        return None
    text = config.get("text_config") or {}
    default = config.get("model_type") in facts().tied_by_default or text.get("tie_word_embeddings")
    if config.get("tie_word_embeddings", default) is not True:
        return None
    if config.get("scale_decoder_outputs") is False:  # how transformers 5 marks an untied T5
        return None
    found = list(filter(re.compile(facts().embedding).fullmatch, names))
    return "shared.weight" if "shared.weight" in found else found[0] if len(found) == 1 else None
