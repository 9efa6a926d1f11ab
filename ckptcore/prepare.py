"""From a job to the checkpoint that it exports: the transforms, in their order."""

from dataclasses import replace
from typing import NamedTuple

from ckptcore import sources
from ckptcore.checkpoint import Checkpoint
from ckptcore.config import Job
from ckptcore.dtypes import BY_OPTION
from ckptcore.errors import OptionError, SourceError, parsing
from ckptcore.merging import Open, merged
from ckptcore.models import hf_config
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.node import Node
from ckptcore.transforms.assets import with_assets, with_config
from ckptcore.transforms.cast import cast_all
from ckptcore.transforms.experts import split_experts
from ckptcore.transforms.select import filter_names, rename, select

Tie = tuple[str, Node, Node]  # an embedding's name, it, and the head that is left out as its copy


class Prepared(NamedTuple):
    source: Checkpoint
    export: Checkpoint
    tie: Tie | None


def prepare(job: Job, inputs: Inputs, open_source: Open = sources.open_source) -> Prepared:
    source = open_source(job.source, inputs)
    if source.is_diff:
        raise OptionError(
            f"{job.source} is a weight diff, which means nothing without its base. Give the base "
            f"as the source: ckptflow convert BASE DEST --diff {job.source}"
        )
    with parsing(f"The config or the names of {job.source}"):
        state = _selected(
            source, job.selection, _asset_folders(source, job.source, job.assets, inputs, job.lora)
        )
        if job.to == "dcp":  # it has no params.json to keep the head counts in
            state = with_config(state)
        stored_names = list(state.tensors)
        state = merged(state, job, inputs, open_source)
        _check_against_config(state, job)
        if job.split_experts:
            state = replace(state, tensors=split_experts(state.tensors, state.config))
        state = filter_names(state, job.include, job.exclude)
        if job.dtype:
            state = replace(
                state, tensors=cast_all(state.tensors, BY_OPTION[job.dtype], stored_names)
            )
        state = rename(state, job.rename)
        if not state.tensors:
            error = OptionError if job.include or job.exclude else SourceError
            raise error(f"No tensor of {job.source} is left to export.")
        if state.config:
            state.config = hf_config.for_export(state.config, state.tensors.values())
        return Prepared(source, *_tied_once(state, job))


def open_model(url: str, selection: str, assets: str | None = None) -> Checkpoint:
    """A selection of a checkpoint with its config, and no other transform."""
    url, inputs = urls.normalize(url), Inputs()
    source = sources.open_source(url, inputs)
    with parsing(f"The config of {url}"):
        return _selected(source, selection, _asset_folders(source, url, assets, inputs))


def _asset_folders(
    source: Checkpoint, given: str, assets: str | None, inputs: Inputs, lora: str | None = None
) -> list[Folder]:
    """--assets, the adapter's folder, the checkpoint's, and up from there to the `given` one."""
    found = [source.url, urls.join(source.url, "huggingface"), sources.outer_folder(source.url)]
    while found[-1].startswith(urls.join(given, "")) and found[-1] != given:
        found.append(urls.parent(found[-1]))
    folders = [
        Folder(url, inputs) for url in dict.fromkeys([lora, *found]) if url and inputs.allows(url)
    ]
    if assets:
        folders.insert(0, Folder(urls.normalize(assets), inputs))
        if not folders[0].entries:
            raise OptionError(f"--assets {assets} is no folder, or is empty.")
    return folders


def _selected(source: Checkpoint, selection: str, asset_folders: list[Folder]) -> Checkpoint:
    state = select(with_assets(source, asset_folders), selection)
    return state if selection == "all" else with_config(state)


def _check_against_config(state: Checkpoint, job: Job) -> None:
    is_checked = state.config and job.selection != "all"
    if state.config and is_checked and job.to != "meta":
        hf_config.check_shapes(state.config, state.tensors)
        if not job.include:
            state.warnings += hf_config.check_complete(state.config, state.tensors)
    elif not state.config and job.to == "hf":
        state.warnings.append(
            "No config.json was found beside the checkpoint, so from_pretrained cannot load the "
            "export yet and its shapes are unchecked. Pass --assets with a folder that has one."
        )
    if state.shapes_inferred and not (is_checked and hf_config.knows_shapes(state.config)):
        state.warnings.append(
            "This format records neither shapes nor a rank count, and no known config confirms "
            "them. Check that the last rank's files are there."
        )


def _tied_once(state: Checkpoint, job: Job) -> tuple[Checkpoint, Tie | None]:
    embedding = hf_config.tied_embedding(state.config or {}, state.tensors)
    if not embedding:
        return state, None
    if job.to != "hf":  # a trainer's state dict has both names, and its loader wants both
        tensors = (
            state.tensors
            if job.include or job.exclude
            else hf_config.untied(state.tensors, state.config)
        )
        return replace(state, tensors=tensors), None
    if job.selection == "all":
        return state, None
    tensors = dict(state.tensors)
    head = tensors.pop(hf_config.HEAD, None)
    return replace(state, tensors=tensors), (embedding, tensors[embedding], head) if head else None
