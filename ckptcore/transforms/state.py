"""Puts a model back into the training state that `select.split_state` took it from."""

from ckptcore.checkpoint.find_model import parameter_of
from ckptcore.checkpoint.nesting import KeyPath
from ckptcore.checkpoint.optimizer.names import is_optimizer_state, stored_parameter_of
from ckptcore.checkpoint.state import State
from ckptcore.tensors.node import Tensors
from ckptcore.transforms.select import Selection


def names_in_state(selection: Selection, tensors: Tensors, keeps_spelling: bool) -> dict[str, str]:
    """The export's name for each of the model's tensors.

    With `keeps_spelling`, a tensor gets back the words that wrappers had put into its name.
    """
    if selection.state is None:
        return {name: name for name in tensors}
    stored = {own: name for name, own in selection.own_names.items()} if keeps_spelling else {}
    return {own: stored.get(own, selection.prefix + own) for own in tensors}


def join_state(selection: Selection, url: str, weights: Tensors) -> State:
    """The training state, with `weights` in place of its model. `weights` have their full names."""
    if (state := selection.state) is None:
        return State(url, dict(weights))
    gone = selection.own_names.keys() - weights.keys()
    paths = {name: path for name, path in state.paths.items() if name not in gone}
    if outer := _outer_path(selection, state):
        paths = {name: (*outer, name.removeprefix(selection.prefix)) for name in weights} | paths
    others = {name: node for name, node in state.tensors.items() if name not in gone}
    return State(url, others | dict(weights), state.values, paths)


def _outer_path(selection: Selection, state: State) -> KeyPath:
    """The keys of the dicts that the model lies in."""
    path, depth = state.path(next(iter(selection.own_names), "")), selection.prefix.count(".")
    return path[:depth] if len(path) > depth else ()


def orphaned_slots(selection: Selection, tensors: Tensors, is_rearranged: bool) -> list[str]:
    """The optimizer's entries that no longer fit the model, which now has `tensors`.

    Slots that are keyed by number follow the order of the parameters. Those still fit unless
    tensors were split or joined.
    """
    names, before = (
        selection.state.names if selection.state else [],
        {*selection.own_names.values()},
    )
    slots = (name for name in names if name not in selection.own_names and is_optimizer_state(name))

    def is_orphan(slot: str) -> bool:
        if (parameter := stored_parameter_of(slot)) is None:
            return False
        if parameter_of(slot) in before or parameter in selection.own_names:
            return (
                parameter not in tensors and parameter.removeprefix(selection.prefix) not in tensors
            )
        return is_rearranged

    return list(filter(is_orphan, slots))
