"""Which tensors of a class are copies of others, and which keys of the config decide that."""

import re
from collections import defaultdict
from contextlib import suppress

import transformers

from ckptcore.models.catalogue import TieGroup
from tools.catalogue import building
from tools.catalogue.generalising import templates

KEY = "tie_word_embeddings"


def ties(kind, config, published):
    """The groups, and the templates of the copies that depend on the number of layers.

    `published` maps live names to published ones.
    """
    paths = [path for path, inner in building.sub_configs(config) if hasattr(inner, KEY)]
    if not _builds(kind, _switched(config, paths, True)):  # a part cannot be tied
        paths = [path for path in paths if _builds(kind, _switched(config, [path], True))]
    model = building.build(kind, tied := _switched(config, paths, True))
    if not (found := _copies(model)):
        return (), ()
    numbered = {name for name in found if re.search(r"\.[0-9]+(\.|$)", name)}
    plain = {copy: kept for copy, kept in found.items() if copy not in numbered}
    switches = _switches(kind, tied, paths, plain)
    if "" in paths and _is_forced(config):  # as T5 is, whose head can be stored untied all the same
        switches = {_head(model): ""}
    unless = {}
    if len(plain) > 1:
        flips = building.with_one_switch_flipped(kind, tied, _may_tie)
        unless = {key: v for key, v, other in flips if not plain.items() <= _copies(other).items()}
    by_switch = defaultdict(dict)
    for copy, kept in plain.items():
        if copy in published and kept in published:
            by_switch[switches.get(copy)][published[copy]] = published[kept]
    groups = [
        TieGroup(copies=copies, unless=unless, **_switch(config, path))
        for path, copies in by_switch.items()
    ]
    names = [published[name] for name in (found if unless else numbered) if name in published]
    return tuple(groups), tuple(sorted({row[0] for row in templates(zip(names)).values()}))


def _builds(kind, config):
    with suppress(Exception):
        return building.build(kind, config) is not None


def _may_tie(key):
    return key != KEY and bool(re.search("tie|share", key))


def _switched(config, paths, value):
    for path in paths:
        config = building.changed(config, path, KEY, value)
    return config


def _copies(model):
    """What `save_pretrained` leaves out, each with the tensor that it keeps for it."""
    model.tie_weights()
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    declared = transformers.modeling_utils._get_tied_weight_keys(model)
    copies = {}
    for group in (sorted(group) for group in names.values() if len(group) > 1):
        dropped = [name for name in group if any(re.search(p, name) for p in declared)]
        dropped = dropped[: len(group) - 1]
        copies |= dict.fromkeys(dropped, next(name for name in group if name not in dropped))
    return copies


def _head(model):
    with suppress(Exception):
        head = model.get_output_embeddings()
        return next(f"{name}.weight" for name, module in model.named_modules() if module is head)


def _untied(config):
    saved = {key: value for key, value in config.to_dict().items() if "scale" not in key}
    return type(config).from_dict(saved | {KEY: False})


def _is_forced(config):
    with suppress(Exception):
        return getattr(_untied(config), KEY) and not hasattr(config, "text_config")


def _switches(kind, tied, paths, copies):
    """Per copy, the config that unties it."""
    switches = {}
    for path in reversed(paths):
        with suppress(Exception):
            left = _copies(building.build(kind, _switched(tied, [path], False)))
            switches |= {copy: path for copy in copies if copy not in left}
    return switches


def _switch(config, path):
    if path is None:
        return {}
    inner = dict(building.sub_configs(config))[path]
    keys, kind = [path + KEY], type(inner)
    fields = {"default": bool(getattr(inner, KEY))}
    with suppress(Exception):
        saved = {key: value for key, value in inner.to_dict().items() if key != KEY}
        if _is_forced(inner):  # it may leave another mark of what the key said
            marks = (k for k, v in _untied(inner).to_dict().items() if v is False and saved.get(k))
            fields["may_differ"] = {path + key: False for key in marks}
        for text in (True, False) if "text_config" in saved else ():
            follows = kind.from_dict(saved | {"text_config": saved["text_config"] | {KEY: text}})
            if getattr(follows, KEY) is text != getattr(kind.from_dict(saved), KEY):
                keys.append(f"{path}text_config.{KEY}")
    return fields | {"switch": keys}
