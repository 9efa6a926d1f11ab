"""Reads DeepSpeed's checkpoints. Under ZeRO, the weights are the optimizer's fp32 masters."""

import re
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import IncompleteError, SourceError, concerning, parsing
from ckptcore.formats.deepspeed.one_save import require_one_save
from ckptcore.formats.deepspeed.zero import Zero, join_shares
from ckptcore.formats.rank_files import ONE_SAVE, require_own_names
from ckptcore.formats.source import Source, has_file
from ckptcore.storage import read_bytes, urls
from ckptcore.storage.folder import Folder
from ckptcore.tensors.boxes import as_shape
from ckptcore.tensors.node import Node

NAME = "deepspeed"

_OPTIM = re.compile(r"((?:bf16_)?zero_pp_rank_)([0-9]{1,6})_mp_rank_([0-9]+)_optim_states\.pt")
_MODEL = "mp_rank_00_model_states.pt"
_UNSUPPORTED = {
    "expert": re.compile(r".*(expp_rank|_expert_).*_states\.pt"),
    "pipeline": re.compile(r"layer_[0-9]+-model.*_states\.pt"),
}
_OTHER_RANK = re.compile(r".*mp_rank_(?!00_)[0-9]+_model_states\.pt")
# The keys of a model state that are interpreted here. The other keys are passed on as values.
_CONSUMED = {
    "module",
    "optimizer",
    "param_shapes",
    "buffer_names",
    "shared_params",
    "frozen_param_shapes",
    "frozen_param_fragments",
}


def describe(folder: Folder) -> Checkpoint:
    for kind, pattern in _UNSUPPORTED.items():
        if found := folder.matches(pattern):
            raise _unsupported(folder, kind, found[0][0])
    with parsing(folder.url):  # the layout of DeepSpeed's objects changes between releases
        return _parse_states(folder)


def _parse_states(folder: Folder) -> Checkpoint:
    checkpoint = Checkpoint(folder.url, format=NAME)
    _refuse_model_parallel(folder)
    by_file = _optimizer_states(folder, checkpoint)
    optims = list(by_file.values())
    stage = optims[0].get("zero_stage", 1) if optims else 0
    is_stage_3 = (stage.args[0] if isinstance(stage, Record) else stage) == 3
    own = [f"zero_pp_rank_{m[2]}_mp_rank_{m[3]}_model_states.pt" for m in _optimizer_files(folder)]
    names = own if is_stage_3 else [_MODEL]
    if not optims and _MODEL not in folder.names:
        raise _no_masters(folder)
    models = folder.each(torchzip.load_file, names)
    require_own_names(folder, names)
    model_urls = [folder.file(name).url for name in names]
    checkpoint.ranks |= {url: rank for rank, url in enumerate(model_urls)}
    if models[0].get("mp_world_size", 1) != 1:
        raise _unsupported(folder, "model", names[0])
    if not optims and models[0].get("param_shapes") and not _is_stage_0(models[0]):
        raise _no_masters(folder)
    zero = Zero(optims, models[0].get("param_shapes") or [], is_stage_3, folder.url)
    require_one_save(by_file, dict(zip(model_urls, models, strict=True)), zero)
    for name, weight in _weights(models, zero).items():
        checkpoint.put(("model", name), weight)
    zero.add_optimizer(checkpoint)
    for key, value in models[0].items():
        if key not in _CONSUMED or (key == "optimizer" and value and not optims):
            checkpoint.put((str(key),), value)
    return checkpoint


def _refuse_model_parallel(folder: Folder) -> None:
    """Refuse tensor parallelism. A file may also be numbered by Ulysses' rank, which is fine."""
    ranks = [match[2] for match in folder.matches(_OPTIM)]
    for match in folder.matches(_OTHER_RANK)[:1]:
        if torchzip.load_file(folder.file(match[0])).get("mp_world_size") != 1:
            raise _unsupported(folder, "model", match[0])
    if len(set(ranks)) < len(ranks):
        raise _unsupported(folder, "model", _optimizer_files(folder)[1][0])


def _is_stage_0(model: dict[str, Any]) -> bool:
    """Whether ZeRO was off. Such a run in bf16 lists `param_shapes`, though it has no masters."""
    config = model.get("ds_config")
    zero = config.get("zero_optimization") or {} if isinstance(config, dict) else None
    return isinstance(zero, dict) and zero.get("stage", 0) == 0


def _optimizer_files(folder: Folder) -> list[re.Match[str]]:
    return sorted(folder.matches(_OPTIM), key=lambda match: int(match[2]))


def _unsupported(folder: Folder, kind: str, evidence: str) -> SourceError:
    return SourceError(
        f"{folder.url} is a {kind}-parallel DeepSpeed checkpoint ({evidence}), which is not "
        "supported."
    )


def _no_masters(folder: Folder) -> SourceError:
    return IncompleteError(
        f"{folder.url} lacks the *_optim_states.pt files, which hold the weights.",
        "Let the save finish, or copy the checkpoint again from all nodes.",
    )


def _optimizer_states(folder: Folder, checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """ZeRO's state in each rank's file, by the file's URL and in the order of the ranks."""
    if not (files := _optimizer_files(folder)):
        return {}
    names = [match[0] for match in files]
    states = [saved["optimizer_state_dict"] for saved in folder.each(torchzip.load_file, names)]
    counts = states[0]["partition_count"]
    counts = set(counts) if isinstance(counts, list) else {counts}
    if len(counts) > 1 or states[0].get("ds_zero_partition_groups"):
        raise _unsupported(folder, "expert", names[0])
    pattern = f"{files[0][1]}{{}}_mp_rank_00_optim_states.pt"
    if any(state["partition_count"] != states[0]["partition_count"] for state in states):
        raise SourceError(f"{folder.url} mixes the files of runs of different sizes.", ONE_SAVE)
    folder.require_ranks((int(match[2]) for match in files), max(counts), pattern)
    if len(files) != max(counts):
        raise SourceError(
            f"{folder.url} has {len(files)} ranks' files from a run of {max(counts)}.", ONE_SAVE
        )
    require_own_names(folder, names)
    by_file = {folder.file(name).url: state for name, state in zip(names, states, strict=True)}
    checkpoint.ranks |= {url: rank for rank, url in enumerate(by_file)}
    return by_file


def _weights(models: list[dict[str, Any]], zero: Zero) -> dict[str, Any]:
    """The model's tensors: those of `module`, with the masters and frozen weights over them."""
    first = models[0]
    weights = dict(first["module"] or {})
    exact = zero.masters()
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        pieces = [model["frozen_param_fragments"][name] for model in models]
        with concerning(f"Tensor {name}"):
            exact[name] = join_shares(pieces, as_shape(shape)) if zero.is_stage_3 else pieces[0]
    # Older versions do not list tied weights, but before stage 3 those share their storage.
    owners = {weights[name]: name for name in exact if name in weights and not zero.is_stage_3}
    aliases = {n: owners[w] for n, w in weights.items() if isinstance(w, Node) and w in owners}
    for alias, owner in (aliases | dict(first.get("shared_params") or {})).items():
        if owner in exact:
            exact.setdefault(alias, exact[owner])
    for name, weight in weights.items():
        lost = name not in exact and name not in (first.get("buffer_names") or ())
        if zero.is_stage_3 and lost and isinstance(weight, Node) and weight.shape == (0,):
            raise SourceError(f"Tensor {name} is in {zero.url} as a placeholder, without its data.")
    return weights | exact


def _latest(folder: Folder) -> Folder | None:
    """The tag folder that the file `latest` names."""
    if "latest" not in folder.names:
        return None
    folder.inputs.check(url := folder.entries["latest"].url)
    tag = (read_bytes(url, limit=4096) or b"").decode("utf-8-sig", "replace").strip()
    if not urls.stays_inside(tag):
        raise SourceError(f"{url} must name a folder beside it, not {tag!r}.")
    tagged = folder.at(urls.join(folder.url, tag))
    if not tagged.entries:
        raise IncompleteError(
            f"{url} names {tag!r}, which is missing.", "Give a tag folder instead."
        )
    return tagged if SOURCE.detect(tagged) else None


SOURCE: Source = Source(
    NAME,
    has_file(re.compile(r".*_(model|optim)_states\.pt")),
    describe,
    inner_folders=re.compile(r"global_step[0-9]+"),
    latest=_latest,
)
