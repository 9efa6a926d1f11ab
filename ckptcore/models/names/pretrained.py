"""Between the names that transformers' classes have in memory, on disk, and on older disks."""

import re
from collections import Counter
from functools import cached_property

from ckptcore.checkpoint.config import Config
from ckptcore.models.catalogue import ClassFacts
from ckptcore.models.names.rules import Rule
from ckptcore.models.names.templates import Matcher
from ckptcore.models.names.translation import Link, RuleSet, Translation, rename
from ckptcore.models.sizes import resolve
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.node import Tensors

# `from_pretrained` reads these in any model.
OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


class Pretrained:
    """The catalogue's entry of one class, bound to a config."""

    def __init__(self, entry: ClassFacts, config: Config) -> None:
        self.entry = entry
        self._sizes = resolve(entry.sizes, config, entry.defaults)

    @cached_property
    def _rules(self) -> RuleSet:
        renames = [Rule(native=live, published=saved) for live, saved in self.entry.renames.items()]
        return RuleSet([*self.entry.rules, *renames], self._sizes)

    def to_published(self, tensors: Tensors) -> Translation:
        """Live names are translated, and published ones stay, in any mix.

        A name that both sides use for different things is taken as most of the others are.
        """
        if not self._rules.rules:
            return Translation(dict(tensors))
        sides = {name: self._rules.likely_side(name) for name in tensors}
        votes = Counter(sides.values())
        least = 0 if votes[1] > votes[-1] else 1
        return self._rules.apply(tensors, True, lambda name: sides[name] >= least)

    def to_live(self, published: Tensors) -> Translation:
        return self._rules.apply(published, False, lambda name: self._rules.likely_side(name) <= 0)

    def splits(self, live: str) -> bool:
        """Whether this is the whole name of a stacked tensor."""
        found = self._rules.match(live, native=True)
        return bool(found and not found.rest and found.value[0].index)

    def rearranges(self, published: str) -> bool:
        """Whether the live model has this tensor in another layout."""
        found = self._rules.match(published, native=False)
        return bool(found and not found.value[0].only_renames)

    def modernise(self, published: Tensors) -> Translation:
        """With today's spelling and layout of what older releases published."""
        if not self.entry.roots:  # no class is known
            return Translation(dict(published))
        return rename(published, self._modern_name).then(self._unflipped)

    def _modern_name(self, name: str) -> str:
        if self.entry.old and (found := self._old.match(name)):
            name = (found.value.format_map(found.numbers) + found.rest).removeprefix(".")
        for old, now in () if self.entry.has_old_endings else OLD_ENDINGS.items():
            if name.endswith(old):
                return name.removesuffix(old) + now
        return name

    @cached_property
    def _old(self) -> Matcher[str]:
        return Matcher(self.entry.old.items())

    def _unflipped(self, tensors: Tensors) -> Translation:
        def flip(some: Tensors) -> Tensors:
            return {name: transpose(node, 1, 2) for name, node in some.items()}

        flipped, links = Matcher(self.entry.flipped.items()), []
        for name, node in tensors.items() if self.entry.flipped else ():
            if (found := flipped.match(name)) and len(node.shape) == 3:
                dim, size = found.value
                if node.shape[dim] != self._sizes[size] == node.shape[3 - dim]:
                    links.append(Link({name: node}, flip({name: node}), flip))
        changed = {name: node for link in links for name, node in link.after.items()}
        return Translation({**tensors, **changed}, (links,))

    def is_ignored(self, name: str) -> bool:
        """Whether `from_pretrained` passes over a surplus tensor of this name without a word."""
        return bool(self._ignored.search(name))

    def is_old_buffer(self, name: str) -> bool:
        """Whether it is ignored, and the class has no tensor that could be mistaken for it."""
        return self.is_ignored(name) and not self._own.match(name)

    @cached_property
    def _own(self) -> Matcher[None]:
        return Matcher((template, None) for template in self.entry.not_ignored)

    @cached_property
    def _ignored(self) -> re.Pattern[str]:
        return re.compile("|".join((*self.entry.ignored, *OLD_BUFFERS)))
