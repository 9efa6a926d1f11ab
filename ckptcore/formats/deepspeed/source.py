"""Reads DeepSpeed's checkpoints. Under ZeRO, the weights are the optimizer's fp32 masters."""

import re

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.errors import IncompleteError, SourceError, parsing
from ckptcore.formats.deepspeed import autotp, universal
from ckptcore.formats.deepspeed.one_save import require_one_save, require_own_fragments
from ckptcore.formats.deepspeed.states import (
    MODEL_FILE,
    OPTIMIZER_FILE,
    RankGroup,
    files_of_group,
    read_group,
    unsupported,
)
from ckptcore.formats.rank_files import ONE_SAVE, require_own_names
from ckptcore.formats.source import Source, has_file
from ckptcore.report import Message
from ckptcore.storage import read_bytes, urls
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Node

NAME = "deepspeed"

_has_states = has_file(re.compile(r".*_(model|optim)_states\.pt"))
_UNSUPPORTED = {
    "expert": re.compile(r".*(expp_rank|_expert_).*_states\.pt"),
    "pipeline": re.compile(r"layer_[0-9]+-model.*_states\.pt"),
}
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
            raise unsupported(folder, kind, found[0][0])
    with parsing(folder.url):  # the layout of DeepSpeed's objects changes between releases
        return _parse_states(folder)


def _parse_states(folder: Folder) -> Checkpoint:
    is_universal = universal.is_universal(folder)
    read = universal.read_group if is_universal else read_group
    groups = [read(folder, tp_rank) for tp_rank in _tp_ranks(folder)]
    _require_one_run(folder, groups)
    checkpoint = Checkpoint(folder.url, format=NAME, ranks=_writers(groups))
    if is_universal:
        universal.add_tensors(checkpoint, folder, groups)
    elif len(groups) > 1:
        _add_shards(checkpoint, groups)
    else:
        _add_whole(checkpoint, groups[0])
    for key, value in groups[0].model.items():
        if key not in _CONSUMED and not (key == autotp.INFO and len(groups) > 1):
            checkpoint.put((str(key),), value)
    return checkpoint


def _tp_ranks(folder: Folder) -> list[int] | list[None]:
    """The tensor-parallel ranks, or only None. Ulysses also numbers files, but cuts no weight."""
    models = files_of_group(folder, MODEL_FILE, None)
    numbered = [match for match in models if int(match["mp"])]
    ranks = [match["dp"] for match in folder.matches(OPTIMIZER_FILE)]
    if not numbered and len(set(ranks)) == len(ranks):
        return [None]
    name = numbered[0][0] if numbered else models[0][0] if models else "mp_rank_00_model_states.pt"
    size = torchzip.load_file(folder.file(name)).get("mp_world_size")
    if size == 1 and len(set(ranks)) == len(ranks):
        return [None]
    if type(size) is not int or size < 2:
        raise unsupported(folder, "model", name)
    _require_tp_ranks(folder, size)
    return list(range(size))


def _require_tp_ranks(folder: Folder, size: int) -> None:
    models = folder.matches(MODEL_FILE)
    prefix = "zero_pp_rank_0_" if models[0]["dp"] else ""
    pattern = prefix + "mp_rank_{:02}_model_states.pt"
    folder.require_ranks((int(match["mp"]) for match in models), size, pattern)
    for match in (*models, *folder.matches(OPTIMIZER_FILE)):
        if int(match["mp"]) >= size:
            raise SourceError(
                f"{folder.url} has {match[0]}, but its run had {size} model-parallel ranks.",
                ONE_SAVE,
            )


def _require_one_run(folder: Folder, groups: list[RankGroup]) -> None:
    models = {url: state for group in groups for url, state in group.models.items()}
    optimizers = {url: state for group in groups for url, state in group.optimizers.items()}
    for url, model in models.items():
        if (size := model.get("mp_world_size", 1)) != len(groups):
            _require_tp_ranks(folder, size)
            raise SourceError(f"{url} is of a run with {size} model-parallel ranks.", ONE_SAVE)
    if len({(len(group.models), len(group.optimizers)) for group in groups}) > 1:
        raise SourceError(f"{folder.url} mixes the files of runs of different sizes.", ONE_SAVE)
    require_own_names(folder, [urls.name(url) for url in (*optimizers, *models)])
    require_one_save(optimizers, models, groups[0].zero)
    for group in groups:
        require_own_fragments(group.optimizers, group.zero)


def _writers(groups: list[RankGroup]) -> dict[str, int]:
    """The rank of each file. DeepSpeed makes neighboring ranks tensor-parallel."""
    return {
        url: dp_rank * len(groups) + tp_rank
        for tp_rank, group in enumerate(groups)
        for files in (group.optimizers, group.models)
        for dp_rank, url in enumerate(files)
    }


def _add_whole(checkpoint: Checkpoint, group: RankGroup) -> None:
    for name, weight in group.weights(group.zero.masters(), group).items():
        checkpoint.put(("model", name), weight)
    _add_optimizer(checkpoint, group)


def _add_optimizer(checkpoint: Checkpoint, group: RankGroup) -> None:
    group.zero.add_optimizer(checkpoint)
    if not group.optimizers and group.model.get("optimizer"):  # stage 0
        checkpoint.put(("optimizer",), group.model["optimizer"])


def _add_shards(checkpoint: Checkpoint, groups: list[RankGroup]) -> None:
    splits = autotp.Splits(groups)
    shards = [group.weights(group.zero.masters(), groups[0]) for group in groups]
    for name, weight in splits.join_weights(shards).items():
        checkpoint.put(("model", name), weight)
    optimizers = [Checkpoint(checkpoint.url, format=NAME) for _ in groups]
    for optimizer, group in zip(optimizers, groups, strict=True):
        _add_optimizer(optimizer, group)
    if groups[0].optimizers and not any(each.state_warnings for each in optimizers):
        _join_optimizers(checkpoint, optimizers, shards, splits)
    else:
        _keep_optimizers_apart(checkpoint, optimizers)


def _join_optimizers(
    checkpoint: Checkpoint,
    optimizers: list[Checkpoint],
    weights: list[dict[str, Node]],
    splits: autotp.Splits,
) -> None:
    """Join the moments as their parameters are joined. Counters and settings are the first's."""
    first = optimizers[0]
    for name, value in (first.tensors | first.values).items():
        path = first.path(name)
        if path[1] == "state" and name in first.tensors and value.shape:
            parameter = str(path[2])
            # ZeRO leaves out an empty shard, which a rank without heads has.
            shards = [
                optimizer.tensors[name] if rank[parameter].numel else rank[parameter]
                for optimizer, rank in zip(optimizers, weights, strict=True)
            ]
            value = splits.join(parameter, shards)
        checkpoint.put(path, value)


def _keep_optimizers_apart(checkpoint: Checkpoint, optimizers: list[Checkpoint]) -> None:
    for tp_rank, optimizer in enumerate(optimizers):
        for name, value in (optimizer.tensors | optimizer.values).items():
            checkpoint.put(("optimizer", f"tp_rank_{tp_rank}", *optimizer.path(name)[1:]), value)
    if optimizers[0].names:
        checkpoint.state_warnings.append(
            Message(
                "The optimizer's state is not stored by parameter, so AutoTP's shards of it cannot "
                "be joined. It is kept per rank under optimizer.tp_rank_T, and only the same "
                "optimizer on as many ranks can use it."
            )
        )


def _detect(folder: Folder) -> bool:
    return _has_states(folder) or (not folder.focus and universal.is_universal(folder))


def _latest(folder: Folder) -> Folder | None:
    """The tag folder that the file `latest` names, or else the one in `latest_universal`."""
    tracker = next((name for name in ("latest", universal.TRACKER) if name in folder.names), None)
    if tracker is None:
        return None
    folder.inputs.check(url := folder.entries[tracker].url)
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
    _detect,
    describe,
    inner_folders=re.compile(r"global_step[0-9]+(_universal)?"),
    latest=_latest,
)
