"""A naming file: how a trainer names and lays out the tensors of the families that it has."""

import re
from collections.abc import Collection, Iterator
from functools import cached_property

from ckptcore.checkpoint.config import Config
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.models.architecture import Architecture
from ckptcore.models.data import Data
from ckptcore.models.family import Family, TensorTable, family_of, model_types
from ckptcore.models.names.rules import Rule
from ckptcore.models.names.templates import Matcher, fill
from ckptcore.models.names.translation import RuleSet, Translation, rename
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node, Tensors

_LEAVES = ("", ".weight", ".bias")  # what may follow the name in a rule


class Naming(Data):
    """The content of a naming.toml.

    Attributes:
        title: For messages, as in "Meta's names".
        marks: A pattern of the names that show this naming even without a config. A naming
            without marks is recognized only by the source's format.
        derived: A pattern of the names of tables that every model computes when it loads.
        unplaced: The trainer's own buffers, for the families that have no published name for them.
        has_extra_layers: Whether the trainer has the layers that predict further tokens.
        stores_ties_once: Whether a tied head is left out.
    """

    name: str
    title: str
    marks: str | None = None
    derived: str
    rules: tuple[Rule, ...]
    unplaced: TensorTable = {}
    has_extra_layers: bool = False
    stores_ties_once: bool = False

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
        rotary = family.rotary if variant.interleaved else {}
        rules = [_with_rotary(rule, rotary) for rule in (*variant.rules, *naming.rules)]
        self._rules = RuleSet([rule for rule in rules if _belongs_to(rule, family)], sizes)
        homeless = {t: spec for t, spec in naming.unplaced.items() if not self._places(t)}
        self._homeless = Matcher((template, template) for template in homeless)
        self.unplaced = family.shapes(homeless, config)

    def _places(self, template: str) -> bool:
        return any(template in rule.side(native=True) for rule in self._rules.rules)

    def covers(self, name: str, native: bool) -> bool:
        found = self._rules.match(name, native)
        return found.rest in _LEAVES if found else self._unplaced_name(name) in self.unplaced

    def to_published(self, tensors: Tensors) -> Translation:
        translated = self._rules.apply(tensors, True, lambda name: self.covers(name, True))
        return translated.then(lambda published: rename(published, self._unplaced_name))

    def from_published(self, tensors: Tensors) -> Translation:
        return self._rules.apply(tensors, False, lambda name: self.covers(name, False))

    def respelled(self, name: str) -> str:
        """A native name in the spelling that is written."""
        return self._unplaced_name(self._rules.respelled(name))

    def zeros(self) -> Iterator[tuple[str, Node]]:
        """The unplaced buffers as a run begins with them."""
        return ((name, Fill(F32, shape)) for name, shape in self.unplaced.items())

    def _unplaced_name(self, name: str) -> str:
        found = self._homeless.match(name) if self.unplaced else None
        return fill(found.value, found.numbers) + found.rest if found else name


def in_naming(architecture: Architecture, naming: Naming, url: str) -> FamilyNaming:
    """The naming's rules for this model. Raises unless the trainer has the config's family."""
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
    known = [t for t in model_types() if (each := family_of(t)) and naming.name in each.namings]
    raise OptionError(
        f"{naming.title} names are known for the model types {some(known, 20)}, and config.json's "
        f"is {architecture.model_type}. Taken for another family, {url} would load and be wrong."
    )


def _belongs_to(rule: Rule, family: Family) -> bool:
    templates = {*family.tensors, *family.extra_tensors}
    return all(
        any(template + leaf in templates for leaf in _LEAVES)
        for template in rule.side(native=False)
    )


def _with_rotary(rule: Rule, rotary: dict[str, str]) -> Rule:
    heads = tuple(rotary.get(template, "") for template in rule.side(native=False))
    return Rule(**rule.model_dump() | {"rotary": heads}) if any(heads) else rule
