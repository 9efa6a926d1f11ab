"""A naming file that a user wrote. It has the format of the trainers' own, and is only read."""

import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import ValidationError

from ckptcore.errors import OptionError, SourceError, some, suggestion
from ckptcore.models.architecture import Architecture
from ckptcore.models.names.naming import Naming
from ckptcore.models.names.rules import Rule
from ckptcore.models.names.templates import Matcher, holes
from ckptcore.models.names.translation import RuleSet, Translation
from ckptcore.models.sizes import Sizes
from ckptcore.quantization import detect
from ckptcore.tensors.node import Tensors

_WORDS = r"(?:[^{}()|]|\{[A-Za-z_]\w*\})*"
_TEMPLATE = re.compile(rf"{_WORDS}(?:\({_WORDS}(?:\|{_WORDS})*\){_WORDS}){{0,8}}")


class UserNaming(Naming):
    """`interleaved` says whether the trainer rotates neighbouring rows of q and k together."""

    title: str = ""
    derived: str = "(?!)"
    rules: tuple[Rule, ...] = ()
    interleaved: bool | None = None

    @classmethod
    def parse(cls, document: dict[str, Any], url: str) -> Self:
        try:
            naming = cls.model_validate(document | {"name": url})
            re.compile(naming.derived)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"][:3]))
            hint = suggestion(
                str(first["loc"][-1]), {*cls.model_fields, *Rule.model_fields} - {first["loc"][-1]}
            )
            raise OptionError(f"{url}: {place}: {first['msg']}.{hint}") from None
        except re.error as error:
            raise OptionError(f"{url}: derived is no regular expression: {error}.") from None
        for rule in naming.rules:
            for fault in _faults(rule):
                raise OptionError(f"{url}: the rule for {some(rule.side(native=True))} {fault}.")
        return naming

    def covers(self, name: str) -> bool:
        """A rule that only renames covers everything below its name. Others cover one module."""
        found = self.any_family.match(name, native=True)
        return bool(found and (found.value[0].only_renames or self.knows(name)))

    def translate(self, tensors: Tensors, architecture: Architecture) -> Translation:
        weights = {name: node for name, node in tensors.items() if not self.is_derived(name)}
        sizes = self._sizes(architecture)
        result = RuleSet(self.rules, sizes).apply(weights, True, self.covers)
        if self.interleaved:
            rotary = RuleSet(self._rotary_rules(architecture), sizes)
            result = result.then(lambda named: rotary.apply(named, True))
        for name, reason in result.failed.items():
            raise SourceError(f"Tensor {name} does not fit its rule in {self.name}: {reason}.")
        if coded := detect.among(result.rearranged, {**weights, **result.tensors}):
            raise OptionError(
                f"{self.name} would rearrange the quantized {some(coded, 2)} without their scales.",
                "Add --dequantize.",
            )
        return result

    def renames_rotary_rows(self, translated: Translation, architecture: Architecture) -> bool:
        """Whether q and k came from other names, by rules that leave their rows' order open."""
        if architecture.family is None or any(any(rule.rotary) for rule in self.rules):
            return False
        rotary = Matcher(architecture.family.rotary.items())
        return any(rotary.match(n) and old != [n] for n, old in translated.origins().items())

    def _sizes(self, architecture: Architecture) -> Sizes:
        """The family's sizes, and the config's whole numbers under their keys."""
        sizes = {key: value for key, value in architecture.config.items() if type(value) is int}
        sizes |= architecture.sizes
        for rule in self.rules:
            named = (rule.pad, rule.groups, rule.shards, *rule.shares, *rule.rotary)
            for size in (*named, *rule.unflatten, *(rule.swap or ())):
                if not size or isinstance(size, int):
                    continue
                if size not in sizes:
                    raise OptionError(
                        f"{self.name} uses the size {size}, which is no key of config.json and no "
                        f"size of the model's family.{suggestion(size, sizes)}",
                        ""
                        if architecture.config
                        else "Pass --assets with the model's config.json.",
                    )
        return sizes

    def _rotary_rules(self, architecture: Architecture) -> list[Rule]:
        family = architecture.family
        if any(any(rule.rotary) for rule in self.rules):
            raise OptionError(
                f"{self.name} has both `interleaved` and rules with `rotary`, which would reorder "
                "the rows twice.",
                "Keep one of the two.",
            )
        if not (family and any(variant.interleaved for variant in family.namings.values())):
            raise OptionError(
                f"{self.name} says `interleaved`, and ckptflow does not know which rows a "
                f"{architecture.model_type or 'model without a config.json'} rotates.",
                "Give `rotary` in the rule of each such tensor instead.",
            )
        return [Rule(native=t, published=t, rotary=(heads,)) for t, heads in family.rotary.items()]


def _faults(rule: Rule) -> Iterator[str]:
    native, published = rule.side(native=True), rule.side(native=False)
    for template in (*native, *published):
        if not template or not _TEMPLATE.fullmatch(template):
            yield f"has {template!r}, which is no name with {{holes}} and (a|b) choices"
        if len(set(holes(template))) < len(holes(template)):
            yield f"has one hole twice in {template}"
    if not (native and published) or not (rule.whole_is_native or isinstance(rule.published, str)):
        yield "must have one name on one side, and one or more on the other"
        return
    whole, parts = (native, published) if rule.whole_is_native else (published, native)
    wanted = {*holes(whole[0]), *filter(None, [rule.index])}
    if any(set(holes(part)) != wanted for part in parts):
        yield "must have the same holes on both sides, and at most one more in the parts"
    if any(len(each) not in (0, len(parts)) for each in (rule.shares, rule.rotary)):
        yield "must have one entry of `shares` and of `rotary` for each part"
    if rule.when:
        yield "cannot have `when`, since the file is for one model"
    if min(rule.dim, rule.interleave or 0, *(rule.transpose or (0,))) < 0:
        yield "must count dims from 0"
