"""Named tensors and values: what a checkpoint and an export have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ckptcore.checkpoint.nesting import KeyPath, flat_name, flatten
from ckptcore.containers.dcp_item import ArchivedValue
from ckptcore.errors import OptionError, SourceError
from ckptcore.tensors.node import Node


@dataclass
class State:
    """A state dict under flat names.

    Attributes:
        url: The folder that the state comes from, for messages.
        values: The entries that are not tensors.
        paths: The keys that led to an entry, if the entry was nested.
    """

    url: str
    tensors: dict[str, Node] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, KeyPath] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.tensors, *self.values]

    def path(self, name: str) -> KeyPath:
        return self.paths.get(name, (name,))

    def value(self, name: str) -> Any:
        value = self.values[name]
        return value.load() if isinstance(value, ArchivedValue) else value

    def put(self, path: KeyPath, value: Any) -> None:
        """Add a nested value under flat names, as DCP flattens: `a.0.b` for `x["a"][0]["b"]`."""
        for leaf_path, leaf in flatten(value, path):
            name = flat_name(leaf_path)
            if name in self.tensors or name in self.values:
                raise SourceError(f"{self.url} has two entries that are both named {name}.")
            (self.tensors if isinstance(leaf, Node) else self.values)[name] = leaf
            if len(leaf_path) > 1:
                self.paths[name] = leaf_path

    def renamed(self, names: Mapping[str, str]) -> Self:
        """A copy with only the entries in `names`, under their new names."""
        taken: dict[str, str] = {}
        for old, new in names.items():
            if taken.setdefault(new, old) != old:
                raise OptionError(
                    f"{taken[new]} and {old} would both be named {new}.", "Choose other names."
                )
        return replace(
            self,
            tensors={names[n]: node for n, node in self.tensors.items() if n in names},
            values={names[n]: value for n, value in self.values.items() if n in names},
            paths={n: path for n, path in self.paths.items() if names.get(n) == n},
        )
