"""Tries names and shapes on a library's class, which is built without weights.

This module runs in the child process of `by_class.py`. It never runs the code that a config names.
"""

import json
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch

from ckptcore.util.child import brief

# Published models lack these, which no forward pass in eval mode uses.
_UNUSED = (r"masked_spec_embed$", r"num_batches_tracked$", r"^encoder\.pooler\.")

Shapes = dict[str, list[int]]
Loaded = tuple[set[str], dict[str, Any], set[str]]  # missing, misshapen, surplus


def answer(request: dict[str, Any]) -> dict[str, Any]:
    library, is_diffusers = import_module(request["library"]), request["library"] == "diffusers"
    kind: Any = getattr(library, request["class_name"], None)
    if is_diffusers:  # which has some of its classes only under `models`
        kind = kind or getattr(library.models, request["class_name"], None)
    base = library.ModelMixin if is_diffusers else library.PreTrainedModel
    if base not in getattr(kind, "__mro__", ()):
        return {"not_installed": f"{library.__name__} {library.__version__} has no such class"}
    build = _build_in_diffusers if is_diffusers else _build_in_transformers
    try:
        models = [build(kind, decode_config(request["config"])) for _ in request["models"]]
    except (ImportError, OSError) as error:  # the class needs another package, or the network
        return {"not_installed": brief(error)}
    except Exception as error:
        return {"rejected": brief(error)}
    pairs = zip(models, request["models"], strict=True)
    return {"mismatches": [_mismatches(model, found, request) for model, found in pairs]}


def parameter_names(config: dict[str, Any], class_name: str) -> list[str]:
    """In the order of `parameters()`, with a tied weight under each of its names."""
    kind = getattr(import_module("transformers"), class_name)
    model = _build_in_transformers(kind, decode_config(config))
    return [name for name, _ in model.named_parameters(remove_duplicate=False)]


def decode_config(config: Mapping[str, Any]) -> Any:
    """transformers writes infinity as `{"__float__": "Infinity"}`, and `from_dict` keeps that."""

    def decode(value: dict[str, Any]) -> Any:
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    return json.loads(json.dumps(config), object_hook=decode)


def parameters_on_meta() -> Any:
    """A context in which new parameters go to the meta device, and buffers keep their values."""

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        if parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def _build_in_transformers(kind: Any, settings: dict[str, Any]) -> Any:
    config = kind.config_class.from_dict(settings)
    for holder in (config, getattr(config, "text_config", config)):
        vars(holder).pop("quantization_config", None)
    with torch.device("meta"):
        model = kind(config)
    model.tie_weights()
    return model


def _build_in_diffusers(kind: Any, settings: dict[str, Any]) -> Any:
    """Only the parameters go to the meta device, since some classes compute with their buffers."""
    settings.pop("quantization_config", None)
    with parameters_on_meta():
        return kind.from_config(settings)


def _mismatches(model: Any, found: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    config = request["config"]
    names, tied = list(model.state_dict()), tied_names(model, config)
    shapes = found["shapes"] | _transposed_by_quantizing(model, found["shapes"], config)
    if request["library"] == "diffusers":
        missing, misshapen, surplus = _load_in_diffusers(model, shapes)
    elif hasattr(import_module("transformers"), "core_model_loading"):
        missing, misshapen, surplus = _load_in_transformers(model, shapes)
    else:
        missing, misshapen, surplus = _load_in_transformers_4(model, shapes, request["old_endings"])
    if found["packed"]:
        plain = found["shapes"].keys() - set(found["packed"])
        misshapen = {name: pair for name, pair in misshapen.items() if name in plain}
    missing = {name for name in missing if tied[name] <= missing}
    optional = (*_UNUSED, *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ()))
    optional += tuple(map(re.escape, getattr(model, "_keys_to_ignore_on_save", None) or ()))
    unused = {name for name in missing if re.search("|".join(optional), name)}
    ignored = "|".join((*request["old_buffers"], *(model._keys_to_ignore_on_load_unexpected or ())))
    extra = sorted(name for name in surplus if not re.search(ignored, name))
    kinds = {re.sub("[0-9]+", "#", name) for name in names}
    predicts_more = re.search(r'"\w*(nextn|mtp)\w*": [1-9]', json.dumps(config))
    return {
        "missing": [name for name in names if name in missing - unused],
        "misshapen": misshapen,
        "surplus": extra,
        "beyond": [] if predicts_more else [n for n in extra if _is_beyond(n, kinds, model)],
        "unused": sorted(unused),
        "total": len(names),
    }


def _is_beyond(name: str, kinds: set[str], model: Any) -> bool:
    """Whether a tensor is named like another layer's, in a layer that the model does not have."""
    words, base = name.split("."), getattr(model, "base_model_prefix", "")
    for path in (words, [base, *words], words[1:]):
        if re.sub("[0-9]+", "#", ".".join(path)) in kinds:
            module = model
            for word in path:
                is_index = isinstance(module, torch.nn.ModuleList) and word.isdigit()
                if is_index and int(word) >= len(module):
                    return True
                module = getattr(module, word, None)
    return False


def tied_names(model: Any, config: dict[str, Any]) -> dict[str, set[str]]:
    """For each name, all names of the same tensor."""
    inner = (value for value in config.values() if isinstance(value, dict))
    # T5 ties its head whatever the config says, and would put the embedding in a lost one's place.
    is_untied = config.get("tie_word_embeddings") is False and not any(
        value.get("tie_word_embeddings") for value in inner
    )
    groups: dict[object, set[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        alone = is_untied and name == "lm_head.weight"
        groups.setdefault(name if alone else id(tensor), set()).add(name)
    return {name: group for group in groups.values() for name in group}


def _transposed_by_quantizing(model: Any, shapes: Shapes, config: dict[str, Any]) -> Shapes:
    """GPT-2's Conv1D has its inputs first, but a quantizer stores it as a linear layer."""
    if not config.get("quantization_config"):
        return {}
    modules = model.named_modules()
    wanted = {
        f"{n}.weight": list(m.weight.shape) for n, m in modules if type(m).__name__ == "Conv1D"
    }
    return {name: shape for name, shape in wanted.items() if shapes.get(name) == shape[::-1]}


def _load_in_diffusers(model: Any, shapes: Shapes) -> Loaded:
    """The model renames its old attention weights, and may drop an optional part."""
    found = dict(shapes)
    model._fix_state_dict_keys_on_load(found)
    return _compare(found, model.state_dict())


def _compare(found: Shapes, wanted: dict[str, Any]) -> Loaded:
    misshapen = {
        name: (shape, wanted[name].shape)
        for name, shape in found.items()
        if name in wanted and tuple(shape) != wanted[name].shape
    }
    return wanted.keys() - found.keys(), misshapen, found.keys() - wanted.keys()


def _load_in_transformers(model: Any, shapes: Shapes) -> Loaded:
    """Load the shapes with transformers' own loader, with all its renames and fusions."""
    from transformers import conversion_mapping, core_model_loading, modeling_utils

    settings = modeling_utils.LoadStateDictConfig(
        device_map={"": torch.device("meta")},
        weight_mapping=conversion_mapping.get_model_conversion_mapping(model),
    )
    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    info, _ = core_model_loading.convert_and_load_state_dict_in_model(model, state, settings)
    misshapen = {name: (has, wants) for name, has, wants in sorted(info.mismatched_keys)}
    return set(info.missing_keys), misshapen, set(info.unexpected_keys)


def _load_in_transformers_4(model: Any, shapes: Shapes, old_endings: dict[str, str]) -> Loaded:
    wanted, base = model.state_dict(), f"{model.base_model_prefix}."
    found = {}
    for stored, shape in shapes.items():
        renames = getattr(model, "_checkpoint_conversion_mapping", {}).items()
        renamed = (re.sub(old, new, stored) for old, new in renames if re.search(old, stored))
        name = next(renamed, stored)
        endings = (name.removesuffix(a) + b for a, b in old_endings.items() if name.endswith(a))
        name = next(endings, name)
        tries = (stored, name, base + name, name.removeprefix(base))
        found[next((each for each in tries if each in wanted), stored)] = shape
    return _compare(found, wanted)
