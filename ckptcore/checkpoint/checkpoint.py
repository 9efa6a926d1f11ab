"""A checkpoint: names mapped to recipes, the values that are no tensors, and its side files."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckptcore.containers.dcp_item import ArchivedValue
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import OptionError, SourceError
from ckptcore.storage.base import Entry
from ckptcore.tensors.node import Node

KeyPath = tuple[str | int, ...]  # keys of dicts, and positions in lists


class NumberKey(str):
    """A dict's integer key in a path, where a plain integer means a list position."""


class Selected(NamedTuple):
    """A model, the stored names that it is made of, and the trainer's settings."""

    stored_names: list[str]
    tensors: dict[str, Node]
    args: Any


class OwnModel(NamedTuple):
    """How a format that knows its model takes it from the stored tensors, and in which naming."""

    naming: str
    select: Callable[[Mapping[str, Node]], Selected]


@dataclass
class Checkpoint:
    format: str
    url: str  # of its folder
    tensors: dict[str, Node] = field(default_factory=dict)
    file: str | None = None  # if it is one of the folder's files
    values: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, KeyPath] = field(default_factory=dict)  # of the names that were nested
    ranks: dict[str, int] = field(default_factory=dict)  # who wrote each file, where that is known
    unread: list[str] = field(default_factory=list)  # files and folders beside it with weights
    prefix: str = ""  # that selecting the model has taken off the names
    naming: str | None = None  # the trainer's naming that this format usually has
    own_model: OwnModel | None = None  # until the model is selected
    args: Any = None  # Megatron's, once it is
    beside: list[str] = field(default_factory=list)  # more folders that may have side files
    details: dict[str, int] = field(default_factory=dict)  # of the run, for `inspect`
    is_diff: bool = False
    replaces: bool = False  # given as a diff, it sets its tensors instead of adding to them
    shapes_inferred: bool = False  # so that a lost last rank looks like smaller tensors
    params: dict[str, Any] | None = None  # Meta's params.json
    config: dict[str, Any] | None = None  # Hugging Face's config.json
    assets: dict[str, Entry] = field(default_factory=dict)
    adapter: dict[str, Any] | None = None  # adapter_config.json, if it is an adapter alone
    folders: dict[str, str] = field(default_factory=dict)  # a step's subfolders, by top-level key
    state_warnings: list[str] = field(default_factory=list)  # only if all is selected
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return max(self.ranks.values(), default=0) + 1

    def path(self, name: str) -> KeyPath:
        return self.paths.get(name, (name,))

    def folder_of(self, name: str) -> str:
        """Which of `folders` an entry belongs in. One that was renamed goes with the model."""
        return self.folders.get(name.partition(".")[0]) or next(iter(self.folders.values()))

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

    def renamed(self, names: Mapping[str, str]) -> "Checkpoint":
        """Only the entries in `names`, under their new names."""
        taken: dict[str, str] = {}
        for old, new in names.items():
            if taken.setdefault(new, old) != old:
                raise OptionError(
                    f"{taken[new]} and {old} would both be named {new}. Choose other names."
                )
        return replace(
            self,
            tensors={names[n]: node for n, node in self.tensors.items() if n in names},
            values={names[n]: value for n, value in self.values.items() if n in names},
            paths={n: path for n, path in self.paths.items() if names.get(n) == n},
        )


def flat_name(path: Iterable[str | int]) -> str:
    return ".".join(map(str, path))


def flatten(value: Any, path: KeyPath = ()) -> Iterable[tuple[KeyPath, Any]]:
    if isinstance(value, Record) and value.entries:  # a subclass of dict
        value = value.entries if _has_nodes(value.entries) else value
    if isinstance(value, dict) and value and all(isinstance(key, str | int) for key in value):
        for key, item in value.items():
            yield from flatten(item, (*path, key if isinstance(key, str) else NumberKey(int(key))))
    elif isinstance(value, list | tuple) and _is_opened(value):
        for position, item in enumerate(value):
            yield from flatten(item, (*path, position))
    else:
        yield path, value


def nest(items: Iterable[tuple[KeyPath, Any]]) -> Any:
    """The inverse of `flatten`."""
    root: dict[Any, Any] = {}
    for path, value in items:
        level = root
        for key in path[:-1]:
            level = level.setdefault(key, _Level())
        level[path[-1]] = value
    return _restored(_Level(root))


class _Level(dict[Any, Any]):
    """A dict or list of the nesting, as against a value that happens to be a dict."""


def _restored(level: Any) -> Any:
    if not isinstance(level, _Level):
        return level
    if level and all(isinstance(key, int) for key in level):
        return [_restored(level[position]) for position in sorted(level)]
    return {int(k) if isinstance(k, NumberKey) else k: _restored(v) for k, v in level.items()}


def _is_opened(items: list[Any] | tuple[Any, ...]) -> bool:
    if _has_nodes(items):
        return True
    return isinstance(items, list) and any(
        isinstance(item, dict) or (isinstance(item, list) and _is_opened(item)) for item in items
    )


def _has_nodes(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_nodes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Node)
