"""A naming file: how a trainer names and lays out the tensors of the families that it has."""

import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import skeleton
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.models.architecture import Architecture
from ckptcore.models.data import Data
from ckptcore.models.family import Family, Part, TensorTable
from ckptcore.models.family_files import move
from ckptcore.models.names.rules import Rule
from ckptcore.models.names.templates import Matcher, fill
from ckptcore.models.names.translation import RuleSet, Translation, rename
from ckptcore.models.sizes import Sizes
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node, Tensors

_LEAVES = ("", ".weight", ".bias")  # what may follow the name in a rule
_MAX_EXTRA_LAYERS = 64  # a damaged config must not make rules without end


class Naming(Data):
    """The content of a naming.toml.

    Attributes:
        title: For messages, as in "Meta's names".
        marks: A pattern of the names that show this naming even without a config. A naming
            without marks is recognized only by the source's format.
        derived: A pattern of the names of tables that every model computes when it loads.
        unplaced: The trainer's own buffers, for the families that have no published name for them.
        adds_unplaced: Whether an export gets those buffers as zeros, for the trainer to load.
        has_extra_layers: Whether the trainer has the layers that predict further tokens.
        stores_ties_once: Whether a tied head is left out.
        step_counters: The entries that tell a resumed run its step.
        zero_counters: Other counters that a resumed run asks for.
    """

    name: str
    title: str
    marks: str | None = None
    derived: str
    rules: tuple[Rule, ...]
    unplaced: TensorTable = {}
    adds_unplaced: bool = True
    has_extra_layers: bool = False
    stores_ties_once: bool = False
    step_counters: tuple[str, ...] = ()
    zero_counters: tuple[str, ...] = ()

    @cached_property
    def any_family(self) -> RuleSet:
        """The rules for looking names up. Translating needs a family's sizes."""
        return RuleSet(self.rules, {})

    def is_derived(self, name: str) -> bool:
        return bool(re.fullmatch(self.derived, name))

    def knows(self, name: str) -> bool:
        found = self.any_family.match(name, native=True)
        return found is not None and found.rest in _LEAVES

    def prefixes(self, names: Collection[str]) -> set[str]:
        """What stands before the marks among `names`: an empty text, or a wrapper's prefix."""
        if self.marks is None:
            return set()
        marked = re.compile(rf"(|.*?\.)(?:{self.marks})")
        return {found[1] for name in names if (found := marked.fullmatch(name))}


class FamilyNaming:
    """A naming's rules for one family and config. Unplaced buffers keep their own names."""

    def __init__(self, naming: Naming, family: Family, config: Config) -> None:
        self.naming, sizes = naming, family.sizes_in(config)
        variant = family.namings[naming.name]
        if variant.needs and not sizes[variant.needs]:
            raise SourceError(
                f"config.json turns {family.sizes[variant.needs].key[0]} off, and {naming.title} "
                f"{family.model_type} has it on, so the rows would be in the wrong order."
            )
        parts = list(family.parts.values()) or [Part(family=family, config="", published={})]
        rules = [rule for part in parts for rule in _rules_of(part, naming, sizes)]
        self._extra_prefix = variant.extra_layers
        if variant.extra_layers and family.extra_layers:
            count = min(sizes[family.extra_layers], _MAX_EXTRA_LAYERS)
            rules += _for_extra_layers(rules, variant.extra_layers, sizes["layers"], count)
        self._rules, self._sizes = RuleSet(rules, sizes), sizes
        self._zero_centered = [move(g, p.published) for p in parts for g in p.family.zero_centered]
        self._extra = _ExtraNames(parts[0], sizes["layers"])
        self.text_prefix = parts[0].native.get(naming.name, "")
        homeless = {t: spec for t, spec in naming.unplaced.items() if not self._places(t)}
        self._homeless = Matcher((template, template) for template in homeless)
        self.unplaced = family.shapes(homeless, config)

    def _places(self, template: str) -> bool:
        return any(template in rule.side(native=True) for rule in self._rules.rules)

    def covers(self, name: str, native: bool) -> bool:
        found = self._rules.match(name if native else self._extra.to_numbered(name), native)
        return found.rest in _LEAVES if found else self._unplaced_name(name) in self.unplaced

    def may_be_extra_layer(self, native: str) -> bool:
        """Whether the trainer could keep a layer for multi-token prediction under this name."""
        if self._extra_prefix:
            return native.startswith(self._extra_prefix)
        return self.naming.has_extra_layers

    @property
    def has_extra_layers(self) -> bool:
        return self.naming.has_extra_layers or bool(self._extra_prefix)

    def is_zero_centered(self, native: str) -> bool:
        """Whether transformers keeps this norm's weight as its difference from 1."""
        if not self._zero_centered or not (found := self._rules.match(native, native=True)):
            return False
        published = found.value[0].side(native=False)[0] + found.rest
        return any(fnmatchcase(published, glob) for glob in self._zero_centered)

    def to_published(self, tensors: Tensors) -> Translation:
        translated = self._rules.apply(tensors, True, lambda name: self.covers(name, True))
        return translated.then(partial(rename, new_name=self._final_name))

    def from_published(self, tensors: Tensors) -> Translation:
        return rename(tensors, self._extra.to_numbered).then(
            lambda numbered: self._rules.apply(numbered, False, lambda n: self.covers(n, False))
        )

    def from_published_slots(self, tensors: Tensors) -> Translation:
        """As `from_published`, for an optimizer, which has the parameters as they are trained."""
        rules = sorted(self._rules.rules, key=lambda rule: not self._replaces_saved_form(rule))
        return rename(tensors, self._extra.to_numbered).then(
            lambda numbered: RuleSet(rules, self._sizes).apply(numbered, False)
        )

    def _replaces_saved_form(self, rule: Rule) -> bool:
        """A trained form holds for the families that save its parts in the same module."""
        if not rule.is_trained_form:
            return False
        saved = next(r for r in self._rules.rules if rule.side(False)[0] in r.side(False))
        modules = {fill(r.side(True)[0], {"layer": 0}).rpartition(".")[0] for r in (rule, saved)}
        return len(modules) == 1

    def _final_name(self, name: str) -> str:
        return self._extra.to_published(self._unplaced_name(name))

    def respelled(self, name: str) -> str:
        """A native name in the spelling that is written."""
        return self._unplaced_name(self._rules.respelled(name))

    def zeros(self) -> Iterator[tuple[str, Node]]:
        """The unplaced buffers as a run begins with them."""
        return ((name, Fill(F32, shape)) for name, shape in self.unplaced.items())

    def _unplaced_name(self, name: str) -> str:
        found = self._homeless.match(name) if self.unplaced else None
        return fill(found.value, found.numbers) + found.rest if found else name


class _ExtraNames:
    """The rules number a layer for multi-token prediction on from the last layer.

    Some families publish that layer under names of its own.
    """

    def __init__(self, text: Part, layers: int) -> None:
        layer = move(f"model.layers.{layers}.", text.published)
        self._published = {layer + tail: name for tail, name in text.family.extra_names.items()}
        self._numbered = {name: numbered for numbered, name in self._published.items()}

    def to_published(self, name: str) -> str:
        return move(name, self._published)

    def to_numbered(self, name: str) -> str:
        return move(name, self._numbered)


def in_naming(
    architecture: Architecture, naming: Naming, url: str, names: Collection[str] = ()
) -> FamilyNaming:
    """The naming's rules for this model. Raises unless the trainer has the config's family.

    `names` are the model's names in this naming, for the message.
    """
    family = architecture.family
    if family and naming.name in family.namings:
        return FamilyNaming(naming, family, architecture.config)
    if not architecture.config:
        raise OptionError(
            f"Between {naming.title} names and transformers', the order of each head's rows "
            f"depends on the family and on the head counts, and {url} does not say them. In the "
            "wrong order the model would load and talk nonsense.",
            "Pass --assets with a folder that has its config.json.",
        )
    ruleless = dict.fromkeys(skeleton(name) for name in names if not naming.knows(name))
    raise OptionError(
        f"{naming.title} names are not known for the model type {architecture.model_type}. Taken "
        f"for another family, {url} would load and be wrong."
        + (f" No rule has {some(ruleless, 6)}." if ruleless else ""),
        "`ckptflow families` lists the known types."
        + (" For another type, give your own rules with --source-names." if names else ""),
    )


def _rules_of(part: Part, naming: Naming, sizes: Sizes) -> Iterator[Rule]:
    """Yield the rules for a part's tensors, under the names that they have in the whole model."""
    family, prefix = part.family, part.native.get(naming.name, "")
    variant = family.namings[naming.name]
    for rule in (*variant.rules, *naming.rules):
        if _belongs_to(rule, family) and (not rule.when or sizes.get(rule.when)):
            rule = _with_rotary(rule, family.rotary if variant.interleaved else {})
            native = _each(rule.native, lambda name: prefix + name)
            published = _each(rule.published, partial(move, prefixes=part.published))
            is_moved = prefix or part.published
            yield _changed(rule, native=native, published=published) if is_moved else rule


def _for_extra_layers(rules: list[Rule], prefix: str, first: int, count: int) -> list[Rule]:
    """Copy the layers' rules for extra layers, which the trainer numbers from 0 under `prefix`."""

    def for_layer(rule: Rule, number: int) -> Rule:
        native = {"layers.{layer}.": f"{prefix}{number}."}
        published = {"model.layers.{layer}.": f"model.layers.{first + number}."}
        return _changed(
            rule,
            native=_each(rule.native, partial(move, prefixes=native)),
            published=_each(rule.published, partial(move, prefixes=published)),
        )

    of_layers = [rule for rule in rules if "{layer}" in rule.side(native=True)[0]]
    return [for_layer(rule, number) for number in range(count) for rule in of_layers]


def _each(names: str | tuple[str, ...], change: Callable[[str], str]) -> str | tuple[str, ...]:
    return change(names) if isinstance(names, str) else tuple(map(change, names))


def _changed(rule: Rule, **fields: Any) -> Rule:
    return Rule(**rule.model_dump() | fields)


def _belongs_to(rule: Rule, family: Family) -> bool:
    templates = {*family.tensors, *family.extra_tensors}
    return all(
        any(template + leaf in templates for leaf in _LEAVES)
        for template in rule.side(native=False)
    )


def _with_rotary(rule: Rule, rotary: dict[str, str]) -> Rule:
    heads = tuple(rotary.get(template, "") for template in rule.side(native=False))
    return _changed(rule, rotary=heads) if any(heads) else rule
