"""Reads one model type's section of catalogue.toml, which `make catalogue` generates."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.models.data import FOLDER, Data, Several
from ckptcore.models.names.rules import Rule
from ckptcore.models.names.wrappers import root
from ckptcore.models.sizes import Size

PATH = FOLDER / "catalogue.toml"
_MOST_NESTING = 4  # of models inside models

Words = Annotated[
    tuple[str, ...], BeforeValidator(lambda text: text.split() if isinstance(text, str) else text)
]


class TieGroup(Data):
    """Tensors that are copies of others, by their published names.

    Attributes:
        copies: Each copy, and the tensor that is stored for it.
        switch: The config's keys that turn the tie on or off. The first that is there decides.
        default: Whether the tie is on if the config has none of those keys.
        unless: Values in the config under which other tensors are tied than these.
        may_differ: Values in the config under which a copy that is stored has a value of its own.
    """

    copies: dict[str, str]
    switch: Several = ()
    default: bool = True
    unless: dict[str, bool] = {}
    may_differ: dict[str, bool] = {}


class InnerModel(Data):
    """A model inside another model. The inner config under `key` chooses its type."""

    key: str
    usual: str  # the type that the catalogue was made with
    published: str  # the prefix of its published names
    has_head: bool = False


class ClassFacts(Data):
    """A class of transformers. `native` names are the live ones, as in its `state_dict()`.

    Attributes:
        base: The attribute that holds the body. A file may have or lack it as a prefix.
        roots: The first two words of its tensors' names, in any spelling.
        labels: The tensor that has a row per label.
        body: A class whose renames, rules and old names hold under `base`.
        renames: Live prefixes, and their published ones.
        rules: For the tensors that are more than renamed.
        old: Published prefixes of earlier releases, and today's.
        flipped: Tensors that earlier releases stored with their last two dims exchanged, each with
            a dim and the size that it has today.
        has_old_endings: Whether `weight_g` and the like are its own names, not old spellings.
        shared: Tensors that are copies of others under some configs.
        unsaved: Tensors that `save_pretrained` leaves out.
        ignored: Patterns of the surplus names that `from_pretrained` expects.
        not_ignored: The class's own tensors that those patterns happen to match.
        fp32: Patterns of the live names that stay in fp32; `fp32_in_fp16` only in a fp16 model.
        is_opaque: The live and published names differ in a way that no rule expresses.
    """

    base: str = ""
    roots: Words = ()
    labels: str | None = None
    body: str | None = None
    renames: dict[str, str] = {}
    rules: tuple[Rule, ...] = ()
    sizes: dict[str, Size] = {}
    defaults: dict[str, int] = {}
    old: dict[str, str] = {}
    flipped: dict[str, tuple[int, str]] = {}
    has_old_endings: bool = False
    ties: tuple[TieGroup, ...] = ()
    shared: Words = ()
    unsaved: Words = ()
    ignored: Words = ()
    not_ignored: Words = ()
    fp32: Words = ()
    fp32_in_fp16: Words = ()
    parts: dict[str, InnerModel] = {}
    is_opaque: bool = False


@cache
def _text() -> bytes:
    return PATH.read_bytes()


@cache
def classes(model_type: str) -> dict[str, ClassFacts]:
    """A model type's classes. The likeliest class comes first, and the bare body last."""
    text, heading = _text(), f'\n["{model_type}"]\n'.encode(errors="replace")
    start = text.find(heading)
    if start < 0:
        return {}
    section = text[start : text.find(b"\n\n[", start + 1) % (len(text) + 1)]
    (fields,) = tomllib.loads(section.decode()).values()
    named = {name: own for name, own in fields.items() if name[0].isupper()}
    common = {key: value for key, value in fields.items() if key not in named}
    by_class = {name: ClassFacts.model_validate(common | own) for name, own in named.items()}
    return {name: _with_body(facts, by_class) for name, facts in by_class.items()}


def model_type_of(class_name: str) -> str | None:
    found = re.search(
        rb'\n\["([^"\n]+)"\.%b\]\n' % re.escape(class_name.encode(errors="replace")), _text()
    )
    return found[1].decode() if found else None


def for_config(facts: ClassFacts, config: Config, depth: int = 0) -> ClassFacts:
    """`facts`, with the facts of the inner models that `config` chooses in place of the usual."""
    for live, part in facts.parts.items() if depth < _MOST_NESTING else ():
        inner = lookup(config, part.key)
        model_type = inner.get("model_type") if isinstance(inner, dict) else None
        if isinstance(model_type, str) and model_type != part.usual:
            usual, actual = (_class_for(part, name) for name in (part.usual, model_type))
            facts = _without(facts, usual, live, part.published)
            facts = _with(
                facts, for_config(actual, inner, depth + 1), live, part.published, part.key
            )
    return facts


def _class_for(part: InnerModel, model_type: str) -> ClassFacts:
    by_class = list(classes(model_type).values()) or [ClassFacts()]
    return by_class[0 if part.has_head else -1]


def _with_body(facts: ClassFacts, by_class: dict[str, ClassFacts]) -> ClassFacts:
    if facts.body is None:
        return facts
    body = by_class[facts.body]
    naming = ClassFacts(renames=body.renames, rules=body.rules, old=body.old)
    return _with(facts, naming, facts.base, facts.base)


def _without(facts: ClassFacts, inner: ClassFacts, live: str, published: str) -> ClassFacts:
    """`facts` without the facts that came from the inner model `inner`."""
    update: dict[str, Any] = {}
    if inner.renames or inner.rules:
        update["renames"] = {n: p for n, p in facts.renames.items() if not _below([n], live)}
        update["rules"] = tuple(r for r in facts.rules if not _below(r.side(native=True), live))
    if inner.old:
        update["old"] = {old: now for old, now in facts.old.items() if not _below([old], published)}
    update["ties"] = tuple(tie for tie in facts.ties if not _below(tie.copies, published))
    return facts.model_copy(update=update)


def _below(names: Iterable[str], prefix: str) -> bool:
    return all(name.startswith(f"{prefix}.") for name in names)


def _with(
    facts: ClassFacts, inner: ClassFacts, live: str, published: str, key: str = ""
) -> ClassFacts:
    """Add `inner` under the prefixes `live` and `published`, and its config under `key`."""

    def in_config(keys: Iterable[str]) -> tuple[str, ...]:
        return tuple(f"{key}.{each}" for each in keys)

    def ties(group: TieGroup) -> TieGroup:
        return TieGroup(
            copies=moved(group.copies, published, published),
            switch=in_config(group.switch),
            default=group.default,
            unless={f"{key}.{name}": value for name, value in group.unless.items()},
            may_differ={f"{key}.{name}": value for name, value in group.may_differ.items()},
        )

    sizes = {
        n: size.model_copy(update={"key": in_config(size.key)}) for n, size in inner.sizes.items()
    }
    return facts.model_copy(
        update={
            "roots": (*facts.roots, *(root(f"{live}.{name}") for name in inner.roots)),
            "renames": moved(inner.renames, live, published) | facts.renames,
            "rules": (*facts.rules, *(moved_rule(rule, live, published) for rule in inner.rules)),
            "sizes": sizes | facts.sizes,
            "defaults": {f"{key}.{k}": v for k, v in inner.defaults.items()} | facts.defaults,
            "old": moved(inner.old, published, published) | facts.old,
            "ties": (*facts.ties, *map(ties, inner.ties)),
            "fp32": facts.fp32 + inner.fp32,
            "fp32_in_fp16": facts.fp32_in_fp16 + inner.fp32_in_fp16,
            "is_opaque": facts.is_opaque or inner.is_opaque,
        }
    )


def moved(names: dict[str, str], left: str, right: str) -> dict[str, str]:
    return {f"{left}.{a}": f"{right}.{b}" if b else right for a, b in names.items()}


def moved_rule(rule: Rule, live: str, published: str) -> Rule:
    def below(prefix: str, names: str | tuple[str, ...]) -> str | tuple[str, ...]:
        return (
            f"{prefix}.{names}" if isinstance(names, str) else tuple(f"{prefix}.{n}" for n in names)
        )

    sides = {"native": below(live, rule.native), "published": below(published, rule.published)}
    return Rule(**rule.model_dump() | sides)
