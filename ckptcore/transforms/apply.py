"""From a job to the checkpoint that it exports: the transforms, in their order."""

from dataclasses import replace
from typing import NamedTuple

from ckptcore import sources
from ckptcore.architectures import hf_checks, hf_config, tying
from ckptcore.architectures.tying import Tie
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import OptionError, SourceError, parsing
from ckptcore.job.options import Job
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.dtypes import BY_OPTION
from ckptcore.transforms.assets import with_config
from ckptcore.transforms.cast import cast_all
from ckptcore.transforms.experts import split_experts
from ckptcore.transforms.merging import Open, merged
from ckptcore.transforms.opening import asset_folders, selected
from ckptcore.transforms.select import filter_names, rename


class Transformed(NamedTuple):
    source: Checkpoint
    export: Checkpoint
    tie: Tie | None


def apply_transforms(
    job: Job, inputs: Inputs, open_source: Open = sources.open_source
) -> Transformed:
    source = open_source(job.source, inputs)
    if source.is_diff:
        raise OptionError(
            f"{job.source} is a weight diff, which means nothing without its base. Give the base "
            f"as the source: ckptflow convert BASE DEST --diff {job.source}"
        )
    with parsing(f"The config or the names of {job.source}"):
        folders = asset_folders(source, job.source, job.assets, inputs, job.lora)
        state = selected(source, job.selection, folders)
        if job.to == "dcp":  # it has no params.json to keep the head counts in
            state = with_config(state)
        stored_names = list(state.tensors)
        state = merged(state, job, inputs, open_source)
        _check_against_config(state, job)
        state = _edited(state, job, stored_names)
        if state.config:
            state.config = hf_config.for_export(state.config, state.tensors.values())
        if job.to != "hf" or job.selection == "all":
            return Transformed(source, state, None)
        state.warnings += hf_checks.check_unwrapped(state.config or {}, state.tensors)
        tensors, tie = tying.without_head(state.tensors, state.config)
        return Transformed(source, replace(state, tensors=tensors), tie)


def _edited(state: Checkpoint, job: Job, stored_names: list[str]) -> Checkpoint:
    if job.to != "hf" and not (job.include or job.exclude):
        state = _with_head(state)
    if job.split_experts:
        state = replace(state, tensors=split_experts(state.tensors, state.config))
    state = filter_names(state, job.include, job.exclude)
    if job.dtype:
        state = replace(state, tensors=cast_all(state.tensors, BY_OPTION[job.dtype], stored_names))
    state = rename(state, job.rename)
    if not state.tensors:
        error = OptionError if job.include or job.exclude else SourceError
        raise error(f"No tensor of {job.source} is left to export.")
    return state


def _check_against_config(state: Checkpoint, job: Job) -> None:
    is_checked = state.config and job.selection != "all"
    if state.config and is_checked and job.to != "meta":
        hf_checks.check_shapes(state.config, state.tensors)
        if not job.include:
            state.warnings += hf_checks.check_complete(state.config, state.tensors)
    elif not state.config and job.to == "hf":
        state.warnings.append(
            "No config.json was found beside the checkpoint, so from_pretrained cannot load the "
            "export yet and its shapes are unchecked. Pass --assets with a folder that has one."
        )
    if state.shapes_inferred and not (is_checked and hf_checks.knows_shapes(state.config)):
        state.warnings.append(
            "This format records neither shapes nor a rank count, and no known config confirms "
            "them. Check that the last rank's files are there."
        )


def _with_head(state: Checkpoint) -> Checkpoint:
    """A trainer's loader wants a tied head under both names."""
    tensors = tying.with_head(state.tensors, state.config)
    added = [f"{name} is added, as the tied embedding" for name in tensors.keys() - state.tensors]
    return replace(state, tensors=tensors, notes=[*state.notes, *added])
