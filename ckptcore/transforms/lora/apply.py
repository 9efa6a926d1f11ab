"""Decides what becomes of each adapter of a job: it is merged, exported alone, or left as it is."""

from dataclasses import replace
from typing import Any

from ckptcore.errors import OptionError, SourceError
from ckptcore.formats import registry
from ckptcore.formats.peft import files, keys
from ckptcore.formats.peft.settings import LoraSettings, stored_settings
from ckptcore.models.architecture import identify
from ckptcore.models.config.overrides import set_keys
from ckptcore.models.evidence import hold_against_config
from ckptcore.models.model import Model
from ckptcore.models.recognition import recognize
from ckptcore.storage import urls
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input, load
from ckptcore.transforms.lora.base import (
    digest_of,
    find_base,
    refuse_trained_base,
    refuse_wrong_base,
)
from ckptcore.transforms.lora.merge import merge_adapter
from ckptcore.transforms.lora.named_base import choose_base
from ckptcore.transforms.lora.own_weights import take_own_weights
from ckptcore.transforms.lora.read import TrainedAdapter, read_adapter


def apply_own_adapter(loaded: Input, context: Context) -> Model:
    """The input's model with its own adapter merged, or that adapter alone if there is no base."""
    options, model = context.options, loaded.model
    names = keys.with_peft_spelling(model.stored) if options.base else model.stored
    if not (keys.is_lora(names) or model.settings.named_base):
        return _without_factors(loaded, context)
    trained = read_adapter(loaded, [*loaded.own_folders, *loaded.run_folders], context)
    is_whole, base = trained.adapter.has_base(), choose_base(loaded.checkpoint, context)
    if options.to == "peft" or not (is_whole or base):
        saved = _take_adapter_out(loaded, trained, context) if is_whole else trained.as_saved({})
        alone = _alone(model, saved, trained.document, context)
        return replace(alone, side_files=trained.side_weights)
    if base:
        if not options.base:
            context.report.note(f"Base: {base}, which the run's settings name")
        return _merge_into(_load_base(base, loaded, context), trained, context)
    return _merge_in_place(model, trained, context)


def apply_lora(model: Model, url: str, source: Input, context: Context) -> Model:
    """`model` with the adapter at `url` merged."""
    loaded = load(url, context, source)
    return _merge_into(model, read_adapter(loaded, loaded.own_folders, context), context)


def _take_adapter_out(loaded: Input, trained: TrainedAdapter, context: Context) -> dict[str, Node]:
    """For `--to peft`. Only the base shows whether other weights were trained or resized too."""
    trained.settings.refuse_variants(loaded.model.url, has_own_base=False)
    base = find_base(loaded, trained, context)
    if base is None:
        context.report.note(
            "The other weights are taken to be frozen. --assets BASE would check that"
        )
    saved = trained.as_saved(base.config if base else loaded.model.config)
    if base:
        refuse_trained_base(base, trained.adapter, saved)
    return saved


def _load_base(url: str, source: Input, context: Context) -> Model:
    if context.open(url).is_diff:
        raise OptionError(f"--base {url} is a weight diff, and no model.")
    base = load(url, context, source)
    beside = find_adapter_beside(base, context)
    is_another = beside and urls.parent(beside) != source.checkpoint.url
    if keys.is_lora(base.model.stored) or base.model.settings.named_base or is_another:
        raise OptionError(
            f"--base {url} holds an adapter itself.",
            "To merge both adapters, give the base as the source and this adapter with --lora.",
        )
    _hold_assets_against_base(source, base, context)
    return base.model


def _hold_assets_against_base(source: Input, base: Input, context: Context) -> None:
    """Without a config of its own, the run had the base's. That of `--assets` must agree."""
    options, used, own = context.options, source.found_config, base.found_config
    is_from_assets = used and urls.parent(used.url) in (folder.url for folder in context.assets)
    if own and is_from_assets and not options.prefer_assets:
        fixed = set_keys(options.set)
        hold_against_config(source.model.config, own.config, own.url, fixed, context.report)


def _merge_into(base: Model, trained: TrainedAdapter, context: Context) -> Model:
    url = trained.adapter.url
    trained.settings.refuse_variants(url, has_own_base=False)
    refuse_wrong_base(base, trained, context)
    if trained.adapter.has_base():
        base = take_own_weights(base, trained.adapter)
    adapter = keys.take_apart(
        trained.as_saved(base.config) | _trained_beside(trained, context), url
    )
    merged = merge_adapter(base, adapter, trained.settings, context.report)
    heads = {name: file for name, file in trained.side_weights.items() if name in files.VALUE_HEADS}
    adapters = (*base.adapters, digest_of(trained.adapter))
    return replace(merged, side_files={**base.side_files, **heads}, adapters=adapters)


def _trained_beside(trained: TrainedAdapter, context: Context) -> dict[str, Node]:
    tensors: dict[str, Node] = {}
    for name, entry in trained.side_weights.items():
        if name in files.TRAINED_BESIDE:
            beside = context.open(entry.url).tensors
            context.report.note(f"Merged {len(beside)} trained tensors of {entry.url}")
            tensors |= {keys.PREFIX + key.removeprefix(keys.PREFIX): t for key, t in beside.items()}
    return tensors


def _merge_in_place(model: Model, trained: TrainedAdapter, context: Context) -> Model:
    """For a checkpoint that holds the frozen base too."""
    adapter = trained.adapter
    trained.settings.refuse_variants(model.url, has_own_base=True)
    base = recognize(model.url, adapter.copies | adapter.others, model.config, registry.namings())
    merged = merge_adapter(base, replace(adapter, others={}), trained.settings, context.report)
    return replace(merged, adapters=(digest_of(adapter),))


def _without_factors(loaded: Input, context: Context) -> Model:
    """For a plain model, which may have an adapter beside it, or another kind of PEFT adapter."""
    options, model = context.options, loaded.model
    is_peft = all(name.startswith((keys.PREFIX, "prompt_")) for name in model.stored)
    if is_peft and (found := stored_settings(loaded.own_folders)):  # it can only be copied
        if options.base or any(".base_layer." in n or "embed_tokens" in n for n in model.stored):
            LoraSettings.parse(*found).refuse_variants(model.url, has_own_base=False)
        return _alone(model, model.stored, found[0], context)
    beside = find_adapter_beside(loaded, context)
    if beside and (options.to == "peft" or options.base):
        raise OptionError(
            f"{model.url} holds both a whole model and an adapter.",
            f"For the adapter alone, give {beside} as the source.",
        )
    if beside:
        return apply_lora(model, beside, loaded, context)
    if options.to == "peft" or options.base or (options.lora_alpha and not options.lora):
        raise OptionError(
            f"{model.url} holds no LoRA adapter, which --to peft, --base and --lora-alpha need."
        )
    return model


def find_adapter_beside(loaded: Input, context: Context) -> str | None:
    """The adapter that `from_pretrained` would apply to the weights of this folder."""
    folder, checkpoint = loaded.own_folders[0], loaded.checkpoint
    name = files.adapter_file(folder)
    if not name or checkpoint.file or not checkpoint.is_pretrained:
        return None
    url = urls.join(folder.url, name)
    if {url, folder.url} & set(context.options.lora):
        return None
    if files.is_merged_already(folder):
        context.report.note(f"{url} is not applied: its trainer saves it beside the merged model")
        return None
    found = stored_settings([folder])
    if found and "inference_mode" not in found[0]:  # which PEFT itself always writes
        raise SourceError(
            f"{folder.url} holds a whole model and an adapter that PEFT did not save, so the "
            "model may or may not have that adapter merged already.",
            "If it has, give the model's weights file or index as the source. If it has not, add "
            f"--lora {url}.",
        )
    return url


def _alone(model: Model, tensors: Tensors, document: dict[str, Any], context: Context) -> Model:
    base = document.get("base_model_name_or_path") or "the model that it was trained on"
    context.report.note(
        f"This is an adapter alone, for {base}. To merge it, pass --base with that model"
    )
    return Model(model.url, tensors, identify({}), adapter_config=document)
