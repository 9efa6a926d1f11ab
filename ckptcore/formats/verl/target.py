"""Writes the files that each rank of a verl run under FSDP2 loads."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from ckptcore.checkpoint.optimizer.state import OptimizerState, Unmovable
from ckptcore.checkpoint.optimizer.writing import scheduler_state, slots_of, torch_groups
from ckptcore.containers import torchzip
from ckptcore.containers.documents import dump_json
from ckptcore.containers.layout import FileLayout, RawBytes, Role, TensorBytes
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import OptionError, some
from ckptcore.formats.export import Export
from ckptcore.formats.target import Target
from ckptcore.formats.verl.dtensors import mesh_of, shard_of
from ckptcore.job.options import Options
from ckptcore.models.check.by_class import list_parameters
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.node import Node


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    if not (ranks := options.ranks):
        raise OptionError("--to verl needs the number of ranks that will resume.", "Pass --ranks.")
    parameters, optimizer = list_parameters(export.config), export.optimizer
    groups = _members_in_order(optimizer, parameters) if optimizer else []
    _note_what_verl_needs(export)
    files = []
    for rank in range(ranks):
        mesh = mesh_of(rank, ranks)
        contents: dict[str, Any] = {"model": _model(export, parameters, mesh)}
        if optimizer:
            contents["optim"] = _optimizer(optimizer, groups, mesh)
            contents["extra_state"] = {"lr_scheduler": scheduler_state(optimizer)}
        for kind, content in contents.items():
            name = f"{kind}_world_size_{ranks}_rank_{rank}.pt"
            role = Role.SIDE if kind == "extra_state" else Role.WEIGHTS
            files.append(FileLayout(name, role, torchzip.save(content)))
    about = dump_json({"FSDP_version": 2, "world_size": ranks})
    return [*files, FileLayout("fsdp_config.json", Role.MARKER, [RawBytes(about)])]


def as_stored(export: Export, options: Options) -> dict[str, Node]:
    tensors = {f"model.{name}": node for name, node in export.model_tensors.items()}
    if optimizer := export.optimizer:
        groups = _members_in_order(optimizer, list_parameters(export.config))
        tensors |= {_stored_name(n, slot): node for n, slot, node in _slots(optimizer, groups)}
    return tensors


def _members_in_order(optimizer: OptimizerState, parameters: list[str]) -> list[list[str]]:
    """torch matches an optimizer's parameters by position, and checks no name and no shape."""
    known = set(parameters)
    if unknown := [name for name in optimizer.parameters if name not in known]:
        raise Unmovable(f"transformers' class has no parameter {some(unknown, 2)}")
    numbers = {name: parameter.group for name, parameter in optimizer.parameters.items()}
    groups = range(len(optimizer.groups))
    return [[name for name in parameters if numbers.get(name) == group] for group in groups]


def _note_what_verl_needs(export: Export) -> None:
    if not export.optimizer:
        export.report.note("There is no optimizer, so verl needs checkpoint.load_contents=[model]")
    elif (groups := len(export.optimizer.groups)) > 1:
        export.report.warn(
            f"The optimizer has {groups} groups, and verl builds one.",
            "Have the run build the same groups, or it will refuse the optimizer's files.",
        )


def _model(export: Export, parameters: list[str], mesh: Record) -> dict[str, Any]:
    """In the order that the optimizer's numbers refer to. FSDP2 leaves buffers whole."""
    weights = export.model_tensors
    shards = {n: shard_of(f"model.{n}", weights[n], mesh) for n in parameters if n in weights}
    buffers = {n: TensorBytes.whole(f"model.{n}", t) for n, t in weights.items() if n not in shards}
    return shards | buffers


def _optimizer(optimizer: OptimizerState, groups: list[list[str]], mesh: Record) -> dict[str, Any]:
    state: dict[int, dict[str, Any]] = {}
    for number, slot, node in _slots(optimizer, groups):
        name = _stored_name(number, slot)
        saved = shard_of(name, node, mesh) if node.shape else TensorBytes.whole(name, node)
        state.setdefault(number, {})[slot] = saved
    numbers = count()
    listed = [
        settings | {"params": [next(numbers) for _ in members]}
        for settings, members in zip(torch_groups(optimizer), groups, strict=True)
    ]
    return {"state": state, "param_groups": listed}


def _slots(optimizer: OptimizerState, groups: list[list[str]]) -> Iterator[tuple[int, str, Node]]:
    for number, name in enumerate(name for members in groups for name in members):
        for slot, node in slots_of(optimizer.parameters[name]).items():
            yield number, slot, node


def _stored_name(number: int, slot: str) -> str:
    return f"optimizer.state.{number}.{slot}"


TARGET = Target(lay_out, as_stored=as_stored)
