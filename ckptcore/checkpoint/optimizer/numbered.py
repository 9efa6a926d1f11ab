"""Finds the parameters of an optimizer that has only numbers for them.

The numbers follow the order in which the trainer listed the parameters. That order is taken to be
the model's only if every shape confirms it.
"""

import re
from collections import Counter
from itertools import accumulate

from ckptcore.checkpoint.optimizer.state import Unmovable
from ckptcore.errors import some
from ckptcore.tensors.assembly import concatenate
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.cutting import flat_range
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.views import reshape

Pieces = dict[str, dict[str, list[Node]]]  # by number and slot: the tensor, or each rank's shard
Held = dict[str, dict[str, dict[str, Node]]]  # by number, by the name of a parameter, and by slot

_LAYER = re.compile(r"(.*\.)?(layers|layer|h|blocks)\.[0-9]+\.")


def find_parameters(groups: list[list[str]], slots: Pieces, parameters: Tensors) -> Held:
    """`parameters` are in the model's order. They may include buffers."""
    _require_layers_in_order(list(parameters))
    numbers = [number for group in groups for number in group]
    pieces = (piece for own in slots.values() for each in own.values() for piece in each)
    has_matrices = any(len(node.shape) > 1 for node in parameters.values())
    if slots and has_matrices and all(len(piece.shape) == 1 for piece in pieces):
        return _cut_flat(groups, slots, parameters)
    whole = {n: {slot: each[0] for slot, each in slots.get(n, {}).items()} for n in numbers}
    if len(groups) == 1 and len(numbers) == len(parameters):
        names = dict(zip(numbers, parameters, strict=True))
    else:
        names = _match_shapes(groups, whole, parameters)
    return {number: {names[number]: whole[number]} for number in numbers}


def _match_shapes(
    groups: list[list[str]], slots: dict[str, dict[str, Node]], parameters: Tensors
) -> dict[str, str]:
    """A shape must lie in one group, which has all of the model's tensors of that shape."""
    if bare := [number for number, own in slots.items() if not own]:
        raise _unnamed(f"number {some(bare, 3)} has no state that shows its shape")
    shapes = {number: next(iter(own.values())).shape for number, own in slots.items()}
    by_shape: dict[Shape, list[str]] = {}
    for name, node in parameters.items():
        by_shape.setdefault(node.shape, []).append(name)
    names: dict[str, str] = {}
    position = {name: at for at, name in enumerate(parameters)}
    for group in groups:
        for shape, count in Counter(map(shapes.__getitem__, group)).items():
            if count != len(candidates := by_shape.pop(shape, [])):
                raise _unnamed(f"a group has {count} of the {len(candidates)} of {list(shape)}")
            names |= dict(zip((n for n in group if shapes[n] == shape), candidates, strict=True))
        if (order := [position[names[number]] for number in group]) != sorted(order):
            raise _unnamed("their shapes are not in the model's order")
    return names


def _require_layers_in_order(names: list[str]) -> None:
    """Sorted names have layer 10 before layer 2, and every layer has the same shapes."""
    last: dict[str, int] = {}
    for found in filter(None, map(_LAYER.match, names)):
        stack, _, number = found[0].rstrip(".").rpartition(".")
        if int(number) < last.get(stack, 0):
            raise _unnamed("the model is not stored in the order of its layers")
        last[stack] = int(number)


def _cut_flat(groups: list[list[str]], slots: Pieces, parameters: Tensors) -> Held:
    """FSDP1 flattens each parameter by itself, or else each layer, and before those the rest."""
    units: dict[str, list[str]] = {"": []}
    for name in parameters:
        units.setdefault(found[0] if (found := _LAYER.match(name)) else "", []).append(name)
    ways = ([[name] for name in parameters], list(units.values()), [list(parameters)])
    numbers, *other_groups = groups
    if other_groups or not (way := next((w for w in ways if len(w) == len(numbers)), None)):
        raise _unnamed("FSDP1's flat parameters are not the model's layers in one group")
    held: Held = {}
    for number, names in zip(numbers, way, strict=True):
        bounds = list(accumulate((parameters[name].numel for name in names), initial=0))
        flats = {slot: _join(each, bounds[-1]) for slot, each in slots.get(number, {}).items()}
        held[number] = {
            name: {
                slot: reshape(flat_range(flat, start, stop), parameters[name].shape)
                for slot, flat in flats.items()
            }
            for name, start, stop in zip(names, bounds, bounds[1:], strict=False)
        }
    return held


def _join(pieces: list[Node], size: int) -> Node:
    """The shards of `size` elements, which may be padded to one length."""
    flat = concatenate(pieces)
    if flat.numel not in (size, len(pieces) * -(-size // len(pieces))):
        raise _unnamed(f"FSDP1's shards of {flat.numel} elements stand where the model has {size}")
    return flat


def _unnamed(reason: str) -> Unmovable:
    return Unmovable(f"it has numbers in place of its parameters' names, and {reason}")
