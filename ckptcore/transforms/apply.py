"""From a job to the checkpoint that it exports: the transforms, in their order."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import CkptError, OptionError, SourceError, some
from ckptcore.formats import detection
from ckptcore.formats.assets import left_behind, refuse_stale_layers, shared_by_run, with_assets
from ckptcore.job import overrides
from ckptcore.job.options import Job
from ckptcore.models import hf_config
from ckptcore.models.check.judge import CheckResult
from ckptcore.models.model import Model
from ckptcore.models.names.naming import namings
from ckptcore.models.names.wrappers import Prefix
from ckptcore.models.ties import Tie
from ckptcore.quantization import detect
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.node import Tensors
from ckptcore.transforms import names
from ckptcore.transforms.cast import cast_all
from ckptcore.transforms.checking import Checked, about_placeholders, checked
from ckptcore.transforms.dequantize import without_quantization
from ckptcore.transforms.experts import split_experts
from ckptcore.transforms.following import following_weights, refuse_open_untying
from ckptcore.transforms.inputs import JobInputs, Open
from ckptcore.transforms.merging import merged
from ckptcore.transforms.nesting import Nest
from ckptcore.transforms.opening import as_model, given_assets, overridden, with_config
from ckptcore.transforms.quantize import quantized
from ckptcore.transforms.select import all_match, can_rename, filter_names, rename, select
from ckptcore.transforms.step_folder import with_trainer_state


class Transformed(NamedTuple):
    """
    Attributes:
        ties: The copies that `export` leaves out.
        dropped: The trainer's buffers that `export` has no name for, which should be zero.
    """

    source: Checkpoint
    export: Checkpoint
    checked: Checked
    ties: tuple[Tie, ...] = ()
    dropped: Tensors | None = None


def apply_transforms(
    job: Job, inputs: Inputs, open_source: Open = detection.open_source
) -> Transformed:
    reading = JobInputs(job, inputs, open_source)
    source, own = reading.open(job.source)
    if source.is_diff:
        raise OptionError(
            f"{job.source} is a weight diff, which means nothing without its base. Give the base "
            f"as the source: ckptflow convert BASE DEST --diff {job.source}"
        )
    if not source.tensors and any("adapter_config.json" in folder.names for folder in own):
        raise SourceError(f"The adapter {job.source} is empty: it has no tensors.")
    given = given_assets(job.assets, inputs)
    before, after = (reading.open(url).folders if url else [] for url in (job.lora, job.base))
    run = shared_by_run(job.run_folder, [*given, *before, *own], inputs)
    folders = [*given, *before, *own, *run, *after]
    state, steps = with_assets(source, folders), _Steps(job, source, folders, reading)
    if job.dequantize and detect.is_left_over(state.config or {}, state.tensors):
        state = without_quantization(state)
    if job.selection == "all":
        result = steps.state(select(with_trainer_state(state, own, reading), "all"))
    else:
        model = reading.merged_or_adapter(select(state, job.selection), [*own, *given, *run])
        result = steps.adapter(model) if model.adapter else steps.model(model)
    refuse_stale_layers(result.export, is_merged=bool(job.average or job.diff))
    left = [] if source.file else left_behind([*given, *own], result.export)
    export = _noted(result.export, f"Left behind: {some(left)}") if left else result.export
    result = _finished(result._replace(export=export), job)
    return result._replace(export=quantized(result.export, job)) if job.quantize else result


class _Steps(NamedTuple):
    job: Job
    source: Checkpoint
    folders: list[Folder]
    reading: JobInputs

    def adapter(self, adapter: Checkpoint) -> Transformed:
        """The export of an adapter alone."""
        job = self.job
        needs_model = (job.diff, job.lora, job.average, job.set, job.split_experts, job.file_map)
        if (
            any(needs_model)
            or job.quantize
            or job.verify == "model"
            or job.to not in ("hf", "peft")
        ):
            raise OptionError(f"{adapter.notes[-1]}, which these options need.")
        return Transformed(self.source, _edited(adapter, job, None, ""), Checked())

    def model(self, selected: Checkpoint) -> Transformed:
        """The export of a model alone."""
        job, whole = self.job, self._merged(selected)
        is_edited = bool(job.include or job.exclude or job.rename)
        model = _one_model(whole, job, may_choose=is_edited and job.naming not in namings())
        state = _with_first_names(whole, model, job)
        first, unfiltered = _renamed_model(model, state.tensors, job), state.tensors
        # Patterns that do not fit the first names are meant for the final ones.
        filters_first = all_match(state, (*job.include, *job.exclude))
        adds_head = job.naming == "stored" and not job.target.is_pretrained  # by its stored name
        renames_first = filters_first and can_rename(state, job.rename) and not adds_head
        if filters_first:
            state = filter_names(state, job.include, job.exclude)
        state = cast_all(state, job, unfiltered, first)
        if renames_first:
            state = rename(state, job.rename)
        if is_edited:
            first = replace(first, prefix=_prefix_left(first, state.tensors, job))
        state, ties = _with_final_names(state, first, job)
        if not filters_first:
            state = filter_names(state, job.include, job.exclude)
        if not renames_first:
            state = rename(state, job.rename)
        result = checked(model, whole, state.tensors, job)
        return Transformed(self.source, state, result, tuple(ties), names.dropped(model, job))

    def state(self, state: Checkpoint) -> Transformed:
        """The export of everything. Only a merge or --names reaches into the model."""
        job = self.job
        state = (
            with_config(state, (), job.set)
            if job.target.needs_config
            else overridden(state, job.set)
        )
        if job.naming != "stored":
            return self._state_with_names(state)
        if job.diff or job.lora or job.average:
            nest = Nest(state)
            whole = merged(with_config(nest.model, self.folders), self.reading)
            state = nest.holding(replace(whole, config=state.config and whole.config))
        if job.split_experts:
            state = replace(state, tensors=split_experts(state))
        tensors, _ = names.with_stored_head(state.tensors, state.config or {}, job)
        state = _noted(replace(state, tensors=tensors), *names.added(state.tensors, tensors))
        model, prefix = _model_inside(state)
        if model and not job.target.is_pretrained:
            state = _noted(state, *names.about_live(model, model.tensors))
        export = _edited(state, job, model, prefix)
        return Transformed(self.source, export, _as_it_lies(export, prefix, job))

    def _state_with_names(self, state: Checkpoint) -> Transformed:
        if self.source.own_model:
            raise OptionError(
                f"Only the model in {state.url} can be renamed, and not its optimizer: add "
                "--select model."
            )
        job, nest = self.job, Nest(state)
        whole = self._merged(nest.model)
        model = _one_model(whole, job, may_choose=False)
        named = _with_first_names(whole, model, job)
        first = _renamed_model(model, named.tensors, job)
        named, ties = _with_final_names(named, first, job)
        state = nest.holding(named, keeps_spelling=False)
        export = _edited(
            state, job, replace(first, tensors=named.tensors, prefix=Prefix()), nest.prefix
        )
        if job.target.is_pretrained and nest.prefix:
            result = _as_it_lies(export, nest.prefix, job)
        else:
            result = checked(model, whole, nest.inside(export), job)
        return Transformed(self.source, export, result, tuple(ties), names.dropped(model, job))

    def _merged(self, selected: Checkpoint) -> Checkpoint:
        model = with_config(selected, self.folders, self.job.set)
        model = replace(model, warnings=[*model.warnings, *about_placeholders(model)])
        model = overridden(merged(model, self.reading), self.job.set)
        refuse_open_untying(selected.config, model.config)
        return following_weights(model, [key for key, _ in map(overrides.split, self.job.set)])


def _noted(state: Checkpoint, *notes: str) -> Checkpoint:
    return replace(state, notes=[*state.notes, *notes])


def _one_model(selected: Checkpoint, job: Job, may_choose: bool) -> Model:
    """`may_choose` says that filters or renames may yet leave one of several."""
    model = as_model(selected)
    if model.prefix.rivals and job.naming != "stored" and not may_choose:
        prefixes = (selected.prefix + each for each in (model.prefix.strip, *model.prefix.rivals))
        raise OptionError(
            f"{model.url} holds more than one model. Choose one with --select: {some(prefixes)}."
        )
    return model


def _with_first_names(whole: Checkpoint, model: Model, job: Job) -> Checkpoint:
    tensors, notes = names.first_names(model, job)
    state = _noted(replace(whole, tensors=tensors), *notes)
    return replace(state, tensors=split_experts(state)) if job.split_experts else state


def _with_final_names(state: Checkpoint, first: Model, job: Job) -> tuple[Checkpoint, list[Tie]]:
    tensors, ties = names.final_names(first, state.tensors, job)
    notes = names.notes(first, state.tensors, tensors, job)
    return _noted(replace(state, tensors=tensors), *notes), ties


def _prefix_left(model: Model, edited: Tensors, job: Job) -> Prefix:
    """The prefix that is still to go after filters and renames, which is none that they add."""
    before, now = model.prefix, model.architecture.prefix_in(edited)
    if before.rivals:
        is_chosen = not now.rivals and now.strip in (before.strip, *before.rivals)
        return now if is_chosen else Prefix()
    return now if job.rename and now == Prefix() else before


def _renamed_model(model: Model, tensors: Tensors, job: Job) -> Model:
    """`model` after `first_names`."""
    naming = namings().get(job.naming)
    prefix = Prefix() if naming or model.naming else model.prefix
    return replace(model, tensors=tensors, naming=naming, prefix=prefix)


def _model_inside(state: Checkpoint) -> tuple[Model | None, str]:
    """The model in a whole state, if there is one that its config can translate, and its prefix."""
    with suppress(CkptError):
        nest = Nest(state)
        model = as_model(nest.model) if state.config else None
        return (model if model and model.published else None), nest.prefix
    return None, ""


def _edited(state: Checkpoint, job: Job, model: Model | None, prefix: str) -> Checkpoint:
    filtered = filter_names(state, job.include, job.exclude)
    return rename(cast_all(filtered, job, state.tensors, model, prefix), job.rename)


def _as_it_lies(export: Checkpoint, prefix: str, job: Job) -> Checked:
    """For a whole state, which is refused for nothing that it lacks."""
    if not job.target.is_pretrained:
        return Checked()
    model = as_model(export)
    if export.config and (prefix or model.naming):
        warning = (
            "--select all keeps the trainer's names, so from_pretrained does not load the export."
        )
        return Checked(CheckResult(loads=False, warnings=[warning]))
    return checked(replace(model, naming=None), export, export.tensors, job)


def _finished(transformed: Transformed, job: Job) -> Transformed:
    export, (verdict, claim) = transformed.export, transformed.checked
    if not export.tensors:
        error = OptionError if job.include or job.exclude else SourceError
        raise error(f"No tensor of {job.source} is left to export.")
    if export.config:
        export = replace(
            export, config=hf_config.for_export(export.config, export.tensors.values())
        )
    if job.set:  # again, since it wins over all that was worked out
        export = _noted(overridden(export, job.set), f"Config: set {some(job.set)}")
    warnings = [*export.warnings, *verdict.warnings]
    if export.shapes_inferred and verdict.checked == "nothing" and claim is None:
        warnings.append(
            "This format records neither shapes nor a rank count, and no known config confirms "
            "them. Check that the last rank's files are there."
        )
    return transformed._replace(export=replace(export, warnings=warnings))
