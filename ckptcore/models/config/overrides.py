"""Applies `--set` to config.json and to generation_config.json."""

import copy
from collections.abc import Iterable
from typing import Any

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.errors import OptionError, suggestion
from ckptcore.job.overrides import Override, split
from ckptcore.models.config import version_4
from ckptcore.models.config.keys import Types, generation_keys, keys_of, type_of
from ckptcore.models.config.restate import DTYPE_KEYS, restate, with_labels
from ckptcore.models.config.validity import ROPE_KEYS, check_structure
from ckptcore.models.config.values import parse_value
from ckptcore.models.family import family_of

_GENERATION = "generation_config."
_ANY: Types = frozenset()
_NUMBER: Types = frozenset({"float"})
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
}
# Keys that transformers reads, although they are no fields of its config classes.
_EVERYWHERE: dict[str, Types] = {
    "model_type": frozenset({"text"}),
    "architectures": frozenset({"list", "text"}),
    "num_labels": frozenset({"int"}),
    "tie_word_embeddings": frozenset({"bool"}),
    **dict.fromkeys(DTYPE_KEYS, frozenset({"text"})),
    **dict.fromkeys(("quantization_config", "auto_map"), frozenset({"table", "null"})),
}
_ROTARY = dict.fromkeys(version_4.ROTARY_KEYS, _NUMBER) | {
    "rope_scaling": frozenset({"table", "null"})
}


def set_keys(texts: Iterable[str]) -> set[str]:
    """The config's keys that `--set` decides, with the outer and rotary keys that they imply."""
    keys = {each.key for each in _for_config(texts)}
    for key in list(keys):
        outer, rotary, inner = key.partition("rope_parameters")
        if rotary and inner in ("", ".rope_theta"):
            keys.add(f"{outer}rope_theta")
        if rotary and inner != ".rope_theta":
            keys.add(f"{outer}rope_scaling")
        keys.add(key.rpartition(".")[0] or key)
    return keys


def values_of(texts: Iterable[str]) -> dict[str, Any]:
    """The values that `--set` gives, before there is a config to check their keys against."""
    return _edit({}, [each._replace(is_new=True) for each in _for_config(texts)])


def _for_config(texts: Iterable[str]) -> list[Override]:
    return [each for each in map(split, texts) if not each.key.startswith(_GENERATION)]


def apply_overrides(config: Config, texts: Iterable[str]) -> dict[str, Any]:
    """`config` with each KEY=VALUE. A key such as `text_config.vocab_size` goes inside."""
    if not (overrides := _for_config(texts)):
        return restate(config)
    edited = _edit(config, overrides)
    check_structure(edited, "--set", OptionError)
    return _edit(restate(edited), overrides)  # restating derives keys, and the user's values win


def apply_generation_overrides(
    document: Config, texts: Iterable[str], config: Config
) -> dict[str, Any]:
    """generation_config.json with each generation_config.KEY=VALUE. `config` is the model's."""
    result, known = dict(document), dict.fromkeys(document, _ANY) | generation_keys()
    size = lookup(config, "text_config.vocab_size") or config.get("vocab_size")
    for override in (each for each in map(split, texts) if each.key.startswith(_GENERATION)):
        key = override.key.removeprefix(_GENERATION)
        _refuse_unknown(override, key, known, "generation_config.json")
        result[key] = value = _parse(override, known.get(key) or _types_like(result.get(key)))
        ids = (value if isinstance(value, list) else [value]) if key.endswith("_token_id") else []
        if type(size) is int and any(type(each) is int and not 0 <= each < size for each in ids):
            raise OptionError(f"--set {override.key} is outside the vocabulary of {size} tokens.")
    count, beams = (result.get(key) or 1 for key in ("num_return_sequences", "num_beams"))
    if result != document and count > beams and (beams > 1 or not result.get("do_sample")):
        raise OptionError(
            f"transformers rejects a generation config with num_return_sequences {count} and "
            f"num_beams {beams}.",
            "Set generation_config.do_sample=true, or as many beams.",
        )
    return result


def _edit(config: Config, overrides: list[Override]) -> dict[str, Any]:
    result = copy.deepcopy(dict(config))
    for override in overrides:
        *outer, key = override.key.split(".")
        holder, name = result, ""
        for part in outer:
            _types_of(override, holder, name, part)
            if not isinstance(holder.get(part), dict):
                holder[part] = {}
            holder, name = holder[part], part
        _put(holder, key, _parse(override, _types_of(override, holder, name, key)))
    return result


def _types_of(override: Override, holder: Config, holder_name: str, key: str) -> Types:
    """The types that a key of `holder` may have. Raises if the key is unknown there."""
    known = keys_of(holder)
    if holder_name in ("rope_parameters", "rope_scaling"):
        known = {} if _is_per_layer_type(holder) else ROPE_KEYS
    elif known is not None:
        known = (
            _family_keys(holder)
            | known
            | _EVERYWHERE
            | (_ROTARY if _reads_plain_rotary_keys(holder, known) else {})
        )
        known |= {old: known.get(new, _ANY) for old, new in version_4.aliases(holder).items()}
    if known is not None:
        whose = holder_name or f"the config of a {holder.get('model_type')}"
        _refuse_unknown(override, key, dict.fromkeys(holder, _ANY) | known, whose)
    return (known or _EVERYWHERE).get(key) or _types_like(holder.get(key))


def _is_per_layer_type(rope: Any) -> bool:
    return isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values())


def _reads_plain_rotary_keys(config: Config, known: dict[str, Types]) -> bool:
    is_per_layer = _is_per_layer_type(config.get("rope_parameters"))
    return "rope_parameters" in known and not (is_per_layer and not version_4.rotary_keys(config))


def _family_keys(config: Config) -> dict[str, Types]:
    """Keys that the model's code or an engine reads, although its config class lacks them."""
    if (family := family_of(config["model_type"])) is None:
        return {}
    sizes = (key for size in family.sizes.values() for key in size.key)
    return dict.fromkeys(
        (*sizes, *map(family.text_key, family.settings), *family.engine_keys), _ANY
    )


def _refuse_unknown(override: Override, key: str, known: dict[str, Types], whose: str) -> None:
    if key not in known and not override.is_new:
        raise OptionError(
            f"--set {override.key}: {whose} has no key {key}.{suggestion(key, known)}",
            f"To add the key on purpose, write --set +{override.key}={override.text}.",
        )


def _types_like(value: Any) -> Types:
    """For a key that no class describes, the present value shows the type."""
    kind = type_of(value)
    if kind == "null":
        return _ANY
    return frozenset({kind, "null", *(["float"] if kind == "int" else [])})


def _parse(override: Override, types: Types) -> Any:
    try:
        return parse_value(override.text, types)
    except ValueError as error:
        raise OptionError(
            f"--set cannot give {override.key} as {override.text}: {error}."
        ) from None


def _dtype_name(text: str) -> str:
    if (name := _DTYPES.get(text.lower().removeprefix("torch."))) is None:
        raise OptionError(
            f"--set cannot give the dtype as {text}: it takes bfloat16, float16 or float32."
        )
    return name


def _put(holder: dict[str, Any], key: str, value: Any) -> None:
    keys = DTYPE_KEYS if key in DTYPE_KEYS else version_4.spellings(holder, key)
    if keys[-1] in version_4.ROTARY_KEYS and version_4.rotary_keys(holder):
        holder |= version_4.keys_for(holder)
        del holder["rope_parameters"]  # it would win, and both majors read the older keys
    if key in DTYPE_KEYS:
        value = _dtype_name(value)
    if key == "rope_parameters" and isinstance(value, dict) and not _is_per_layer_type(value):
        before = {**holder, **version_4.rotary_keys(holder)}
        value = {
            k: before[k] for k in ("rope_theta", "partial_rotary_factor") if k in before
        } | value
        for older in version_4.ROTARY_KEYS:  # they are derived from the new value again
            holder.pop(older, None)
    is_one_class = key == "architectures" and isinstance(value, str)
    holder |= dict.fromkeys(keys, [value] if is_one_class else value)
    if key == "num_labels" and type(value) is int and 0 < value < 2**20:
        holder |= with_labels(holder, value)
