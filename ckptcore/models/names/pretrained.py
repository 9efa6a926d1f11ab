"""Translates between transformers' live names, its published names, and their older spellings."""

import re
from collections import Counter
from collections.abc import Iterable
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
_TOWER = re.compile(r"\.(vision|text)_model$|^(vision|text)_model\.")
OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


class Pretrained:
    """The catalogue's facts about one class, bound to a config."""

    def __init__(self, facts: ClassFacts, config: Config) -> None:
        self.facts = facts
        self._sizes = resolve(facts.sizes, config, facts.defaults)

    @cached_property
    def _rules(self) -> RuleSet:
        renames = [Rule(native=live, published=saved) for live, saved in self.facts.renames.items()]
        return RuleSet([*self.facts.rules, *renames], self._sizes)

    def to_published(self, tensors: Tensors) -> Translation:
        """Live names are translated, and published ones stay, in any mix.

        A name that both sides use for different things is taken as most of the others are.
        """
        if not self._rules.rules:
            return Translation(dict(tensors))
        return self._fuse_stacked_experts(tensors).then(self._live_to_published)

    def _fuse_stacked_experts(self, tensors: Tensors) -> Translation:
        """Some trainers stack the experts, but keep gate and up as two tensors."""
        holders = (n.removesuffix(".gate_proj") for n in tensors if n.endswith("experts.gate_proj"))
        rules = [
            Rule(native=(f"{h}.gate_proj", f"{h}.up_proj"), published=f"{h}.gate_up_proj", dim=1)
            for h in holders
            if self._splits(f"{h}.gate_up_proj")
        ]
        return RuleSet(rules, {}).apply(tensors, True)

    def _live_to_published(self, tensors: Tensors) -> Translation:
        sides = {name: self._rules.likely_side(name) for name in tensors}
        votes = Counter(sides.values())
        least = 0 if votes[1] > votes[-1] else 1
        return self._rules.apply(tensors, True, lambda name: sides[name] >= least)

    def to_live(self, published: Tensors) -> Translation:
        return self._rules.apply(published, False, lambda name: self._rules.likely_side(name) <= 0)

    def _splits(self, live: str) -> bool:
        """Whether `live` names a tensor that is published as one tensor per expert."""
        found = self._rules.match(live, native=True)
        return bool(found and not found.rest and found.value[0].index)

    def rearranges(self, published: str) -> bool:
        """Whether the live model has this tensor in another layout."""
        found = self._rules.match(published, native=False)
        return bool(found and not found.value[0].only_renames)

    def modernize(self, published: Tensors) -> Translation:
        """Give today's spelling and layout to tensors that an older release published."""
        if not self.facts.roots:  # no class is known
            return Translation(dict(published))
        return rename(published, self._modern_name).then(self._unflipped)

    def older_spellings(self, published: Iterable[str]) -> dict[str, str]:
        """Those of `published` that have an older prefix, by today's spelling."""
        return {now: name for name in published if (now := self._modern_prefix(name)) != name}

    def version_4_spellings(self, published: Iterable[str]) -> dict[str, str]:
        """For today's names, those with the level that transformers 4 has in CLIP-like towers."""
        levels = Matcher((now, old) for old, now in self.facts.old.items() if _TOWER.search(old))
        found = ((name, levels.match(name)) for name in published if not self._old.match(name))
        return {name: match.value + match.rest for name, match in found if match}

    def with_tower_level(self, name: str) -> str:
        """A live or published name with the level that transformers 4 has in a CLIP-like tower."""
        for old, now in self.facts.old.items():
            if _TOWER.search(old) and old.startswith(f"{now}."):
                name = re.sub(rf"(^|\.){re.escape(now)}\.", rf"\g<1>{old}.", name, count=1)
        return name

    def _modern_prefix(self, name: str) -> str:
        if self.facts.old and (found := self._old.match(name)):
            return (found.value.format_map(found.numbers) + found.rest).removeprefix(".")
        return name

    def _modern_name(self, name: str) -> str:
        name = self._modern_prefix(name)
        for old, now in () if self.facts.has_old_endings else OLD_ENDINGS.items():
            if name.endswith(old):
                return name.removesuffix(old) + now
        return name

    @cached_property
    def _old(self) -> Matcher[str]:
        return Matcher(self.facts.old.items())

    def _unflipped(self, tensors: Tensors) -> Translation:
        def flip(some: Tensors) -> Tensors:
            return {name: transpose(node, 1, 2) for name, node in some.items()}

        flipped, links = Matcher(self.facts.flipped.items()), []
        for name, node in tensors.items() if self.facts.flipped else ():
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
        """Whether the name is ignored, and is not also the name of one of the class's weights."""
        return self.is_ignored(name) and not self._own.match(name)

    @cached_property
    def _own(self) -> Matcher[None]:
        return Matcher((template, None) for template in self.facts.not_ignored)

    @cached_property
    def _ignored(self) -> re.Pattern[str]:
        return re.compile("|".join((*self.facts.ignored, *OLD_BUFFERS)))
