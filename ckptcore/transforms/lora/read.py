"""Reads an input as an adapter: its factors, its settings, and the weights trained beside it."""

from dataclasses import dataclass
from typing import Any

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.peft import files, keys
from ckptcore.formats.peft.keys import Adapter
from ckptcore.formats.peft.settings import (
    Document,
    LoraSettings,
    find_settings,
    settings_in_header,
    stored_settings,
)
from ckptcore.formats.placeholders import where_the_weights_are
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Node
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input
from ckptcore.transforms.lora import native
from ckptcore.transforms.lora.named_base import locate

_COMPONENTS = ("unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3")


@dataclass(frozen=True)
class TrainedAdapter:
    """An adapter with all that its checkpoint says about it.

    Attributes:
        tensors: Everything that the checkpoint has of the PEFT model, under PEFT's keys.
        document: The settings as adapter_config.json has them.
        side_weights: The files with weights that were trained beside the adapter.
    """

    tensors: dict[str, Node]
    adapter: Adapter
    document: dict[str, Any]
    settings: LoraSettings
    side_weights: dict[str, Entry]

    def as_saved(self, config: Config) -> dict[str, Node]:
        """What `PeftModel.save_pretrained` would write. `config` is the base's."""
        size = lookup(config, "vocab_size") or lookup(config, "text_config.vocab_size")
        return keys.as_saved(
            self.tensors,
            self.adapter.url,
            self.adapter.has_base(),
            self.settings.bias,
            size if isinstance(size, int) else None,
        )


def read_adapter(loaded: Input, folders: list[Folder], context: Context) -> TrainedAdapter:
    """`folders` may have the adapter's settings. No other input's folder may be among them."""
    if loaded.model.settings.named_base:
        return _read_native(loaded, context)
    url, tensors = loaded.checkpoint.url, keys.with_peft_spelling(loaded.model.stored)
    found = stored_settings(folders)
    if found and not keys.is_lora(tensors):
        LoraSettings.parse(*found).refuse_variants(url, has_own_base=False)
    adapter = keys.take_apart(tensors, url)
    _refuse_empty(adapter, loaded)
    found = _header_settings(adapter, loaded) or found
    alpha = context.options.lora_alpha
    document, origin = find_settings(
        _unwrapped(tensors, url), found, folders, alpha, context.report
    )
    side_weights = _side_weights(loaded.own_folders, adapter)
    return TrainedAdapter(
        tensors, adapter, document, LoraSettings.parse(document, origin), side_weights
    )


def _read_native(loaded: Input, context: Context) -> TrainedAdapter:
    """An adapter that has a trainer's own names and settings."""
    model, url, named = loaded.model, loaded.checkpoint.url, loaded.model.settings.named_base
    assert named
    own = model.settings.extract_adapter(model.stored)
    alpha, origin = native.choose_alpha(own, context.options.lora_alpha, url)
    context.report.note(f"LoRA: alpha {alpha:g}, from {origin}")
    tensors = native.to_peft_tensors(own, model)
    adapter = keys.take_apart(tensors, url)
    document = native.to_peft_settings(adapter.parts, alpha, named.release or named.weights)
    if context.options.to == "peft" and named.weights not in (None, named.release):
        context.report.note(
            f"The adapter fits the weights of {named.weights}, which its run loaded"
        )
    # PEFT can load only the release, but a base is held against the weights that the run loaded.
    weights = locate(named.weights, loaded.checkpoint, context) or named.weights
    settings = LoraSettings.parse(document | {"base_model_name_or_path": weights}, origin)
    return TrainedAdapter(tensors, adapter, document, settings, {})


def _unwrapped(tensors: dict[str, Node], url: str) -> Adapter:
    """The adapter under the PEFT model's own names, if a wrapper holds that model."""
    inside = {name.partition(keys.PREFIX)[2] or name: node for name, node in tensors.items()}
    return keys.take_apart(inside, url)


def _refuse_empty(adapter: Adapter, loaded: Input) -> None:
    empty = [m for m, parts in adapter.parts.items() if any(not p.numel for p in parts.values())]
    if empty or not adapter.parts:
        which = f"for {some(empty, 3)}" if empty else "of LoRA factors"
        raise SourceError(
            f"The adapter {adapter.url} is empty {which}, as when a sharded model is saved without "
            "being gathered.",
            where_the_weights_are(loaded.checkpoint),
        )


def _header_settings(adapter: Adapter, loaded: Input) -> Document | None:
    """A pipeline's file has the factors and the settings of each component under its name."""
    found = sorted({module.partition(".")[0] for module in adapter.parts})
    is_pipeline = set(found) <= set(_COMPONENTS)
    if is_pipeline and len(found) > 1:
        raise OptionError(
            f"{adapter.url} has adapters for several models of a pipeline, and an export is one "
            "model.",
            "Merge each: give this file as the source, with that model as --base and one of "
            f"{some(f'--select {each}.' for each in found)}.",
        )
    entry = _only_file(loaded)
    component = loaded.selection.prefix or (f"{found[0]}." if is_pipeline else "")
    return settings_in_header(entry, component) if entry else None


def _only_file(loaded: Input) -> Entry | None:
    folder, named = loaded.own_folders[0], loaded.checkpoint.file
    names = [urls.name(named)] if named else [n for n in folder.names if n.endswith(".safetensors")]
    return folder.entries.get(names[0]) if len(names) == 1 else None


def _side_weights(folders: list[Folder], adapter: Adapter) -> dict[str, Entry]:
    """A checkpoint that has the whole model has its own copy of those weights."""
    folder = next((each for each in folders if files.adapter_file(each)), None)
    if folder is None or adapter.has_base():
        return {}
    files.refuse_unknown_weights(folder)
    return {name: folder.file(name) for name in files.SIDE_WEIGHTS if name in folder.names}
