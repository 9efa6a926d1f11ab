"""Gives a fine-tune what it never had, from its base: a vision tower, and layers for drafting.

transformers leaves those parts out when it loads a model for training. A weight that the run did
have is never taken from the base, so a hole in a checkpoint stays an error.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from ckptcore.errors import OptionError, SourceError
from ckptcore.formats.assets import find_config
from ckptcore.formats.hf.index import has_weights
from ckptcore.models.model import Model
from ckptcore.models.names.translation import rename
from ckptcore.models.names.wrappers import Prefix
from ckptcore.models.text_only import LANGUAGE_MODEL, as_language_model, as_text_model
from ckptcore.quantization import detect
from ckptcore.report import Report
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input, load

FindBase = Callable[[], Model | None]


def add_base_parts(model: Model, source: Input, context: Context) -> Model:
    find_base = cache(partial(_find_base, model, source, context))  # most jobs never ask
    model = _add_vision_tower(model, find_base, context.report)
    if context.options.naming != "published" or source.selection.state:
        return model
    model = _add_extra_layers(model, find_base, context.report)
    return _spell_as_released(model, find_base, context)


def _find_base(model: Model, source: Input, context: Context) -> Model | None:
    """The model of `--base` or `--assets`, if that has weights and is of this model's type."""
    options = context.options
    url = options.base or next((f.url for f in context.assets if has_weights(f)), None)
    if url is None or url == source.checkpoint.url:
        return None
    # A quantized release gives plain parts to a plain fine-tune.
    update = {
        "dequantize": not detect.marks(model.stored),
        "quantize": None,
        "source_names": None,
        "run_folder": None,
    }
    quiet = replace(context, options=options.model_copy(update=update), report=Report())
    try:
        base = load(url, quiet, source)
    except (OptionError, SourceError) as error:  # as after a download of the small files alone
        cause = f"The export gets no part from its base, which cannot be read: {error.cause}"
        context.report.warn(cause, error.remedy)
        return None
    own_type = base.found_config.config.get("model_type") if base.found_config else None
    return base.model if own_type == model.config.get("model_type") else None


def _add_vision_tower(model: Model, find_base: FindBase, report: Report) -> Model:
    if not ((text := as_text_model(model)) and (inside := as_language_model(model))):
        return model
    if (base := find_base()) is None:
        report.note(f"Config: that of {text.architecture.name}, since the run has no vision tower")
        return text
    live = base.architecture.pretrained.to_live(base.published.tensors).tensors
    tower = {
        name: node
        for name, node in live.items()
        if not (
            name.startswith((f"{LANGUAGE_MODEL}.", "lm_head."))
            or base.architecture.is_extra_layer(name)
        )
    }
    report.note(
        f"The run trained only the language model. {len(tower)} tensors are from {base.url}"
    )
    return replace(inside, stored={**inside.stored, **tower})


def _add_extra_layers(model: Model, find_base: FindBase, report: Report) -> Model:
    is_extra = model.architecture.is_extra_layer
    if not model.architecture.extra_layer_keys or any(map(is_extra, model.published.tensors)):
        return model
    if (base := find_base()) is None:
        return model
    own, theirs = model.published.tensors, base.published.tensors
    extra = {name: node for name, node in theirs.items() if is_extra(name)}
    if not extra or any(own[name].shape != theirs[name].shape for name in own.keys() & theirs):
        return model
    report.note(f"{len(extra)} tensors for multi-token prediction are from {base.url}")
    if model.naming:
        return model.with_published(own | extra)
    return replace(model, stored=model.as_saved.tensors | extra, prefix=Prefix())


def _spell_as_released(model: Model, find_base: FindBase, context: Context) -> Model:
    """transformers 5 drops a level from some towers' names, and no other loader reads that."""
    pretrained = model.architecture.pretrained
    if not model.architecture.facts.old or model.naming:
        return model
    if base := find_base():
        spellings = pretrained.older_spellings(base.as_saved.tensors)
    elif context.options.quantize or _is_of_version_4(model, context):  # vLLM needs these
        spellings = pretrained.version_4_spellings(model.as_saved.tensors)
    else:
        return model
    saved = rename(model.as_saved.tensors, lambda name: spellings.get(name, name)).tensors
    return (
        replace(model, stored=saved, prefix=Prefix())
        if saved.keys() != model.as_saved.tensors.keys()
        else model
    )


def _is_of_version_4(model: Model, context: Context) -> bool:
    found = find_config(context.assets)
    configs = (model.config, found.config if found else {})
    return any(str(each.get("transformers_version")).startswith("4.") for each in configs)
