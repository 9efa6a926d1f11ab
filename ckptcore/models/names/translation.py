"""Applies rules to a model's tensors, and remembers the way back to the original names."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptcore.errors import SourceError
from ckptcore.models.names.rules import Rule, Unfit
from ckptcore.models.names.templates import Match, Matcher, fill
from ckptcore.models.sizes import Sizes
from ckptcore.tensors.node import Node, Tensors

Place = tuple[Rule, int]  # a rule, and the position of one of its names


class Link(NamedTuple):
    """One use of a rule: `before` became `after`. `undo` turns a changed `after` back again."""

    before: Tensors
    after: Tensors
    undo: Callable[[Tensors], Tensors] | None = None  # none for a mere rename


@dataclass(frozen=True)
class Translation:
    """Tensors under their new names. The `failed` tensors did not fit their rule."""

    tensors: dict[str, Node]
    steps: tuple[list[Link], ...] = ()
    failed: dict[str, str] = field(default_factory=dict)  # with the reason

    def then(self, step: Callable[[Tensors], "Translation"]) -> "Translation":
        later = step(self.tensors)
        return Translation(later.tensors, self.steps + later.steps, self.failed | later.failed)

    def back(self, tensors: Tensors) -> dict[str, Node]:
        """Translate `tensors` from the new names to the old names. Unknown names are kept."""
        for links in reversed(self.steps):
            tensors = _undone(links, tensors)
        return dict(tensors)

    def origins(self) -> dict[str, list[str]]:
        """For each new name, the old ones that it was made of."""
        origins = {name: [name] for name in self.tensors}
        for links in reversed(self.steps):
            made_of = {name: link.before for link in links for name in link.after}
            for name, names in origins.items():
                origins[name] = [old for each in names for old in made_of.get(each, (each,))]
        return origins

    @property
    def rearranged(self) -> list[str]:
        """The old names of the tensors that were more than renamed."""
        return [name for links in self.steps for link in links if link.undo for name in link.before]


class RuleSet:
    def __init__(self, rules: Sequence[Rule], sizes: Sizes) -> None:
        self.rules, self._sizes = rules, sizes
        self._matchers = {
            native: Matcher(
                (template, (rule, position))
                for rule in rules
                for position, template in enumerate(rule.side(native))
            )
            for native in (True, False)
        }

    def match(self, name: str, native: bool) -> Match[Place] | None:
        return self._matchers[native].match(name)

    def respelled(self, name: str) -> str:
        """A native name in the spelling that is written."""
        if (found := self.match(name, native=True)) is None:
            return name
        rule, position = found.value
        return fill(rule.side(native=True)[position], found.numbers) + found.rest

    def likely_side(self, name: str) -> int:
        """1 for a native name, -1 for a published name, and 0 if the name could be either."""
        ours, theirs = (self.match(name, native) for native in (True, False))
        native, published = (len(found.rest if found else name) for found in (ours, theirs))
        return (native < published) - (native > published)

    def apply(
        self, tensors: Tensors, from_native: bool, only: Callable[[str], bool] = lambda name: True
    ) -> Translation:
        groups: dict[object, dict[str, Match[Place]]] = {}
        for name in tensors if self.rules else ():
            if (found := self.match(name, from_native)) and only(name):
                rule = found.value[0]
                shared = sorted(item for item in found.numbers.items() if item[0] != rule.index)
                groups.setdefault((id(rule), found.rest, *shared), {})[name] = found
        links: list[Link] = []
        failed: dict[str, str] = {}
        for group in groups.values():
            try:
                links.append(self._link(group, tensors, from_native))
            except Unfit as reason:
                failed |= dict.fromkeys(group, str(reason))
        links = [link for link in links if link.undo or link.before.keys() != link.after.keys()]
        return Translation(_replaced(tensors, links), (links,), failed)

    def _link(self, group: dict[str, Match[Place]], tensors: Tensors, from_native: bool) -> Link:
        (rule, _), numbers, rest = next(iter(group.values()))
        before = {name: tensors[name] for name in group}
        places = {(m.value[1], m.numbers.get(rule.index or "", 0)): n for n, m in group.items()}
        if len(places) < len(group):
            raise SourceError(f"{' and '.join(list(group)[:2])} are one tensor in two spellings.")

        def named(native: bool, part: int = 0, index: int = 0) -> str:
            return fill(rule.side(native)[part], {**numbers, rule.index or "": index}) + rest

        if rule.only_renames:
            return Link(before, {named(not from_native): tensors[places[0, 0]]})
        if from_native == rule.whole_is_native:
            whole = places[0, 0]
            grid = rule.take_apart(tensors[whole], self._sizes)
            names = [
                [named(not from_native, part, index) for index in range(len(nodes))]
                for part, nodes in enumerate(grid)
            ]
            return Link(before, _by_name(names, grid), self._joiner(rule, names, whole))
        count = 1 + max(index for _, index in places)
        names = [[] for _ in rule.side(from_native)]
        for part, row in enumerate(names):
            for index in range(count):
                if (part, index) not in places:
                    raise Unfit(f"it goes with {named(from_native, part, index)}, which is missing")
                row.append(places[part, index])
        whole = named(not from_native)
        after = self._joiner(rule, names, whole)(tensors)
        lengths = [] if rule.index else [tensors[row[0]].shape[rule.dim] for row in names]
        return Link(
            before,
            after,
            lambda changed: _by_name(names, rule.take_apart(changed[whole], self._sizes, lengths)),
        )

    def _joiner(
        self, rule: Rule, names: list[list[str]], whole: str
    ) -> Callable[[Tensors], Tensors]:
        return lambda parts: {
            whole: rule.put_together([[parts[name] for name in row] for row in names], self._sizes)
        }


def rename(tensors: Tensors, new_name: Callable[[str], str]) -> Translation:
    links = [
        Link({name: node}, {new: node})
        for name, node in tensors.items()
        if (new := new_name(name)) != name
    ]
    return Translation(_replaced(tensors, links), (links,))


def _by_name(names: Iterable[list[str]], grid: Iterable[list[Node]]) -> dict[str, Node]:
    rows = zip(names, grid, strict=True)
    return {name: node for row, nodes in rows for name, node in zip(row, nodes, strict=False)}


def _replaced(tensors: Tensors, links: list[Link]) -> dict[str, Node]:
    """`tensors` in their order, with each link's results in place of that link's inputs."""
    if not links:
        return dict(tensors)
    first = {next(iter(link.before)): link.after for link in links}
    taken = {name for link in links for name in link.before}
    result: dict[str, Node] = {}
    origins: dict[str, str] = {}
    for name, node in tensors.items():
        for new, made in (first.get(name, {}) if name in taken else {name: node}).items():
            if origins.setdefault(new, name) != name:
                raise SourceError(
                    f"{origins[new]} and {name} are both the model's {new}, so the checkpoint "
                    "holds two versions of it."
                )
            result[new] = made
    return result


def _undone(links: list[Link], tensors: Tensors) -> Tensors:
    """Undo each link whose results are all there. Its old names displace any other tensors'."""
    whole = [link for link in links if link.after.keys() <= tensors.keys()]
    backward = []
    for link in whole:
        now = {name: tensors[name] for name in link.after}
        if all(node is link.after[name] for name, node in now.items()):
            backward.append(Link(now, link.before))
        elif link.undo is None:
            backward.append(Link(now, dict(zip(link.before, now.values(), strict=True))))
        else:
            try:
                backward.append(Link(now, link.undo(now)))
            except Unfit as reason:
                raise SourceError(f"Tensor {next(iter(now))}: {reason}.") from None
    strays = {name for link in whole for name in link.before}
    strays -= {name for link in whole for name in link.after}
    return _replaced({n: node for n, node in tensors.items() if n not in strays}, backward)
