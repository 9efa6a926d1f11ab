"""Reads the state of a torch optimizer out of a training state.

HOLDER.state.PARAMETER.SLOT             PARAMETER is a name or a number
HOLDER.state.NUMBER.SLOT.rank_R         FSDP1's flat shards
HOLDER.param_groups.NUMBER.SETTING      with the group's members in `params`
HOLDER.param_groups.PARAMETER.SETTING   flattened, as torchtitan has it
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from ckptcore.checkpoint.optimizer import numbered
from ckptcore.checkpoint.optimizer.names import holder_of
from ckptcore.checkpoint.optimizer.state import OptimizerState, Parameter, Settings, Unmovable
from ckptcore.checkpoint.state import State
from ckptcore.errors import some
from ckptcore.tensors.compute import can_compute, read_scalar
from ckptcore.tensors.node import Node, Tensors

_SLOT = re.compile(r"(.+?)\.([^.]+)(?:\.rank_([0-9]+))?")
_NO_SETTINGS = ("params", "param_names", "step")

Saved = dict[str, dict[str, Any]]  # by a parameter's name or number, and then by key


def read_state(
    state: State, names: Collection[str], parameters: Tensors, own_name: Callable[[str], str]
) -> OptimizerState:
    """Read the entries `names`.

    `parameters` are the model's, in the order of its modules. `own_name` takes the wrappers' words
    out of a parameter's name.
    """
    holder = _only_holder(state, names)
    steps, slots = _read_slots(state, names, f"{holder}.state.")
    groups = _read_groups(state, names, f"{holder}.param_groups.")
    members = {str(key): number for number, group in enumerate(groups) for key in group["params"]}
    if strays := [key for key in slots if key not in members]:
        raise Unmovable(f"no group has the parameter {some(strays, 2)}")
    found = {}
    for key, held in _by_name(groups, slots, parameters, own_name).items():
        group = members[key]
        step = steps.get(key, groups[group].get("step"))
        for name, own in held.items():
            found[name] = Parameter(group, None if step is None or not own else int(step), own)
    return OptimizerState(
        [{k: v for k, v in group.items() if k not in _NO_SETTINGS} for group in groups],
        found,
        holder=holder,
        scheduler_step=_count(state, r"(.*\.)?(lr_)?schedulers?\.([0-9]+\.)?last_epoch"),
        samples=_count(state, "global_samples"),
    )


def _only_holder(state: State, names: Collection[str]) -> str:
    if odd := [name for name in names if name in state.tensors and not holder_of(name)]:
        raise Unmovable(f"{some(odd, 2)} is not stored by parameter")
    holders = list(dict.fromkeys(filter(None, map(holder_of, names))))
    if len(holders) != 1:
        raise Unmovable(f"there are {len(holders)} optimizers ({some(holders or names, 3)})")
    return holders[0]


def _read_slots(
    state: State, names: Collection[str], prefix: str
) -> tuple[dict[str, Any], numbered.Pieces]:
    steps: dict[str, Any] = {}
    ranks: dict[tuple[str, str], dict[int, Node]] = {}
    for name in names:
        if not (found := name.startswith(prefix) and _SLOT.fullmatch(name.removeprefix(prefix))):
            continue
        key, slot, rank = found.groups()
        if slot == "step":
            steps[key] = _plain_value(state, name)
        elif name in state.tensors and can_compute(state.tensors[name]):
            ranks.setdefault((key, slot), {})[int(rank or 0)] = state.tensors[name]
        elif name in state.tensors or state.value(name) is not None:
            raise Unmovable(f"{name} does not have a floating number for each weight")
    slots: numbered.Pieces = {}
    for (key, slot), pieces in ranks.items():
        slots.setdefault(key, {})[slot] = [pieces[rank] for rank in sorted(pieces)]
    return steps, slots


def _read_groups(state: State, names: Collection[str], prefix: str) -> list[Settings]:
    saved: Saved = {}
    for name in (name for name in names if name.startswith(prefix)):
        key, _, setting = name.removeprefix(prefix).rpartition(".")
        saved.setdefault(key, {})[setting] = _plain_value(state, name)
    if all(isinstance(group.get("params"), list) for group in saved.values()):
        return [saved[key] for key in sorted(saved, key=lambda key: (len(key), key))]
    groups: dict[str, Settings] = {}  # flattened: equal settings make a group
    for parameter in sorted(saved, key=_position_in(state, prefix).__getitem__):
        alike = repr(sorted(saved[parameter].items()))
        groups.setdefault(alike, saved[parameter] | {"params": []})["params"].append(parameter)
    return list(groups.values())


def _position_in(state: State, prefix: str) -> dict[str, int]:
    """DCP shuffles its entries, but keeps their paths in the order of the saved dict."""
    names = (name for name in (*state.paths, *state.names) if name.startswith(prefix))
    keys = dict.fromkeys(name.removeprefix(prefix).rpartition(".")[0] for name in names)
    return {key: position for position, key in enumerate(keys)}


def _by_name(
    groups: list[Settings],
    slots: numbered.Pieces,
    parameters: Tensors,
    own_name: Callable[[str], str],
) -> numbered.Held:
    members = [list(map(str, group["params"])) for group in groups]
    names = [group.get("param_names") or group["params"] for group in groups]
    if not all(isinstance(name, str) for each in names for name in each):
        return numbered.find_parameters(members, slots, parameters)
    if flat := [key for key, own in slots.items() if any(len(p) > 1 for p in own.values())]:
        raise Unmovable(f"the state of {some(flat, 2)} is kept per rank")
    return {
        key: {own_name(name): {slot: pieces[0] for slot, pieces in slots.get(key, {}).items()}}
        for keys, each in zip(members, names, strict=True)
        for key, name in zip(keys, each, strict=False)
    }


def _plain_value(state: State, name: str) -> Any:
    if name not in state.tensors:
        return state.value(name)
    if state.tensors[name].numel != 1:
        raise Unmovable(f"{name} is not one number")
    return read_scalar(state.tensors[name])


def _count(state: State, pattern: str) -> int | None:
    values = (state.value(name) for name in state.values if re.fullmatch(pattern, name))
    return next((value for value in values if type(value) is int), None)
