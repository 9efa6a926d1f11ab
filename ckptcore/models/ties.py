"""Tied weights, which a live model has under several names and a published one stores once."""

from typing import NamedTuple

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.models.catalogue import ClassFacts, TieGroup
from ckptcore.models.names.templates import Matcher
from ckptcore.tensors.node import Node, Tensors


class Tie(NamedTuple):
    """`copy` is left out because it repeats `kept`. Dedup proves that the nodes are equal."""

    kept: str
    copy: str
    kept_node: Node
    copy_node: Node
    has_switch: bool = True  # whether the config can untie them


class Ties:
    """The ties that a config turns on, under the published names."""

    def __init__(self, facts: ClassFacts, config: Config) -> None:
        groups = [group for group in facts.ties if _is_on(group, config)]
        self.copies = {copy: kept for group in groups for copy, kept in group.copies.items()}
        self._own = {c for g in groups if _says(config, g.may_differ) for c in g.copies}
        self._switched = {copy for group in groups if group.switch for copy in group.copies}
        self._shared = facts.shared

    def untied_copies(self, tensors: Tensors) -> list[str]:
        """The copies in `tensors` that have a value of their own, although the config ties them."""
        own = self._own & tensors.keys()
        return [copy for copy in own if tensors[copy] != tensors.get(self.copies[copy])]

    def add_copies(self, tensors: Tensors) -> dict[str, Node]:
        """`tensors` with each tied weight under all of its names."""
        result = dict(tensors)
        for copy, kept in self.copies.items():
            if copy in result and copy not in self._own:
                result.setdefault(kept, result[copy])
        for copy, kept in self.copies.items():
            if kept in result:
                result.setdefault(copy, result[kept])
        return result

    def drop_copies(self, tensors: Tensors) -> tuple[dict[str, Node], list[Tie]]:
        """`tensors` with each tied weight stored once, and the ties whose copy was dropped."""
        ties = [
            Tie(kept, copy, tensors[kept], tensors[copy], copy in self._switched)
            for copy, kept in self.copies.items()
            if copy in tensors and kept in tensors
            if copy not in self._own or tensors[copy] == tensors[kept]
        ]
        dropped = {tie.copy for tie in ties} | self._same_bytes(tensors)
        return {name: node for name, node in tensors.items() if name not in dropped}, ties

    def _same_bytes(self, tensors: Tensors) -> set[str]:
        """Copies that only a shared storage shows, as where ties depend on the layer count."""
        if not self._shared:
            return set()
        may_be_copy = Matcher((template, None) for template in self._shared)
        by_node: dict[Node, list[str]] = {}
        for name in sorted(tensors):
            if tensors[name].numel:
                by_node.setdefault(tensors[name], []).append(name)
        copies: set[str] = set()
        for names in by_node.values():
            listed = [name for name in names if may_be_copy.match(name)]
            copies.update(listed[1:] if listed == names else listed)
        return copies


def _is_on(group: TieGroup, config: Config) -> bool:
    stated = (value for key in group.switch if (value := lookup(config, key)) is not None)
    return bool(next(stated, group.default)) and not _says(config, group.unless)


def _says(config: Config, values: dict[str, bool]) -> bool:
    return any(lookup(config, key) is value for key, value in values.items())
