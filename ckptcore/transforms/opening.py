"""A source together with the config and tokenizer around it, and the model that it holds."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.documents import read_json
from ckptcore.errors import OptionError
from ckptcore.formats import detection
from ckptcore.formats.assets import with_assets
from ckptcore.formats.megatron import to_config
from ckptcore.formats.meta import params as meta_params
from ckptcore.models import hf_config
from ckptcore.models.model import Model, model_of, naming_of
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.transforms.select import select


def open_selected(url: str, selection: str, assets: str | None = None) -> Checkpoint:
    """A selection of a checkpoint with its config, and no other transform."""
    checkpoint, folders = open_with_assets(url, assets)
    state = select(checkpoint, selection)
    if state.args and not state.config:  # its names need none, and the caller may have one
        with suppress(OptionError):
            return with_config(state, folders)
        return state
    return state if selection == "all" else with_config(state, folders)


def open_with_assets(url: str, assets: str | None) -> tuple[Checkpoint, list[Folder]]:
    url, inputs = urls.normalize(url), Inputs()
    source = detection.open_source(url, inputs)
    folders = [*given_assets(assets, inputs), *folders_around(source, url, inputs)]
    return with_assets(source, folders), folders


def folders_around(source: Checkpoint, given: str, inputs: Inputs) -> list[Folder]:
    """The checkpoint's own, and up from there to the `given` one."""
    found = [source.url, urls.join(source.url, "huggingface"), detection.outer_folder(source.url)]
    while found[-1].startswith(urls.join(given, "")) and found[-1] != given:
        found.append(urls.parent(found[-1]))
    found += source.beside
    return [Folder(url, inputs) for url in dict.fromkeys(found) if inputs.allows(url)]


def given_assets(assets: str | None, inputs: Inputs) -> list[Folder]:
    folders = [Folder(urls.or_hub(os.fspath(assets)), inputs)] if assets else []
    if folders and not folders[0].entries:
        raise OptionError(f"--assets {assets} is no folder and no model of the Hub, or is empty.")
    return folders


def with_config(
    model: Checkpoint, folders: Sequence[Folder] = (), settings: Sequence[str] = ()
) -> Checkpoint:
    """With its config as the later steps expect it, and with the `settings` of --set.

    Without a config.json, one is made of Megatron's arguments, or of a params.json: the
    checkpoint's own, or one in `folders`.
    """
    if model.args:
        return _with_args(model, settings)
    if not model.config and not model.params and naming_of(model.tensors, None, model.naming)[0]:
        model = replace(model, params=_params_in(folders))
    if not model.config and model.params:
        note = "Config: made from params.json and what is known of that Llama release"
        model = replace(
            model,
            config=meta_params.to_config(model.params, model.tensors),
            notes=[*model.notes, note],
            warnings=[*model.warnings, *meta_params.warnings(model.params)],
        )
        return overridden(model, settings)
    model = overridden(model, settings)
    return replace(model, config=model.config and hf_config.for_export(model.config, ()))


def _with_args(model: Checkpoint, settings: Sequence[str]) -> Checkpoint:
    run = to_config.Trained(model.url, model.tensors, model.args)
    chosen, notes, warnings = hf_config.overridden({}, settings), [], []
    if not model.config:
        model = replace(model, config=to_config.made(run, chosen))
        notes.append("Config: made from Megatron's arguments")
        warnings.append("Megatron does not record token ids: give eos_token_id with --set.")
    config = hf_config.for_export(overridden(model, settings).config or {}, ())
    warnings = [w for w in warnings if "eos_token_id" not in config]
    warnings += to_config.check(run, config, chosen)
    if not model.args.num_layers:
        warnings.append(
            f"{model.url} does not have the run's settings, so config.json is not held against "
            "them, and neither rotary_interleaved nor zero-centred norms would be noticed."
        )
    return replace(
        model,
        config=to_config.with_extra_layers(run, config),
        notes=[*model.notes, *notes],
        warnings=list(dict.fromkeys([*model.warnings, *warnings])),
    )


def _params_in(folders: Sequence[Folder]) -> dict[str, Any] | None:
    for folder in folders:
        if meta_params.FILE in folder.names:
            entry = folder.file(meta_params.FILE)
            return meta_params.tidy(read_json(entry), entry.url)
    return None


def overridden(checkpoint: Checkpoint, settings: Sequence[str]) -> Checkpoint:
    if not settings:
        return checkpoint
    config = hf_config.overridden(checkpoint.config or {}, settings)
    hf_config.check_types(config, "--set", OptionError)
    return replace(checkpoint, config=config)


def as_model(checkpoint: Checkpoint, like: Model | None = None) -> Model:
    """The selected tensors as a model: of the checkpoint's config, or else of `like`'s."""
    known = like.architecture if like else checkpoint.config
    return model_of(checkpoint.url, checkpoint.tensors, known, checkpoint.naming)
