"""What `save_pretrained` makes of each tensor of a model, in the terms of our rules."""

from typing import NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ckptcore.checkpoint.names import skeleton
from tools.catalogue.building import sub_configs

UNKNOWN = "unknown"  # a size of 0: such parts can be joined, but not cut again


class Opaque(Exception):
    """No rule of ours does what transformers does here."""


class Group(NamedTuple):
    """Live tensors, the names that they are saved under, and the fields of the rule between."""

    live: tuple[str, ...]
    published: tuple[str, ...]
    fields: dict


class Observed(NamedTuple):
    renames: dict[str, str]
    groups: list[Group]
    sizes: dict[str, tuple[str, int | None]]  # the config's key, and its value there
    flipped: dict[str, tuple[int, str]]
    unused: list  # of transformers' conversions; another config may have tensors for them


def observe(model):
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    backward = [
        conversion.reverse_transform()
        for conversion in reversed(conversions)
        if not isinstance(conversion, loading.PrefixChange)
    ]
    renamings = [each for each in backward if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in backward if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    uneven = {
        tuple(each._original_target_patterns)
        for each in conversions
        if any(isinstance(step, loading.Split) for step in getattr(each, "operations", ()))
    }
    state, seen, members = model.state_dict(), Observed({}, [], {}, {}, []), {}
    for name in sorted(state, key=loading.dot_natural_key):
        target, pattern = loading.apply_converters(name, converters)
        if pattern is None:
            seen.renames[name] = loading.apply_renamings(name, renamings)
        else:
            members.setdefault(target, {})[pattern] = name
    for names in members.values():
        converter = by_pattern[next(iter(names))]
        live = tuple(names[pattern] for pattern in converter.source_patterns if pattern in names)
        by_shape = tuple(converter._original_source_patterns) in uneven
        _observe_group(model, {name: state[name] for name in live}, converter, by_shape, seen)
    return seen._replace(unused=[each for each in backward if not each.was_used()])


def _observe_group(model, live, converter, splits_by_shape, seen):
    saved = loading.revert_weight_conversion(model, live)
    first = next(iter(live))
    fields, whole_is_live = {}, len(live) == 1

    def size(key, within=None):
        """Of the innermost config that has the key, among those of the tensor's modules."""
        paths = {id(config): path for path, config in sub_configs(model.config)}
        words, found = first.split("."), None
        for count in range(len(words)):
            config = getattr(model.get_submodule(".".join(words[:count])), "config", None)
            config = getattr(config, within or "", config)
            if id(config) in paths and hasattr(config, key):
                found = paths[id(config)] + config.attribute_map.get(key, key), getattr(config, key)
        if found is None:
            raise Opaque(f"no {key} for {first}")
        seen.sizes[found[0]] = found
        return found[0]

    for operation in converter.operations:
        match operation:
            case loading.Transpose(check_dims=True):
                hidden = size("hidden_size")
                dim = 2 if live[first].shape[2] == seen.sizes[hidden][1] else 1
                seen.flipped[next(iter(saved))] = dim, hidden
            case loading.Transpose():
                fields["transpose"] = sorted((operation.dim0, operation.dim1))
            case loading.SplitModulelist(dim=0):
                fields["stacked"] = True
            case loading.Chunk(num_shards_attribute=str(key), dim=0):
                fields |= {"stacked": True, "shards": size(key)}
            case loading.Chunk() | loading.Concatenate():
                fields["dim"] = operation.dim
            case loading.Interleave(inverse=True):
                fields["interleave"], whole_is_live = operation.dim, False
            case loading.PermuteForRope(inverse=True):
                heads = size("num_attention_heads", operation.subconfig_key)
                rotated = operation.permute_layer_names or [""]
                fields["rotary"] = [heads if any(w in n for w in rotated) else "" for n in live]
                whole_is_live = False
            case _:
                raise Opaque(type(operation).__name__)
    if splits_by_shape:  # q, k and v, which the config's head counts tell apart
        keys = ("num_key_value_heads" if _is_kv(name) else "num_attention_heads" for name in live)
        fields["shares"] = list(map(size, keys))
        rows = (tensor.shape[0] for tensor in live.values())
        if len({n / seen.sizes[key][1] for n, key in zip(rows, fields["shares"], strict=True)}) > 1:
            fields["shares"], seen.sizes[UNKNOWN] = [UNKNOWN] * len(live), (UNKNOWN, None)
    if not fields:
        seen.renames.update(zip(live, saved, strict=True))
        return
    if fields.pop("stacked", False):
        saved = dict.fromkeys(_but_last_index(name, saved) for name in saved)
    seen.groups.append(Group(tuple(live), tuple(saved), fields | {"whole_is_live": whole_is_live}))


def _is_kv(name):
    return ".k_" in name or ".v_" in name


def _but_last_index(name, siblings):
    """`name` with a hole in the place where its siblings count."""
    words = name.split(".")
    alike = [other.split(".") for other in siblings if skeleton(other) == skeleton(name)]
    for at in reversed(range(len(words))):
        stem = words[at].rstrip("0123456789")
        counts = {other[at] for other in alike}
        if stem != words[at] and f"{stem}0" in counts and (len(counts) > 1 or len(alike) < 3):
            return ".".join([*words[:at], f"{stem}{{e}}", *words[at + 1 :]])
    raise Opaque(f"{name} has no index")
