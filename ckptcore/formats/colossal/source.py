"""Reads ColossalAI's `global_meta.bin` checkpoints.

1. The ZeRO pieces of one tensor-parallel block, each [elements], are concatenated and reshaped.
2. The blocks are put into a grid of `tp_num_parts` along `tp_shard_dims`.
"""

import re
from dataclasses import dataclass, field
from math import prod
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.nesting import NumberKey
from ckptcore.containers import torchzip
from ckptcore.errors import IncompleteError, SourceError, concerning, expect, parsing, some
from ckptcore.formats.rank_files import read_step, require_one_step, require_own_names
from ckptcore.formats.source import Source, has_file
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import assemble, replicated, unflatten
from ckptcore.tensors.boxes import Shape, as_shape, grid, with_item
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import files_of

NAME = "colossal"
_KINDS = ("model", "optimizer")  # of a rank's files

Piece = tuple[dict[str, Any] | None, Node]  # a ParamDistMeta, if there is one, and its tensor


@dataclass
class _Rank:
    meta: dict[str, Any]
    model: dict[str, Node] = field(default_factory=dict)
    state: dict[int, dict[str, Any]] = field(default_factory=dict)
    param_groups: list[dict[str, Any]] | None = None

    def piece(self, param: str, node: Node) -> Piece:
        described = self.meta["dist_meta"]
        return described[param].fields if described and param in described else None, node


def describe(folder: Folder) -> Checkpoint:
    checkpoint = Checkpoint(folder.url, format=NAME)
    with parsing((index := folder.file("global_meta.bin")).url):
        listed = [expect(name, str) for name in torchzip.load_file(index)["meta"]]
    ranks = [_read_rank(folder, name, rank, checkpoint) for rank, name in enumerate(listed)]
    with parsing(f"The description of the ranks in {folder.url}"):
        _require_one_save(folder, ranks)
        _add_model(checkpoint, ranks)
        _add_optimizer(checkpoint, ranks)
    with parsing((rest := folder.file("other.bin")).url):
        if other := torchzip.load_file(rest):
            checkpoint.put((), other)
    return checkpoint


def _require_one_save(folder: Folder, ranks: list[_Rank]) -> None:
    require_own_names(folder, [n for r in ranks for kind in _KINDS for n in r.meta.get(kind, ())])
    holders = [rank for rank in ranks if rank.state]
    for index in holders[0].state if holders else ():
        if all("step" in rank.state.get(index, ()) for rank in holders):
            require_one_step(
                {
                    folder.file(rank.meta["optimizer"][0]).url: read_step(rank.state[index]["step"])
                    for rank in holders
                }
            )
            return


def _add_model(checkpoint: Checkpoint, ranks: list[_Rank]) -> None:
    # A rank's `params` are not used, because ColossalAI's `redist` lists too many.
    for name in dict.fromkeys(name for rank in ranks for name in rank.model):
        with concerning(f"Tensor model.{name}"):
            pieces = [rank.piece(name, rank.model[name]) for rank in ranks if name in rank.model]
            checkpoint.put(("model", name), _join(pieces))


def _read_rank(folder: Folder, meta_name: str, number: int, checkpoint: Checkpoint) -> _Rank:
    with parsing((described := folder.file(meta_name)).url):
        rank = _Rank(torchzip.load_file(described))
        files = [(kind, expect(name, str)) for kind in _KINDS for name in rank.meta.get(kind, ())]
    for kind, name in files:
        entry = folder.file(name)
        checkpoint.ranks[entry.url] = number
        saved = torchzip.load_file(entry)
        with parsing(entry.url):
            if kind == "model":
                rank.model |= torchzip.state_dict(saved, entry.url)
            else:
                rank.state |= saved["state"]
                rank.param_groups = saved.get("param_groups", rank.param_groups)
    return rank


def _add_optimizer(checkpoint: Checkpoint, ranks: list[_Rank]) -> None:
    """Add the optimizer's state under the parameters' names, as torch's state dicts have it."""
    names: dict[int, str] = {}
    for rank in ranks:
        for name, index in (rank.meta.get("param_to_os") or {}).items():
            if names.setdefault(index, name) != name:
                raise SourceError(
                    f"The ranks in {checkpoint.url} number their parameters differently."
                )
    for index in dict.fromkeys(index for rank in ranks for index in rank.state):
        holders = [rank for rank in ranks if index in rank.state]
        param = names.get(index) or NumberKey(index)
        for slot in dict.fromkeys(slot for rank in holders for slot in rank.state[index]):
            with concerning(f"Tensor optimizer.state.{param}.{slot}"):
                value = _slot([r for r in holders if slot in r.state[index]], index, param, slot)
            checkpoint.put(("optimizer", "state", param, slot), value)
    if groups := next((rank.param_groups for rank in ranks if rank.param_groups), None):
        named = [{**g, "params": [names.get(i, i) for i in g["params"]]} for g in groups]
        checkpoint.put(("optimizer", "param_groups"), named)


def _slot(holders: list[_Rank], index: int, param: str, slot: str) -> Any:
    first = holders[0].state[index][slot]
    paired = any(rank.meta["paired_os"].get(index, {}).get(slot) for rank in holders)
    if not isinstance(first, Node) or not paired or not first.shape:
        return first
    return _join([r.piece(param, r.state[index][slot]) for r in holders if param in r.model])


def _join(pieces: list[Piece]) -> Node:
    """One tensor from its pieces. Each block goes where its recorded rank says."""
    metas = [meta for meta, _ in pieces if meta is not None]
    if not metas:
        return replicated([node for _, node in pieces])
    shared = ("dp_world_size", "tp_world_size", "tp_shard_dims", "tp_num_parts")
    if len(metas) < len(pieces) or any(m[key] != metas[0][key] for m in metas for key in shared):
        raise SourceError(f"its ranks disagree on how it is cut: {_files(pieces)}.")
    by_block: dict[int, list[tuple[dict[str, Any], Node]]] = {}
    for meta, (_, node) in zip(metas, pieces, strict=True):
        by_block.setdefault(expect(meta["tp_rank"], int), []).append((meta, node))
    count = metas[0]["tp_world_size"]
    if len(by_block) != count or sorted(by_block) != list(range(count)):
        raise IncompleteError(
            f"it has the TP blocks {some(sorted(by_block))} of {count}, in {_files(pieces)}."
        )
    blocks = [_block(by_block[rank]) for rank in range(count)]
    if not (metas[0]["tp_shard_dims"] and metas[0]["tp_num_parts"]):
        return replicated(blocks)
    shape = blocks[0].shape
    axes = (range(len(shape))[dim] for dim in metas[0]["tp_shard_dims"])
    dims, parts = zip(
        *sorted(zip(axes, as_shape(metas[0]["tp_num_parts"]), strict=True)), strict=True
    )
    if prod(parts) != count or len({block.shape for block in blocks}) > 1:
        raise SourceError(f"its blocks in {_files(pieces)} do not make a grid of {list(parts)}.")
    for dim, times in zip(dims, parts, strict=True):
        shape = with_item(shape, dim, shape[dim] * times)
    starts = [box.start for box in grid(shape, dims, parts)]
    return assemble(shape, list(zip(starts, blocks, strict=True)))


def _block(pieces: list[tuple[dict[str, Any], Node]]) -> Node:
    meta = pieces[0][0]
    if meta["zero_numel"] is None or meta["zero_orig_shape"] is None:
        return replicated([node for _, node in pieces])
    shape: Shape = as_shape(meta["zero_orig_shape"])
    by_rank: dict[int, list[Node]] = {}
    for each, node in pieces:
        by_rank.setdefault(expect(each["dp_rank"], int), []).append(node)
    return unflatten([replicated(by_rank[rank]) for rank in sorted(by_rank)], shape)


def _files(pieces: list[Piece]) -> str:
    return some(dict.fromkeys(url for _, node in pieces for url in files_of(node)), 4)


SOURCE = Source(NAME, has_file(re.compile(r"global_meta\.bin|meta-rank0\.bin")), describe)
