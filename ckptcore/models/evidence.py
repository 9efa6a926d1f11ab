"""Holds a config against everything else that says how the model was trained.

Shapes cannot show a wrong rotary base or activation. A trainer's own settings often can, and so can
the config of another input. Each of them yields statements, and `settle` judges them all alike.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from math import inf, isclose
from typing import Any

from ckptcore.checkpoint.config import ABSENT, Config
from ckptcore.checkpoint.settings import Statement
from ckptcore.errors import SourceError, some
from ckptcore.models.architecture import identify
from ckptcore.models.check.request import OTHER_CONFIG
from ckptcore.models.config.keys import decides_function
from ckptcore.models.config.restate import restate
from ckptcore.models.config.version_4 import keys_for
from ckptcore.models.family import Family
from ckptcore.report import Report

COMMON = ("hidden_act", "tie_word_embeddings", "rope_scaling")  # every family has these keys

# What a family computes if it has no key for a setting.
_PLAIN: dict[str, Any] = {
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "rope_scaling": None,
    "partial_rotary_factor": 1.0,
    "sliding_window": 0,
    "use_sliding_window": False,
    "scoring_func": "softmax",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
}
_SHOWN_BY_WEIGHTS = ("tie_word_embeddings", "vocab_size", "num_labels")
_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it
_NOT_OF_SCALING = ("type", "rope_theta", "mrope_section", "mrope_interleaved")
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}


def settle(
    config: Config, statements: Iterable[Statement], set_keys: Collection[str], report: Report
) -> None:
    """Refuse a config that contradicts a statement, unless `--set` has decided that key."""
    if not (statements := list(statements)):
        return
    settings, family = settings_of(config), identify(config).family
    keyless = _keyless(family) if family and family.text.settings else set()
    for key, value, origin, is_size in statements:
        if is_same(stated := settings.get(key, ABSENT), value) or stated is ABSENT:
            continue
        typed = json.dumps(None if key.endswith("sliding_window") and value == 0 else value)
        conflict = f"config.json has {key} as {json.dumps(stated)}, but it is {typed} by {origin}."
        if is_size:
            raise SourceError(conflict, OTHER_CONFIG)
        if key in set_keys:
            report.warn(f"--set changes {key}, which is {typed} by {origin}.")
        elif family and key in keyless:
            raise SourceError(
                f"{key} is {typed} by {origin}, which a {family.model_type} cannot have."
            )
        else:
            raise SourceError(
                conflict,
                f"If the config is otherwise this model's, pass the value that the model was "
                f"trained with, as in --set '{key}={typed}'. {OTHER_CONFIG}",
            )


def _keyless(family: Family) -> set[str]:
    """The settings for which the family's config has no key, so that no `--set` can give them."""
    return set(map(family.text_key, _PLAIN.keys() - {*COMMON, *family.text.settings}))


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
    is_number = isinstance(a, int | float) and isinstance(b, int | float)
    return isclose(a, b, rel_tol=1e-6) if is_number else bool(a == b)  # a file may round to fp32


def settings_of(config: Config) -> dict[str, Any]:
    """Each key that decides what the model computes, with the value that transformers uses.

    Keys of an inner config are dotted. Defaults are filled in where the family's file has them.
    """
    found, architecture = dict(_stated(config)), identify(config)
    if (family := architecture.family) is None:
        return found
    for name, size in family.sizes.items():
        value = architecture.sizes[name]
        if not size.counts:
            found |= dict.fromkeys(size.key, bool(value) if size.switch else value)
    if family.text.settings:
        found |= {family.text_key(k): v for k, v in _text_settings(family, config, found).items()}
    return found


def text_settings_of(config: Config) -> dict[str, Any]:
    """The settings of a family's language model, under the keys that Llama's config would have."""
    family = identify(config).family
    assert family
    return _text_settings(family, config, dict(_stated(config)))


def _text_settings(family: Family, config: Config, stated: Config) -> dict[str, Any]:
    defaults = {key: _PLAIN[key] for key in COMMON} | family.text.settings
    found = {key: stated.get(family.text_key(key), value) for key, value in defaults.items()}
    found = _PLAIN | found | family.text.fixed
    # TOML has no null, so a family's file says false for a setting that is off by default.
    found |= {key: False for key, value in defaults.items() if value is False and not found[key]}
    found["sliding_window"] = found["sliding_window"] or 0
    if found["n_group"] == found["topk_group"] or not found["topk_group"]:
        found |= {"n_group": 1, "topk_group": 1}
    if "sliding_attention" in family.layer_kinds:
        windowed = family.layers_of("sliding_attention", config)
        found["layer_types"] = layer_types(
            i in windowed for i in range(family.sizes_in(config)["layers"])
        )
    return found


def layer_types(has_window: Iterable[object]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in has_window]


def _stated(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    rotary = keys_for(config)
    if "rope_theta" in rotary or "rope_theta" in config:
        config = {"rope_scaling": None} | {
            k: v for k, v in config.items() if k != "rope_parameters"
        }
    for key, value in {**config, **rotary}.items():
        if not decides_function(key):
            continue
        if key == "rope_scaling":
            yield prefix + key, tidy_scaling(value)
            if isinstance(value, dict) and "mrope_section" in value:
                yield f"{prefix}mrope_section", value["mrope_section"]
        elif isinstance(value, list | tuple):
            yield prefix + key, [inf if item == _INFINITY else item for item in value]
        elif isinstance(value, dict):
            yield from _stated(value, f"{prefix}{key}.")
        else:
            yield prefix + key, "silu" if value == "swish" else value


def tidy_scaling(scaling: Any) -> dict[str, Any] | None:
    """One spelling for each way to scale the rotary embedding, and None for not scaling it."""
    if not isinstance(scaling, dict):
        return None
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "default" or scaling.get("factor") == 1:
        return None
    stated = {k: v for k, v in scaling.items() if k not in _NOT_OF_SCALING and v is not None}
    tidy = {"rope_type": kind} | stated
    if kind == "yarn":
        tidy = _YARN_DEFAULTS | tidy
        if tidy.get("truncate"):  # which is the default
            del tidy["truncate"]
        if not tidy.get("mscale_all_dim"):  # transformers then takes mscale for 1
            tidy = {key: value for key, value in tidy.items() if not key.startswith("mscale")}
    return tidy


def hold_against_config(
    config: Config, other: Config, origin: str, set_keys: Collection[str], report: Report
) -> None:
    """Hold `config` against that of another input, such as a step to average with."""
    ours, theirs = settings_of(config), settings_of(restate(other))
    # Tied and untied models can be summed, and the shapes show whether the vocabularies agree.
    statements = [
        Statement(k, v, origin) for k, v in theirs.items() if not k.endswith(_SHOWN_BY_WEIGHTS)
    ]
    settle(config, statements, set_keys, report)
    either = ours | theirs
    if lone := sorted(
        k for k in ours.keys() ^ theirs.keys() if either[k] and not k.endswith(_SHOWN_BY_WEIGHTS)
    ):
        report.warn(
            f"Only one of config.json and {origin} states {some(lone)}, so the two models may "
            "compute different things."
        )
