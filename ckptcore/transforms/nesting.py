"""Takes the model out of a whole training state, and puts a changed one back in its place."""

from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint, KeyPath
from ckptcore.checkpoint.find_model import parameter_of
from ckptcore.errors import some
from ckptcore.tensors.node import Node
from ckptcore.transforms.select import own_names


class Nest:
    def __init__(self, state: Checkpoint) -> None:
        self._state = state
        self.prefix, self._own_names = own_names(state, "model")
        self.model = replace(state.renamed(self._own_names), paths={}, prefix=self.prefix)

    def holding(self, model: Checkpoint, keeps_spelling: bool = True) -> Checkpoint:
        """The state with `model` in it, and with its config and notes.

        With `keeps_spelling`, a tensor that is still there has its wrappers' words again.
        """
        state = self._state
        stored = {own: name for name, own in self._own_names.items()} if keeps_spelling else {}
        names = {own: stored.get(own, self.prefix + own) for own in model.tensors}
        weights = {names[own]: node for own, node in model.tensors.items()}
        gone = self._own_names.keys() - weights.keys()
        paths = {name: path for name, path in state.paths.items() if name not in gone}
        if outer := self._outer_path():
            paths = {name: (*outer, name.removeprefix(self.prefix)) for name in weights} | paths
        return replace(
            model,
            tensors={n: node for n, node in state.tensors.items() if n not in gone} | weights,
            values=state.values,
            paths=paths,
            warnings=[*model.warnings, *self._orphans(model)],
        )

    def inside(self, state: Checkpoint) -> dict[str, Node]:
        """The model's tensors in a state that `holding` has made."""
        others = self._state.tensors.keys() - self._own_names.keys()
        return {
            name.removeprefix(self.prefix): node
            for name, node in state.tensors.items()
            if name not in others
        }

    def _outer_path(self) -> KeyPath:
        """The dicts that the model lies in."""
        path, depth = self._state.path(next(iter(self._own_names))), self.prefix.count(".")
        return path[:depth] if len(path) > depth else ()

    def _orphans(self, model: Checkpoint) -> list[str]:
        renamed = set(self._own_names.values()) - model.tensors.keys()
        slots = [name for name in self._state.tensors if renamed and parameter_of(name) in renamed]
        if not slots:
            return []
        return [
            f"The optimizer's state keeps its stored names and layout ({some(slots, 1)}), so it "
            "does not go with the renamed weights."
        ]
