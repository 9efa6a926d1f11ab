"""Opens the checkpoints that a job reads. One that holds a LoRA adapter is opened as its model."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.config import lookup
from ckptcore.errors import OptionError, SourceError
from ckptcore.formats.assets import shared_by_run, with_assets
from ckptcore.job.options import Job
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.node import Node
from ckptcore.transforms.dequantize import dequantize
from ckptcore.transforms.lora import adapter as peft
from ckptcore.transforms.lora import settings as lora_settings
from ckptcore.transforms.lora.adapter import Adapter
from ckptcore.transforms.lora.merge import with_adapter
from ckptcore.transforms.opening import folders_around, given_assets, with_config
from ckptcore.transforms.select import select

Open = Callable[[str, Inputs], Checkpoint]

_PEFT_WORDS = re.compile(r"lora|base_model|base_layer")


class Opened(NamedTuple):
    checkpoint: Checkpoint
    folders: list[Folder]  # its own, in which its side files may be


class JobInputs(NamedTuple):
    job: Job
    inputs: Inputs
    open_source: Open

    def open(self, url: str) -> Opened:
        checkpoint = self.open_source(url, self.inputs)
        folders = folders_around(checkpoint, url, self.inputs)
        if self.job.dequantize:
            given = given_assets(self.job.assets, self.inputs)
            run = shared_by_run(self.job.run_folder, [*given, *folders], self.inputs)
            configs = (with_assets(checkpoint, each).config for each in (folders, given, run))
            checkpoint = dequantize(checkpoint, *configs)
        return Opened(checkpoint, folders)

    def model(self, url: str, selection: str, like: Checkpoint) -> Checkpoint:
        """Another checkpoint of the model `like`, with any adapter of its own merged."""
        checkpoint, folders = self.open(url)
        if like.own_model:  # of which all is exported, as it is stored
            checkpoint = replace(checkpoint, own_model=None)
        model = replace(select(checkpoint, selection), config=like.config)
        if model.args and model.config:
            model = with_config(model, settings=self.job.set)
        model = self.merged_or_adapter(model, folders)
        if model.adapter:
            raise OptionError(f"{url} is an adapter alone. Pass --base to merge it first.")
        return model

    def merged_or_adapter(self, model: Checkpoint, folders: list[Folder]) -> Checkpoint:
        """A selected model with its own adapter merged; or, with `.adapter` set, that alone."""
        job = self.job
        if not peft.is_lora(model.tensors) or self._wants_stored_names():
            return self._without_lora(model, folders)
        adapter = peft.taken_apart(model.tensors, model.url)
        settings, document, note = lora_settings.found_for(adapter, folders, job.lora_alpha)
        model, is_whole = replace(model, notes=[*model.notes, note]), adapter.has_base()
        base = self._base(job.base) if job.base else None

        def saved(like: Checkpoint) -> dict[str, Node]:
            return peft.as_saved(model.tensors, model.url, is_whole, settings.bias, _tokens(like))

        if job.to == "peft" or not (is_whole or base):
            if is_whole:
                settings.refuse_variants(model.url, has_own_base=False)
            return _alone(replace(model, tensors=saved(model)), document)
        settings.refuse_variants(model.url, has_own_base=not base)
        if base:
            adapter, warnings = peft.taken_apart(saved(base), model.url), base.warnings
            model = replace(model, tensors=base.tensors, naming=base.naming, params=base.params)
            model = replace(model, args=base.args, warnings=[*model.warnings, *warnings])
        else:
            model = replace(model, tensors=adapter.others | _new(adapter))
            adapter = replace(adapter, others={})
        return with_adapter(with_config(model, folders, job.set), adapter, settings)

    def _base(self, url: str) -> Checkpoint:
        base = with_assets(*self.open(url))
        if base.is_diff:
            raise OptionError(f"--base {url} is a weight diff, and no model.")
        return select(base, "model")

    def with_lora(self, base: Checkpoint, url: str) -> Checkpoint:
        """For `--lora`."""
        checkpoint, folders = self.open(url)
        if not checkpoint.tensors:
            raise SourceError(f"The adapter {url} is empty: it has no tensors.")
        tensors = select(checkpoint, "model").tensors
        if not peft.is_lora(tensors) and (found := lora_settings.stored(folders)):
            lora_settings.LoraSettings.parse(*found).refuse_variants(url, has_own_base=False)
        adapter = peft.taken_apart(tensors, checkpoint.url)
        settings, _, note = lora_settings.found_for(adapter, folders, self.job.lora_alpha)
        settings.refuse_variants(checkpoint.url, has_own_base=False)
        saved = peft.as_saved(
            tensors, checkpoint.url, adapter.has_base(), settings.bias, _tokens(base)
        )
        base = replace(base, notes=[*base.notes, note])
        return with_adapter(base, peft.taken_apart(saved, checkpoint.url), settings)

    def _wants_stored_names(self) -> bool:
        job = self.job
        edits = (*job.include, *job.exclude, *job.rename)
        is_asked = job.names == "stored" or any(map(_PEFT_WORDS.search, edits))
        return is_asked and job.to != "peft" and not job.base

    def _without_lora(self, model: Checkpoint, folders: list[Folder]) -> Checkpoint:
        """PEFT's other kinds of adapter are only ever copied."""
        job, names = self.job, model.tensors
        is_peft = all(name.startswith((peft.PREFIX, "prompt_")) for name in names)
        if is_peft and not self._wants_stored_names() and (found := lora_settings.stored(folders)):
            if job.base or any(".base_layer." in name or "embed_tokens" in name for name in names):
                lora_settings.LoraSettings.parse(*found).refuse_variants(
                    model.url, has_own_base=False
                )
            return _alone(model, found[0])
        if (
            job.to == "peft"
            or job.base
            or (job.lora_alpha and not (job.lora or peft.is_lora(names)))
        ):
            raise OptionError(
                f"{model.url} holds no LoRA adapter, which --to peft, --base and --lora-alpha need."
            )
        return model


def _tokens(model: Checkpoint) -> int | None:
    config = model.config or {}
    size = lookup(config, "vocab_size") or lookup(config, "text_config.vocab_size")
    return size if isinstance(size, int) else None


def _new(adapter: Adapter) -> dict[str, Node]:
    return {name: node for name, node in adapter.copies.items() if name not in adapter.others}


def _alone(model: Checkpoint, document: dict[str, object]) -> Checkpoint:
    base = document.get("base_model_name_or_path") or "the model that it was trained on"
    note = f"This is an adapter alone, for {base}. To merge it, pass --base with that model"
    return replace(model, adapter=document, config=None, notes=[*model.notes, note])
