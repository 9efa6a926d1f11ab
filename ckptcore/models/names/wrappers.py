"""Finds the prefix that a wrapper put before a model's names, or that a bare body lacks."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckptcore.checkpoint.names import skeleton

_DEEPEST = 6  # words of a wrapper's prefix


class Prefix(NamedTuple):
    """The prefix to `strip` from a checkpoint's names, and the prefix to `add` in its place."""

    strip: str = ""
    add: str = ""
    roots: frozenset[str] = frozenset()  # of the model, to know the names that `add` is for
    rivals: tuple[str, ...] = ()  # other prefixes that hold such a model too

    def apply(self, name: str) -> str:
        if not name.startswith(self.strip):
            return name
        name = name.removeprefix(self.strip)
        is_body = self.add and root(name) not in self.roots and root(self.add + name) in self.roots
        return self.add + name if is_body else name


def root(name: str) -> str:
    """The first two words of a name, which tell a model's parts from one another."""
    return skeleton(".".join(name.split(".", 2)[:2]))


def find_prefix(names: Iterable[str], roots: Collection[str], base: str) -> Prefix:
    """The change that makes the most names begin with the model's `roots`, if one is clear."""
    roots, kinds = frozenset(roots), {skeleton(name): name for name in names}
    adds = ("", f"{base}.") if base else ("",)
    fitting: Counter[tuple[str, str]] = Counter()
    for name in kinds.values():
        words = name.split(".")
        for depth in range(min(_DEEPEST + 1, len(words))):
            strip, rest = "".join(f"{word}." for word in words[:depth]), ".".join(words[depth:])
            fitting.update((strip, add) for add in adds if root(add + rest) in roots)
    most = max(fitting.values(), default=0)
    # A change must do far better than a smaller one, since an inner module may look like a root.
    good = sorted((pair for pair, count in fitting.items() if 2 * count > most), key=_effort)
    if not good or good[0] == ("", ""):
        return Prefix()
    strip, add = good[0]
    rivals = {other for other, more in good if more == add and not other.startswith(strip)}
    return Prefix(strip, add, roots, tuple(sorted(rivals)))


def _effort(change: tuple[str, str]) -> tuple[int, ...]:
    strip, add = change
    return strip.count("."), len(add)
