"""The keys that each model type's config has, with their types, from config_keys.toml."""

import re
import tomllib
from functools import cache
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.models.data import FOLDER
from ckptcore.models.family import family_of

PATH = FOLDER / "config_keys.toml"

Types = frozenset[str]  # of bool, int, float, text, list, table and null; empty means any type

_WORDS = {bool: "bool", int: "int", float: "float", str: "text", list: "list", dict: "table"}

# Keys that are about training, bookkeeping or generating, and not about the forward pass.
_NOT_OF_THE_FUNCTION = re.compile(
    r"_.*|transformers_version|architectures|auto_map|(torch_)?dtype|use_cache|cache_implementation"
    r"|id2label|label2id|problem_type|(output|return)_\w+|\w*token_ids?|\w*(drop|loss|init)\w*"
    r"|max_position_embeddings|pretraining_tp|gradient_checkpointing|chunk_size_feed_forward"
    r"|(quantization|compression)_config|tie_word_embeddings_\w+|unsloth_\w+|\w*(nextn|mtp)\w*"
)


def decides_function(key: str) -> bool:
    """Whether two configs that differ in this key may compute different things."""
    return not _NOT_OF_THE_FUNCTION.fullmatch(key)


def type_of(value: Any) -> str:
    is_infinity = isinstance(value, dict) and value.keys() == {"__float__"}
    return "float" if is_infinity else _WORDS.get(type(value), "null")


def keys_of(config: Config) -> dict[str, Types] | None:
    """The keys of this config's class in transformers. None if that class is not known."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        return None
    family = family_of(model_type)
    own = _keys(family.model_type if family else model_type)
    return None if own is None else (_keys("*common") or {}) | own


def generation_keys() -> dict[str, Types]:
    return _keys("*generation") or {}


def activations() -> list[str]:
    return list(_entry("*activations"))


def rope_types() -> list[str]:
    return list(_entry("*rope_types"))


def _keys(name: str) -> dict[str, Types] | None:
    if (by_type := _entry(name)) is None:
        return None
    return {
        key: frozenset(words.split("|")) - {"any"}
        for words, keys in by_type.items()
        for key in keys.split()
    }


@cache
def _entry(name: str) -> Any:
    """Only one line is parsed, since parsing the whole file would delay every job."""
    line = re.search(rf'^"{re.escape(name)}" = .*', PATH.read_text(), re.MULTILINE)
    return tomllib.loads(line[0])[name] if line else None
