"""A vision-language model's text half, which `AutoModelForCausalLM` loads and trains by itself.

The text class calls the language model `model`, and the whole class `model.language_model`.
"""

from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.models.architecture import identify
from ckptcore.models.model import Model
from ckptcore.models.names.wrappers import Prefix, root

LANGUAGE_MODEL = "model.language_model"


def text_config_of(config: Config) -> dict[str, Any]:
    """The config of the text class, for a model under the whole class's config."""
    outer = {
        k: v
        for k, v in config.items()
        if k == "tie_word_embeddings" or k.endswith(("os_token_id", "pad_token_id"))
    }
    inner = config.get("text_config") or {}
    stated = {key: value for key, value in inner.items() if key != "architectures"}
    return stated | {
        key: value
        for key, value in outer.items()
        if key == "tie_word_embeddings" or stated.get(key) is None
    }


def as_text_model(model: Model) -> Model | None:
    """`model` as the text class, if that class saved it and the config is the whole model's."""
    is_composite = LANGUAGE_MODEL in model.architecture.facts.roots and not model.naming
    if not is_composite or any("language_model." in name for name in model.stored):
        return None
    architecture = identify(text_config_of(model.config), model.stored)
    if not (architecture.name or "").endswith("ForCausalLM"):
        return None
    text = model.with_config({**architecture.config, "architectures": [architecture.name]})
    is_text = all(
        root(text.prefix.apply(name)) in text.architecture.facts.roots for name in text.stored
    )
    return text if is_text and text.stored else None


def as_language_model(model: Model) -> Model | None:
    """Such a text model's tensors under the whole class's live names."""
    if (text := as_text_model(model)) is None:
        return None
    live = text.architecture.pretrained.to_live(text.published.tensors).tensors
    stored = {
        LANGUAGE_MODEL + name.removeprefix("model") if name.startswith("model.") else name: node
        for name, node in live.items()
    }
    return replace(model, stored=stored, prefix=Prefix())


def text_name(live: str) -> str:
    """The text class's name for a live name of the whole class."""
    return live.replace(f"{LANGUAGE_MODEL}.", "model.", 1)
