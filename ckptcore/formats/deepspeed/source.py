"""DeepSpeed ZeRO 1, 2 and 3: the fp32 master weights, cut out of the optimizer's flat buffers."""

import re
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import IncompleteError, SourceError, concerning, parsing
from ckptcore.formats.deepspeed.zero import Zero, trimmed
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
# What is read here; the model state's other keys are the trainer's values.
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
    with parsing(folder.url):
        return _parse_states(folder)


def _parse_states(folder: Folder) -> Checkpoint:
    """The files hold DeepSpeed's own objects, whose layout changes from release to release."""
    checkpoint = Checkpoint(folder.url, format=NAME)
    _refuse_model_parallel(folder)
    optims = _optimizer_states(folder, checkpoint)
    stage = optims[0].get("zero_stage", 1) if optims else 0
    is_stage_3 = (stage.args[0] if isinstance(stage, Record) else stage) == 3
    own = [f"zero_pp_rank_{m[2]}_mp_rank_{m[3]}_model_states.pt" for m in _optimizer_files(folder)]
    names = own if is_stage_3 else [_MODEL]
    if not optims and _MODEL not in folder.names:
        raise _no_masters(folder)
    models = folder.each(torchzip.load_file, names)
    checkpoint.ranks |= {folder.file(name).url: rank for rank, name in enumerate(names)}
    if models[0].get("mp_world_size", 1) != 1:
        raise _unsupported(folder, "model", names[0])
    if not optims and models[0].get("param_shapes") and not _is_stage_0(models[0]):
        raise _no_masters(folder)
    zero = Zero(optims, models[0].get("param_shapes") or [], is_stage_3, folder.url)
    for name, weight in _weights(models, zero).items():
        checkpoint.put(("model", name), weight)
    zero.add_optimizer(checkpoint)
    for key, value in models[0].items():
        if key not in _CONSUMED or (key == "optimizer" and value and not optims):
            checkpoint.put((str(key),), value)
    return checkpoint


def _refuse_model_parallel(folder: Folder) -> None:
    """Older releases name files by Ulysses' sequence rank too, which splits no weight."""
    ranks = [match[2] for match in folder.matches(_OPTIM)]
    for match in folder.matches(_OTHER_RANK)[:1]:
        if torchzip.load_file(folder.file(match[0])).get("mp_world_size") != 1:
            raise _unsupported(folder, "model", match[0])
    if len(set(ranks)) < len(ranks):
        raise _unsupported(folder, "model", _optimizer_files(folder)[1][0])


def _is_stage_0(model: dict[str, Any]) -> bool:
    """In bf16 it lists `param_shapes` too, though it has no masters."""
    config = model.get("ds_config")
    zero = config.get("zero_optimization") or {} if isinstance(config, dict) else None
    return isinstance(zero, dict) and zero.get("stage", 0) == 0


def _optimizer_files(folder: Folder) -> list[re.Match[str]]:
    return sorted(folder.matches(_OPTIM), key=lambda match: int(match[2]))


def _unsupported(folder: Folder, kind: str, evidence: str) -> SourceError:
    return SourceError(
        f"{folder.url} is a {kind}-parallel DeepSpeed checkpoint ({evidence}), which is not "
        "supported: its files do not say how the weights were split."
    )


def _no_masters(folder: Folder) -> SourceError:
    return IncompleteError(
        f"{folder.url} lacks the *_optim_states.pt files, which hold the weights."
    )


def _optimizer_states(folder: Folder, checkpoint: Checkpoint) -> list[dict[str, Any]]:
    if not (files := _optimizer_files(folder)):
        return []
    names = [match[0] for match in files]
    states = [saved["optimizer_state_dict"] for saved in folder.each(torchzip.load_file, names)]
    counts = states[0]["partition_count"]
    counts = set(counts) if isinstance(counts, list) else {counts}
    if len(counts) > 1 or states[0].get("ds_zero_partition_groups"):
        raise _unsupported(folder, "expert", names[0])
    pattern = f"{files[0][1]}{{}}_mp_rank_00_optim_states.pt"
    folder.require_ranks((int(match[2]) for match in files), max(counts), pattern)
    if len(files) != max(counts):
        raise SourceError(
            f"{folder.url} has {len(files)} ranks' files from a run of {max(counts)}."
        )
    checkpoint.ranks |= {folder.file(name).url: rank for rank, name in enumerate(names)}
    return states


def _weights(models: list[dict[str, Any]], zero: Zero) -> dict[str, Any]:
    """`module` has buffers and, before stage 3, frozen weights. The rest of it is overridden."""
    first = models[0]
    weights = dict(first["module"] or {})
    exact = zero.masters()
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        pieces = [model["frozen_param_fragments"][name] for model in models]
        with concerning(f"Tensor {name}"):
            exact[name] = trimmed(pieces, as_shape(shape)) if zero.is_stage_3 else pieces[0]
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
        raise IncompleteError(f"{url} names {tag!r}, which is missing. Give a tag folder instead.")
    return tagged if SOURCE.detect(tagged) else None


SOURCE: Source = Source(
    NAME,
    has_file(re.compile(r".*_(model|optim)_states\.pt")),
    describe,
    inner_folders=re.compile(r"global_step[0-9]+"),
    latest=_latest,
)
