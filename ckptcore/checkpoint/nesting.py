"""Turns nested dicts and lists into flat, dotted names as DCP does, and back."""

from collections.abc import Iterable
from typing import Any

from ckptcore.containers.pickle.records import Record
from ckptcore.tensors.node import Node

KeyPath = tuple[str | int, ...]  # keys of dicts, and positions in lists


class NumberKey(str):
    """A dict's integer key in a path, where a plain integer means a list position."""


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
