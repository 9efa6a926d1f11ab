"""Writes ColossalAI's layout: global for one rank, else with TP, DP and ZeRO."""

from collections.abc import Iterator
from math import prod
from typing import Any

from ckptcore.checkpoint.find_model import model_names, parameter_of
from ckptcore.checkpoint.nesting import KeyPath, flat_name, nest
from ckptcore.containers import torchzip
from ckptcore.containers.layout import FileLayout, Role, TensorBytes
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.errors import OptionError, concerning, some
from ckptcore.formats.export import Export
from ckptcore.formats.placement import place
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.job.sharding import FlatSpec, ReplicateSpec, Shard, Spec
from ckptcore.report import Report
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.cutting import cut
from ckptcore.tensors.node import Node

_DIST_META = Global("colossalai.utils.checkpoint_io.meta", "ParamDistMeta")


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    state = _State(export, whole=options.selection == "all")
    zero, whole = FlatSpec(), ReplicateSpec()
    spread = bool(options.ranks and not options.sharding and options.ranks > 1)

    def natural(name: str) -> Spec:
        return zero if spread else whole

    ranks, shards = place(export, options, inputs, natural)
    held: list[dict[str, tuple[Shard, Record]]] = [{} for _ in range(ranks)]
    for param, name in state.params.items():
        with concerning(f"Tensor {name}"):
            for shard, meta in _with_dist_meta(shards[name], export.report):
                if held[shard.rank].setdefault(param, (shard, meta))[0] is not shard:
                    raise OptionError(f"rank {shard.rank} can hold only one piece of it.")
    tags = [f"-rank{rank}" if ranks > 1 else "" for rank in range(ranks)]
    files = [
        file for tag, own in zip(tags, held, strict=True) for file in state.rank_files(tag, own)
    ]
    index = {"meta": [f"meta{tag}.bin" for tag in tags]}
    return [
        *files,
        FileLayout("other.bin", Role.WEIGHTS, torchzip.save(state.other())),
        FileLayout("global_meta.bin", Role.MARKER, torchzip.save(index)),
    ]


def _as_stored(export: Export, options: Options) -> dict[str, Node]:
    """The weights and the optimizer's slots under the names that they have in this format."""
    state = _State(export, whole=options.selection == "all")
    names = {name: f"model.{param}" for param, name in state.params.items()}
    for param, slots in state.slots.items():
        names |= {name: f"optimizer.state.{param}.{slot}" for slot, name in slots.items()}
    return {names.get(name, name): node for name, node in export.tensors.items()}


def _with_dist_meta(shards: list[Shard], report: Report) -> Iterator[tuple[Shard, Record]]:
    """Each shard with its ParamDistMeta. TP ranks count blocks with ascending dims."""
    blocks = sorted({shard.region.box for shard in shards})
    kinds = {(shard.slots, shard.region.flat is None) for shard in shards}
    if len({block.shape for block in blocks}) > 1 or len(kinds) > 1:
        raise OptionError("ColossalAI needs TP blocks of one shape, each held in the same way.")
    counts = [len({block.start[dim] for block in blocks}) for dim in range(len(blocks[0].shape))]
    dims = [dim for dim, count in enumerate(counts) if count > 1]
    first_seen = dict.fromkeys(s.region.box for s in sorted(shards, key=lambda shard: shard.rank))
    if list(first_seen) != blocks:
        report.warn(
            "TP ranks do not rise with the global rank, which ColossalAI's own merge gets wrong.",
            "If ColossalAI is to merge the files, list the ranks in --sharding in rising order.",
        )
    tp_ranks = {box: rank for rank, box in enumerate(blocks)}
    for shard in shards:
        box, flat = shard.region
        fields = {
            "dp_rank": shard.slot,
            "dp_world_size": shard.slots,
            "tp_rank": tp_ranks[box],
            "tp_world_size": len(blocks),
            "tp_shard_dims": dims or None,
            "tp_num_parts": [counts[dim] for dim in dims] or None,
            "zero_numel": prod(box.shape) if flat else None,
            "zero_orig_shape": list(box.shape) if flat else None,
        }
        yield shard, Record(_DIST_META, state=fields, called=False)


class _State:
    """A flat state, sorted into model, optimizer and the rest."""

    def __init__(self, export: Export, whole: bool) -> None:
        self._export = export
        names = model_names(export)[1] if whole else {n: n for n in export.tensors}
        self.params = {own: stored for stored, own in names.items()}
        self.slots: dict[str, dict[str, str]] = {}
        self._others: list[str] = []
        groups: list[tuple[KeyPath, Any]] = []
        for name in (*export.tensors, *export.values):
            path = export.path(name)
            if (param := parameter_of(name)) in self.params and name not in names:
                self.slots.setdefault(str(param), {})[name.rpartition(".")[2]] = name
            elif "param_groups" in path[:-2] and name in export.values:
                groups.append((path[path.index("param_groups") + 1 :], export.value(name)))
            elif name not in names:
                self._others.append(name)
        self._groups: list[dict[str, Any]] = nest(groups) or []
        listed = [param for group in self._groups for param in group.get("params", ())]
        if unnamed := [param for param in listed if param not in self.params]:
            raise OptionError(
                f"The optimizer's parameters {some(unnamed, 3)} are not names of the model, so "
                "their state cannot be cut with them.",
                "Export the model without its optimizer: --select model.",
            )
        self._indices = {p: i for i, p in enumerate(dict.fromkeys((*listed, *self.slots)))}

    def other(self) -> Any:
        def value(name: str) -> Any:
            node = self._export.tensors.get(name)
            return TensorBytes.whole(name, node) if node else self._export.value(name)

        return nest((self._export.path(name), value(name)) for name in self._others)

    def rank_files(self, tag: str, held: dict[str, tuple[Shard, Record]]) -> Iterator[FileLayout]:
        meta: dict[str, Any] = {
            "dist_meta": {param: meta for param, (_, meta) in held.items()} if tag else None,
            "params": list(held),
        }
        if held:
            meta["model"] = [f"model{tag}-shard0.bin"]
            model = {p: self._piece(self.params[p], ("model", p), s) for p, (s, _) in held.items()}
            yield FileLayout(meta["model"][0], Role.WEIGHTS, torchzip.save(model))
        if self._indices:
            meta["param_to_os"] = self._indices
            meta["paired_os"] = {
                self._indices[param]: {slot: self._is_paired(param, n) for slot, n in slots.items()}
                for param, slots in self.slots.items()
            }
            meta["optimizer"] = [f"optim{tag}-shard0.bin"]
            yield FileLayout(
                meta["optimizer"][0], Role.WEIGHTS, torchzip.save(self._optimizer(held))
            )
        yield FileLayout(f"meta{tag}.bin", Role.SIDE, torchzip.save(meta))

    def _optimizer(self, held: dict[str, tuple[Shard, Record]]) -> dict[str, Any]:
        state: dict[int, dict[str, Any]] = {}
        for param in (param for param in self.slots if param in held):
            state[self._indices[param]] = {
                slot: self._piece(
                    name,
                    ("optimizer", "state", param, slot),
                    held[param][0] if self._is_paired(param, name) else None,
                )
                for slot, name in self.slots[param].items()
            }
        groups = [{**g, "params": [self._indices[p] for p in g["params"]]} for g in self._groups]
        return {"state": state, "param_groups": groups}

    def _is_paired(self, param: str, name: str) -> bool:
        tensors = self._export.tensors
        return name in tensors and tensors[name].shape == tensors[self.params[param]].shape

    def _piece(self, name: str, path: KeyPath, shard: Shard | None) -> Any:
        """What a rank stores of `name`, under the name that the format's reader will give it."""
        node = self._export.tensors.get(name)
        if node is None:
            return self._export.value(name)
        if shard is None:
            return TensorBytes.whole(flat_name(path), node)
        return TensorBytes(flat_name(path), cut(node, shard.region), shard.region)


TARGET = Target(lay_out, as_stored=_as_stored)
