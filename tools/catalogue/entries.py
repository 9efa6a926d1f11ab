"""The catalogue's entry of one class, and its trial on that class."""

from contextlib import suppress

import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ckptcore.models.catalogue import ClassFacts, InnerModel, moved, moved_rule
from ckptcore.models.names.pretrained import Pretrained
from ckptcore.models.names.wrappers import Prefix, find_prefix, root
from ckptcore.models.sizes import Size
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill
from tools.catalogue import building, generalising, tying
from tools.catalogue.observing import UNKNOWN, Opaque, observe


def entry_of(kind):
    """Also returns why it is opaque, if it is."""
    config, model = building.usual_config(kind)
    state = model.state_dict()
    saved = loading.revert_weight_conversion(model, state)
    reason = None
    try:
        naming, published = _naming(kind, config, model)
        _try(ClassFacts(roots=["-"], **naming), config, state, saved)
    except Opaque as error:
        naming, published, reason = {"is_opaque": True}, {name: name for name in state}, str(error)
    ties, shared = tying.ties(kind, config, published)
    old = _old_names(model, published)
    entry = ClassFacts(
        base=model.base_model_prefix,
        roots=sorted({root(name) for name in (*state, *saved, *old)}),
        labels=published.get(_labels(kind, config, state)),
        old=_prefixes(old, both_ways=False),
        has_old_endings=any(n.endswith((".weight_g", "LayerNorm.gamma")) for n in (*state, *saved)),
        ties=ties,
        shared=shared,
        unsaved=sorted(published[n] for n in model._keys_to_ignore_on_save or () if n in published),
        ignored=sorted(model._keys_to_ignore_on_load_unexpected or ()),
        not_ignored=_matched(model._keys_to_ignore_on_load_unexpected or (), saved),
        fp32=sorted(model._keep_in_fp32_modules_strict or ()),
        fp32_in_fp16=sorted(model._keep_in_fp32_modules or ()),
        parts=_parts(model, published),
        **naming,
    )
    for names in (state, saved):
        assert find_prefix(names, entry.roots, entry.base) == Prefix()
    return entry, reason


def _naming(kind, config, model):
    seen = observe(model)
    renames, groups = dict(seen.renames), {group.live: group for group in seen.groups}
    for _, _, other in building.with_one_switch_flipped(kind, config) if seen.unused else ():
        with suppress(Exception):
            more = observe(other)
            fused = {name for group in groups for name in group}
            renames = {n: p for n, p in more.renames.items() if n not in fused} | renames
            groups = {g.live: g for g in more.groups if g.live[0] not in renames} | groups
            seen.sizes.update(more.sizes | seen.sizes)
    flipped = generalising.templates(zip(seen.flipped))
    naming = {
        "renames": _prefixes(renames),
        "rules": generalising.rules(list(groups.values())),
        "sizes": {name: Size(key=key) for name, (key, _) in seen.sizes.items()},
        "defaults": {key: value for key, value in seen.sizes.values() if value is not None},
        "flipped": {flipped[name,][0]: how for name, how in seen.flipped.items()},
    }
    return naming, seen.renames


def _prefixes(names, both_ways=True):
    if all(left == right for left, right in names.items()):
        return {}
    pairs = sorted(set(generalising.templates(names.items()).values()))
    return generalising.prefix_renames(pairs, both_ways)


def _try(entry, config, state, saved):
    def shapes(tensors):
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    pretrained = Pretrained(entry, config.to_dict())
    live, published = ({n: Fill(F32, s) for n, s in shapes(t).items()} for t in (state, saved))
    trials = {
        "to published": (pretrained.to_published(live), published),
        "published stays": (pretrained.to_published(published), published),
        "to live": (pretrained.to_live(published), live),
    }
    if UNKNOWN in entry.sizes:
        del trials["to live"]
    for name, (got, want) in trials.items():
        if wrong := sorted(shapes(got.tensors).items() ^ shapes(want).items()):
            raise Opaque(f"{name}: {wrong[:2]}")


def _old_names(model, published):
    """Names with a prefix that transformers has since dropped, each with its published name."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    if not any(isinstance(each, loading.PrefixChange) for each in conversions):
        return {}
    renamings = [
        each.reverse_transform()
        for each in reversed(conversions)
        if isinstance(each, loading.WeightRenaming)
    ]
    old = {loading.apply_renamings(live, renamings): now for live, now in published.items()}
    today = set(published.values())
    return {name: now for name, now in old.items() if name not in today} | {n: n for n in today}


def _matched(patterns, names):
    ignored = Pretrained(ClassFacts(ignored=tuple(patterns)), {}).is_ignored
    return sorted({row[0] for row in generalising.templates(zip(filter(ignored, names))).values()})


def _labels(kind, config, state):
    if not any(name.startswith(("score.", "classifier.")) for name in state):
        return None
    with suppress(Exception):
        other = building.build(kind, building.changed(config, "", "num_labels", building.LABELS))
        return next(
            name
            for name, tensor in other.state_dict().items()
            if name.startswith(("score.", "classifier."))
            and tensor.shape[0] == building.LABELS != state[name].shape[0]
        )


def _parts(model, published):
    """The inner models whose type the config may choose."""
    keys = {}
    for path, config in building.sub_configs(model.config):
        for key, kind in config.sub_configs.items():
            if kind is transformers.AutoConfig and getattr(config, key, None) is not None:
                keys[id(getattr(config, key))] = path + key
    parts = {}
    for name, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel) and id(module.config) in keys:
            key = keys.pop(id(module.config))
            if not any(name.startswith(f"{outer}.") for outer in parts):
                has_head = module.base_model is not module
                usual, prefix = module.config.model_type, _published_prefix(name, published)
                parts[name] = InnerModel(key=key, usual=usual, published=prefix, has_head=has_head)
    return parts


def _published_prefix(live, published):
    """The shortest that leaves some name's end as it is."""
    stems = [
        now.removesuffix(rest)
        for name, now in published.items()
        if name.startswith(f"{live}.") and now.endswith(rest := name.removeprefix(live))
    ]
    return min(stems, key=len, default=live) or live


def without_body(entry, name, body):
    """`entry` with a reference to the class `name` in place of what it repeats of it."""
    renames, old = (moved(names, entry.base, entry.base) for names in (body.renames, body.old))
    rules = [moved_rule(rule, entry.base, entry.base) for rule in body.rules]
    dumped, theirs = ([rule.model_dump() for rule in each] for each in (entry.rules, rules))
    repeats = renames.items() <= entry.renames.items() and old.items() <= entry.old.items()
    if not (renames or rules or old) or not repeats or any(rule not in dumped for rule in theirs):
        return entry
    own = {
        "body": name,
        "renames": {left: right for left, right in entry.renames.items() if left not in renames},
        "old": {left: right for left, right in entry.old.items() if left not in old},
        "rules": tuple(rule for rule in entry.rules if rule.model_dump() not in theirs),
    }
    return entry.model_copy(update=own)
