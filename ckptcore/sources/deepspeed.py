"""DeepSpeed ZeRO 1, 2 and 3: the fp32 master weights, cut out of the optimizer's flat buffers."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import IncompleteError, SourceError, concerning, parsing
from ckptcore.sources.source import Source, has_file
from ckptcore.storage import read_bytes, urls
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import concatenate, unflatten
from ckptcore.tensors.boxes import Box, Shape, as_shape
from ckptcore.tensors.node import Node
from ckptcore.tensors.views import reshape

NAME = "deepspeed"

_OPTIM = re.compile(r"((?:bf16_)?zero_pp_rank_)([0-9]{1,6})_mp_rank_00_optim_states\.pt")
_MODEL = "mp_rank_00_model_states.pt"
_UNSUPPORTED = {
    "expert": re.compile(r".*(expp_rank|_expert_).*_states\.pt"),
    "pipeline": re.compile(r"layer_[0-9]+-model.*_states\.pt"),
    "model": re.compile(r".*mp_rank_(?!00_)[0-9]+_(model|optim)_states\.pt"),
}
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

Shapes = list[dict[str, Shape]]  # per optimizer group
Buffers = list[list[Node]]  # per rank, per group


def describe(folder: Folder) -> Checkpoint:
    for kind, pattern in _UNSUPPORTED.items():
        if found := folder.matches(pattern):
            raise _unsupported(folder, kind, found[0][0])
    with parsing(folder.url):
        return _parse_states(folder)


def _parse_states(folder: Folder) -> Checkpoint:
    """The files hold DeepSpeed's own objects, whose layout changes from release to release."""
    checkpoint = Checkpoint(NAME, folder.url)
    optims = _optimizer_states(folder, checkpoint)
    stage = optims[0].get("zero_stage", 1) if optims else 0
    is_stage_3 = (stage.args[0] if isinstance(stage, Record) else stage) == 3
    names = [f"zero_pp_rank_{r}_{_MODEL}" for r in range(len(optims))] if is_stage_3 else [_MODEL]
    if not optims and _MODEL not in folder.names:
        raise _no_masters(folder)
    models = folder.each(torchzip.load_file, names)
    checkpoint.ranks |= {folder.file(name).url: rank for rank, name in enumerate(names)}
    if models[0].get("mp_world_size", 1) != 1:
        raise _unsupported(folder, "model", names[0])
    if not optims and models[0].get("param_shapes"):
        raise _no_masters(folder)
    zero = _Zero(optims, models[0].get("param_shapes") or [], is_stage_3, folder.url)
    for name, weight in _weights(models, zero).items():
        checkpoint.put(("model", name), weight)
    zero.add_optimizer(checkpoint)
    for key, value in models[0].items():
        if key not in _CONSUMED or (key == "optimizer" and value and not optims):
            checkpoint.put((str(key),), value)
    return checkpoint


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
    files = sorted(folder.matches(_OPTIM), key=lambda match: int(match[2]))
    if not files:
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


def _weights(models: list[dict[str, Any]], zero: "_Zero") -> dict[str, Any]:
    """`module` has buffers and, before stage 3, frozen weights. The rest of it is overridden."""
    first = models[0]
    weights = dict(first["module"] or {})
    exact = zero.masters()
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        pieces = [model["frozen_param_fragments"][name] for model in models]
        with concerning(f"Tensor {name}"):
            exact[name] = _trimmed(pieces, as_shape(shape)) if zero.is_stage_3 else pieces[0]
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


def _trimmed(pieces: list[Node], shape: Shape) -> Node:
    """Stage 3 pads each parameter until every rank has the same share."""
    left, kept = prod(shape), []
    for piece in pieces:
        taken = min(left, piece.numel)
        kept.append(reshape(piece, (piece.numel,)).crop(Box.span(0, taken)))
        left -= taken
    return unflatten(kept, shape)


class _Zero:
    """The flat buffers of all ranks. Masters and moments are cut the same way."""

    def __init__(
        self, optims: list[dict[str, Any]], shapes: Any, is_stage_3: bool, url: str
    ) -> None:
        self.optims, self.is_stage_3, self.url = optims, is_stage_3, url
        self.shapes: Shapes = [{n: as_shape(s) for n, s in group.items()} for group in shapes]

    def masters(self) -> dict[str, Node]:
        key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
        buffers = [optim[key] for optim in self.optims]
        return {name: node for name, _, node in self._cut(buffers)} if buffers else {}

    def add_optimizer(self, checkpoint: Checkpoint) -> None:
        key = "optimizer_state_dict" if self.is_stage_3 else "base_optimizer_state"
        inner = [optim.get(key) or {} for optim in self.optims]
        if not inner or not inner[0]:
            return
        elastic = isinstance(inner[0], list)  # an older layout: the states alone
        states = [
            each if elastic else [s for _, s in sorted(each["state"].items())] for each in inner
        ]
        slots = [slot for slot, v in (states[0] or [{}])[0].items() if getattr(v, "shape", ())]
        for slot in slots:
            for name, group, node in self._cut([[s[slot] for s in rank] for rank in states]):
                checkpoint.put(("optimizer", "state", name, slot), node)
                for scalar, value in states[0][group].items() if slot == slots[0] else ():
                    if scalar not in slots:
                        checkpoint.put(("optimizer", "state", name, scalar), value)
        if not elastic:
            groups = zip(inner[0]["param_groups"], self._group_names(inner[0]), strict=False)
            named = [{**group, "params": names} for group, names in groups]
            checkpoint.put(("optimizer", "param_groups"), named)

    def _group_names(self, optimizer: dict[str, Any]) -> list[list[str]]:
        """In stage 3 `shapes` follows the sub-groups, which each group lists as its params."""
        if not self.is_stage_3:
            return [list(shapes) for shapes in self.shapes]
        return [[n for i in g["params"] for n in self.shapes[i]] for g in optimizer["param_groups"]]

    def _cut(self, buffers: Buffers) -> Iterator[tuple[str, int, Node]]:
        """Each parameter's name, the number of its flat buffer, and its tensor."""
        return self._cut_shares(buffers) if self.is_stage_3 else self._cut_joined(buffers)

    def _cut_joined(self, buffers: Buffers) -> Iterator[tuple[str, int, Node]]:
        paddings = self.optims[0].get("param_alignment_paddings")
        for group, shapes in enumerate(self.shapes):
            flat, offset = concatenate([rank[group] for rank in buffers]), 0
            for position, (name, shape) in enumerate(shapes.items()):
                yield name, group, reshape(self._range(flat, offset, prod(shape), name), shape)
                offset += prod(shape) + (paddings[group][position] if paddings else 0)
            self._refuse_rest(flat.numel - offset, allowed=4 * len(buffers))

    def _cut_shares(self, buffers: Buffers) -> Iterator[tuple[str, int, Node]]:
        flats, offset = [concatenate(rank) for rank in buffers], 0
        for group, shapes in enumerate(self.shapes):
            for name, shape in shapes.items():
                share = -(-prod(shape) // len(flats))
                pieces = [self._range(flat, offset, share, name) for flat in flats]
                yield name, min(group, len(buffers[0]) - 1), _trimmed(pieces, shape)
                offset += share
        self._refuse_rest(max(flat.numel for flat in flats) - offset, allowed=0)

    def _range(self, flat: Node, start: int, count: int, name: str) -> Node:
        if start < 0 or start + count > flat.numel:
            raise SourceError(f"Tensor {name} reaches past the flat buffers in {self.url}.")
        return flat.crop(Box.span(start, start + count))

    def _refuse_rest(self, rest: int, allowed: int) -> None:
        if rest > allowed:
            raise SourceError(
                f"The flat buffers in {self.url} have {rest} elements that belong to no "
                "parameter. The files are from different saves."
            )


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
