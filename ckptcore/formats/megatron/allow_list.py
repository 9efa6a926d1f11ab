"""Judges each setting of a Megatron run by the lists in allow_list.toml.

A setting is translated (a field of `Args`), or irrelevant to the model's function, or required to
have its plain value. A setting that is none of these is unknown, and could change the function.
"""

import re
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from ckptcore.errors import SourceError, some
from ckptcore.formats.megatron import NAMING
from ckptcore.formats.megatron.args import Args
from ckptcore.models.data import Data, read_toml
from ckptcore.models.family import Family

COPY_AS_STORED = "--select all copies its tensors under their stored names."

_TURNED_OFF = ("none", "null", "false", "", "[]", "{}", "()")
_LATENT_EPSILON = 1e-6  # transformers has this one in the latent norms, whatever the config says

Words = Annotated[frozenset[str], BeforeValidator(str.split)]


class _Group(Data):
    """Irrelevant settings. A fork's group applies only to runs that have one of its `markers`."""

    markers: Words = frozenset()
    prefixes: Words = frozenset()
    names: Words


class _AllowList(Data):
    off: Words
    plain: dict[str, Words]
    irrelevant: dict[str, _Group]

    @cached_property
    def relevant(self) -> set[str]:
        return {*self.off, *self.plain, *Args.spellings()}


@cache
def _allow_list() -> _AllowList:
    return _AllowList.model_validate(read_toml(Path(__file__).with_suffix(".toml")))


def unclassified(fields: Mapping[str, Any]) -> list[str]:
    """The names in `fields` that no list has, whatever their values."""
    lists = _allow_list()
    groups = [g for g in lists.irrelevant.values() if not g.markers or g.markers & fields.keys()]
    known = lists.relevant.union(*(group.names for group in groups))
    prefixes = tuple(prefix for group in groups for prefix in group.prefixes)
    return [name for name in fields if name not in known and not name.startswith(prefixes)]


def unknown_settings(fields: Mapping[str, Any]) -> list[str]:
    """The unclassified settings that are turned on."""
    return [name for name in unclassified(fields) if not _is_off(fields[name])]


def arguments_of(family: Family | None) -> dict[str, list[Any]]:
    """Return the settings in which a family is not plain, each with the values that it may have.

    The first value is the one to write, unless it is `unset` or `*`. That star allows any value:
    the setting is then translated, or the tensors show it.
    """
    variants = (each.namings.get(NAMING) for each in ((family.text, family) if family else ()))
    stated = {k: v for variant in variants if variant for k, v in variant.arguments.items()}
    return {name: value if isinstance(value, list) else [value] for name, value in stated.items()}


def arguments_to_write(family: Family) -> dict[str, Any]:
    firsts = {name: values[0] for name, values in arguments_of(family).items()}
    return {name: value for name, value in firsts.items() if value not in ("unset", "*")}


def require_plain(fields: Mapping[str, Any], args: Args, family: Family | None, url: str) -> None:
    """Refuse a run with a known setting that makes it compute what its family does not."""
    own = {k: frozenset(str(each).lower() for each in v) for k, v in arguments_of(family).items()}
    names = _not_plain({name: value for name, value in fields.items() if name not in own})
    names += [n for n in own if "*" not in own[n] and not _is_among(fields.get(n), own[n])]
    if "swiglu" in fields and "activation_func" in names:  # the flag decides the activation
        names.remove("activation_func")
    stated = [f"{name}={str(_function_or_value(fields[name]))[:100]}" for name in names]
    if args.multi_latent_attention and args.rotary_interleaved:
        stated.append("rotary_interleaved and multi_latent_attention")
    epsilon = args.attention_latent_norm_epsilon
    if args.multi_latent_attention and epsilon not in (
        None,
        args.layernorm_epsilon,
        _LATENT_EPSILON,
    ):
        stated.append(f"attention_latent_norm_epsilon={epsilon}")
    if not stated:
        return
    if family and NAMING in family.namings:
        cause = f"{url} was trained with {some(stated)}, which a {family.model_type} does not have."
        raise SourceError(cause, COPY_AS_STORED)
    raise SourceError(
        f"{url} was trained with {some(stated)}, which only some families have, or none.",
        "If `ckptflow families` lists the model's type for Megatron, pass --assets with a folder "
        f"that has its config.json. {COPY_AS_STORED}",
    )


def _not_plain(fields: Mapping[str, Any]) -> list[str]:
    lists = _allow_list()
    return [
        name
        for name, value in fields.items()
        if (name in lists.off and not _is_off(value))
        or (name in lists.plain and not _is_among(value, lists.plain[name]))
    ]


def _is_off(value: Any) -> bool:
    """Values may be text, because a YAML file's scalars are read as text."""
    text = str(value).strip().lower()
    return text in _TURNED_OFF or _as_number(text) == 0


def _is_among(value: Any, allowed: frozenset[str]) -> bool:
    if value is None:
        return True
    if isinstance(value, str) and value.startswith("["):
        value = re.findall(r"\w+", value)
    if isinstance(value, list | tuple):
        return all(_is_among(item, allowed) for item in value)
    if isinstance(value, dict) and _not_plain(value):  # the arguments of a partial function
        return False
    text = str(_function_or_value(value)).lower()
    if (number := _as_number(text)) is not None:
        return number in map(_as_number, allowed)
    # A function is known by its own name, with any module before it or `<function ...>` around it.
    return not allowed.isdisjoint(re.findall(r"\w+", text))


def _function_or_value(value: Any) -> Any:
    """Bridge and NeMo store a function as a map whose `_target_` is the function's name."""
    return value.get("_target_", value) if isinstance(value, dict) else value


def _as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
