"""Reads the optimizer of a loaded source, and holds it against the model."""

import re
from dataclasses import replace
from functools import partial

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.find_model import without_wrappers
from ckptcore.checkpoint.optimizer.names import is_optimizer_state
from ckptcore.checkpoint.optimizer.reading import read_state
from ckptcore.checkpoint.optimizer.state import OptimizerState, Unmovable
from ckptcore.errors import some
from ckptcore.formats import registry
from ckptcore.models.model import Model
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input
from ckptcore.transforms.select import Selection

_OWN_FILE = re.compile(r"optimizer\.(pt|bin)")  # of transformers' Trainer, and of Accelerate


def read_optimizer(source: Input, context: Context) -> OptimizerState | None:
    """The optimizer under the source's names, if there is one. Raises if it cannot be moved."""
    checkpoint, model = source.checkpoint, source.model
    source.selection.require_model()
    for read in registry.optimizer_readers():
        if found := read(checkpoint, model, context.inputs, context.open):
            return found
    names = optimizer_entries(checkpoint, source.selection)
    if not any(name in checkpoint.tensors for name in names):
        if beside := list(filter(_OWN_FILE.fullmatch, source.own_folders[0].names)):
            raise Unmovable(
                f"{beside[0]} has only numbers for its parameters, and the weights' file does not "
                "keep their order",
                "Export the model alone with --select model.",
            )
        return None
    parameters, own_name = _parameters_in_order(source), partial(_own_name, source.selection)
    optimizer = read_state(checkpoint, names, parameters, own_name)
    for slot in optimizer.slot_names:
        _require_weights_shapes(slot, optimizer.slot(slot), model)
    return optimizer


def optimizer_entries(checkpoint: Checkpoint, selection: Selection) -> list[str]:
    names = (name for name in checkpoint.names if name not in selection.own_names)
    return list(filter(is_optimizer_state, names))


def _own_name(selection: Selection, name: str) -> str:
    stored = selection.prefix + name
    return selection.own_names.get(stored) or without_wrappers([name], unwrap=False)[0]


def _parameters_in_order(source: Input) -> dict[str, Node]:
    """The model's tensors in the order of the saved dict, without tied copies or known buffers."""
    checkpoint, own_names, model = source.checkpoint, source.selection.own_names, source.model
    stored = [name for name in {**checkpoint.paths, **checkpoint.tensors} if name in own_names]
    origins = model.published.origins()
    ties = model.architecture.ties.drop_copies(model.published.tensors)[1]
    copies = {name for tie in ties for name in origins[tie.copy]}
    names = (own_names[name] for name in stored if name not in checkpoint.buffers)
    return {n: model.stored[n] for n in names if n in model.stored and n not in copies}


def _require_weights_shapes(slot: str, tensors: Tensors, model: Model) -> None:
    """torchtitan trains q, k and v as one parameter, so some shapes meet only when published."""
    fused = {name: node for name, node in tensors.items() if name not in model.stored}
    published = replace(model, stored=fused).published.tensors if fused else {}
    weights = {**model.with_tied_copies, **model.stored}
    for name, node in ({n: t for n, t in tensors.items() if n not in fused} | published).items():
        if name not in weights:
            raise Unmovable(f"it has the parameter {name}, which is not among {some(weights, 2)}")
        if node.shape != weights[name].shape:
            raise Unmovable(
                f"the {slot} of {name} is {list(node.shape)}, and not one number for each weight"
            )
