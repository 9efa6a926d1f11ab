"""Step 1: open a checkpoint as a model. Every input of a job comes through `load`.

`diff` and `load_into` use it too, so that they see the same model as `convert`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.errors import OptionError
from ckptcore.formats import assets, registry
from ckptcore.formats.placeholders import refuse_empty_adapter
from ckptcore.formats.provenance import Provenance, provenance_of
from ckptcore.formats.step_folder import read_whole_step
from ckptcore.job.options import Options
from ckptcore.models.config.overrides import apply_overrides, set_keys, values_of
from ckptcore.models.evidence import settle
from ckptcore.models.model import Model
from ckptcore.models.recognition import find_naming, recognize
from ckptcore.report import Report
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.dequantize import dequantize
from ckptcore.transforms.lora.named_base import base_folders, choose_base
from ckptcore.transforms.select import Selection, select
from ckptcore.transforms.source_names import apply_source_names
from ckptcore.transforms.unknown_settings import judge_unknown_settings


@dataclass(frozen=True)
class Input:
    """One checkpoint of a job, and the model in it.

    Attributes:
        url: As the job gives it.
        selection: Where the model lay in the checkpoint, and the training state around it.
        folders: Where the model's side files are looked for, in order.
        run_folders: The folder of the training run, if that is among `folders`.
        own_folders: The checkpoint's own folders among `folders`.
        found_config: The first config.json in `folders`, as that file has it.
    """

    url: str
    checkpoint: Checkpoint
    model: Model
    selection: Selection
    folders: list[Folder]
    own_folders: list[Folder]
    run_folders: list[Folder]
    found_config: assets.FoundConfig | None
    provenance: Provenance


def load_source(url: str, context: Context) -> Input:
    """The job's source, with the config that the export is to have."""
    options = context.options
    if context.is_export and context.open(url).is_diff:
        raise OptionError(
            f"{url} is a weight diff, which means nothing without its base.",
            f"Give the base as the source: ckptflow convert BASE DEST --diff {url}",
        )
    adapters = [folder for lora in reversed(options.lora) for folder in context.own_folders(lora)]
    trained = _with_run_folder([*adapters, *context.own_folders(url)], context)
    folders = [*context.assets, *trained] if options.prefer_assets else [*trained, *context.assets]
    folders += base_folders(context.open(url), context)
    like = _base_for_config(context.open(url), folders, context)
    return _load(
        url, _selection(context.open(url), options), folders, like, context, context.report
    )


def _selection(source: Checkpoint, options: Options) -> str:
    """A job that moves the optimizer selects the model alone.

    Only a DCP in the live names also keeps the other entries, such as the scheduler.
    """
    has_place = (options.to, options.naming) == ("dcp", "live")
    if options.moves_optimizer and (source.settings.extracts_model or not has_place):
        return "model"
    return options.selection


def _base_for_config(source: Checkpoint, folders: list[Folder], context: Context) -> Input | None:
    """An adapter has too few tensors to make a config from, so its base must make the config."""
    base = choose_base(source, context)
    if not (base and source.settings.named_base) or assets.find_config(folders):
        return None
    return _load(base, "model", context.own_folders(base), None, context, Report())


def load(url: str, context: Context, like: Input, selection: str = "model") -> Input:
    """Another input, which is taken to have the config of `like`, if that has one."""
    report = Report()  # its notes would be mistaken for the source's
    loaded = _load(
        url, selection, _with_run_folder(context.own_folders(url), context), like, context, report
    )
    context.report.extend(Report(warnings=report.warnings))
    return loaded


def _with_run_folder(nearer: list[Folder], context: Context) -> list[Folder]:
    return [*nearer, *assets.shared_by_run(context.options.run_folder, nearer, context.inputs)]


def _load(
    url: str,
    wanted: str,
    folders: list[Folder],
    like: Input | None,
    context: Context,
    report: Report,
) -> Input:
    may_move = context.options.moves_optimizer and not like
    checkpoint = _read(url, may_move or (wanted == "all" and not like), context)
    own = context.own_folders(url)
    report.extend(checkpoint.report)
    refuse_empty_adapter(checkpoint, own[0])
    if context.options.dequantizes:
        checkpoint = dequantize(checkpoint, [*own, *folders, *context.assets], context.report)
    found = assets.find_config(folders)
    config = _given_config(found, like, report)
    config = checkpoint.settings.config_of_run(checkpoint.tensors, config, report)
    notes = Report()
    selection = select(checkpoint, wanted, config, notes if may_move else report)
    selection = replace(selection, notes=notes)
    settings = _find_settings(selection, folders, bool(config), context)
    judge_unknown_settings(settings, checkpoint.url, context, report)
    config = config or _make_config(settings, selection.tensors, wanted, context, report)
    config = apply_overrides(config, context.options.set)
    tensors = apply_source_names(selection, config, like.selection if like else None, context)
    model = recognize(checkpoint.url, tensors, config, registry.namings(), settings.naming)
    _hold_against_settings(model, settings, context, report)
    run = [folder for folder in folders if folder.url == context.options.run_folder]
    provenance = provenance_of(own[0])
    model = replace(model, settings=settings, adapters=provenance.adapters)
    return Input(url, checkpoint, model, selection, folders, own, run, found, provenance)


def _read(url: str, is_whole_state: bool, context: Context) -> Checkpoint:
    checkpoint = context.open(url)
    if not (is_whole_state and context.is_export):
        return checkpoint
    return read_whole_step(
        checkpoint, url, context.own_folders(url), context.open, context.options.to
    )


def _given_config(found: assets.FoundConfig | None, like: Input | None, report: Report) -> Config:
    if like and like.model.architecture.model_type:
        return like.model.config
    if found:
        report.note(f"Config: {found.url}")
    return found.config if found else {}


def _find_settings(
    selection: Selection, folders: Sequence[Folder], has_config: bool, context: Context
) -> TrainerSettings:
    """The format's own settings, or else those of a file beside a model in a trainer's names."""
    own = selection.settings
    if own.is_stored or not find_naming(selection.tensors, None, registry.namings(), own.naming)[0]:
        return own
    # A base's settings file says nothing of the run, so it only stands in for a missing config.
    places = [folder for folder in folders if not (has_config and folder in context.assets)]
    found = (source.find_settings(places) for source in registry.sources().values())
    return next(filter(None, found), own)


def _make_config(
    settings: TrainerSettings, tensors: Tensors, wanted: str, context: Context, report: Report
) -> dict[str, Any]:
    options = context.options
    if settings.named_base:
        return {}
    try:
        return settings.make_config(tensors, values_of(options.set), report) or {}
    except OptionError:
        is_resharded = options.naming == settings.naming and not options.target.needs_config
        if context.is_export and wanted != "all" and not is_resharded:
            raise
        return {}


def _hold_against_settings(
    model: Model, settings: TrainerSettings, context: Context, report: Report
) -> None:
    if not model.config:
        return
    statements = settings.statements(model.stored, model.config, report)
    relevant = (each for each in statements if context.is_export or each.is_size)
    settle(model.config, relevant, set_keys(context.options.set), report)
