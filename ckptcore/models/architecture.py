"""Which model a config and its tensors are: its family, and its class in transformers."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.checkpoint.names import skeleton
from ckptcore.models import catalogue
from ckptcore.models.catalogue import ClassFacts, TieGroup
from ckptcore.models.family import Family, family_of
from ckptcore.models.names.pretrained import Pretrained
from ckptcore.models.names.wrappers import Prefix, find_prefix, root
from ckptcore.models.sizes import Sizes
from ckptcore.models.ties import Ties
from ckptcore.tensors.boxes import Shape

HEAD = "lm_head.weight"

_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight"
)
_TIE_KEY = "tie_word_embeddings"
_PRETRAINING = ("ForMaskedLM", "ForPreTraining")
_EXTRA_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_TASK_HEADS = ("score.", "classifier.", "pre_classifier.", "classification_head.", "qa_outputs.")


@dataclass(frozen=True)
class Architecture:
    """What is known about the model of one config.

    Attributes:
        config: Empty if there is none.
        name: The class, as the config names it or else as the tensors suggest.
        facts: What the catalogue knows of the class, which may be nothing.
        is_custom: Whether the model's code may be other than transformers'.
    """

    config: Config
    model_type: str | None
    family: Family | None
    name: str | None
    facts: ClassFacts
    is_custom: bool

    @property
    def is_known(self) -> bool:
        return bool(self.facts.roots)

    @cached_property
    def pretrained(self) -> Pretrained:
        return Pretrained(self.facts, self.config)

    @cached_property
    def ties(self) -> Ties:
        return Ties(self.facts, self.config)

    @cached_property
    def sizes(self) -> Sizes:
        return self.family.sizes_in(self.config) if self.family else {}

    def prefix_in(self, names: Iterable[str]) -> Prefix:
        return find_prefix(names, self.facts.roots, self.facts.base) if self.is_known else Prefix()

    def publishes_as(self, names: Iterable[str]) -> bool:
        """Whether a class without a family has such names. Some classes keep a trainer's names."""
        return not self.family and all(root(name) in self.facts.roots for name in names)

    def is_extra_layer(self, name: str) -> bool:
        """Whether a tensor belongs to the layers for multi-token prediction.

        transformers does not load those layers. Serving engines draft with them.
        """
        if self._extra_layer is None:
            return False
        return bool(self._extra_layer.search(name))

    @cached_property
    def extra_layer_keys(self) -> list[str]:
        """The keys with which the config, or the family's default, declares such layers."""
        holders = {"": self.config, "text_config.": self.config.get("text_config") or {}}
        stated = [
            prefix + key
            for prefix, holder in holders.items()
            for key in _EXTRA_LAYER_KEYS
            if type(holder.get(key)) is int and holder[key] > 0
        ]
        size = self.family and self.family.extra_layers
        is_default = not stated and self.family and size and self.sizes[size]
        return [_EXTRA_LAYER_KEYS[0]] if is_default else stated

    @cached_property
    def _extra_layer(self) -> re.Pattern[str] | None:
        """Such layers lie under `mtp`, or are numbered on from the model's own layers."""
        if not self.extra_layer_keys:
            return None
        key = self.extra_layer_keys[0]
        count = lookup(self.config, key, 1)
        layers_key = "text_config.num_hidden_layers" if "." in key else "num_hidden_layers"
        first = self.sizes.get("layers") or lookup(self.config, layers_key)
        numbers = range(first, first + min(count, 64)) if type(first) is int else ()
        numbered = [rf"^(model\.)?(language_model\.)?(model\.)?layers\.{n}\." for n in numbers]
        return re.compile("|".join([r"(^|\.)mtp(_layers|_block)?\.", *numbered]))

    @cached_property
    def shapes(self) -> dict[str, Shape] | None:
        """Every published tensor, tied copies included, if a family file has this class."""
        if self.family is None:
            return None
        family, name = self.family, self.name or self.family.heads[0]
        head = next((head for head in family.heads if name.endswith(head)), "")
        shapes = family.shapes(family.tensors, self.config, head)
        if head or (self.is_custom and name not in catalogue.classes(family.model_type)):
            return shapes
        if family.body and name.endswith("Model"):
            return {name.removeprefix(family.body): shape for name, shape in shapes.items()}
        return None


def identify(config: Config | None, names: Collection[str] = ()) -> Architecture:
    """The model of `config`. If the config names no class, the tensors' `names` choose one."""
    config = config or {}
    stated = next(iter(config.get("architectures") or ()), None)
    model_type = config.get("model_type") or (stated and catalogue.model_type_of(stated))
    family = family_of(model_type)
    classes = catalogue.classes(family.model_type if family else model_type) if model_type else {}
    if stated and stated not in classes and not family:
        classes = catalogue.classes(catalogue.model_type_of(stated) or "") or classes
    is_foreign, has_code = bool(stated) and stated not in classes, "auto_map" in config
    name = stated
    if stated in classes:
        facts = classes[stated]
    elif family and not classes:
        facts = _of_family(family)
    elif classes and (family or not (is_foreign and has_code)):
        likeliest = _likeliest(classes, names)
        name, facts = (stated if family and stated else likeliest), classes[likeliest]
    else:
        facts = _of_unknown_class(names) if config else ClassFacts()
    is_custom = is_foreign or (has_code and not family)
    return Architecture(
        config, model_type, family, name, catalogue.for_config(facts, config), is_custom
    )


def _of_family(family: Family) -> ClassFacts:
    """The facts of a family that is newer than the catalogue, or is not in transformers."""
    is_tied = bool(family.defaults.get(_TIE_KEY))
    return ClassFacts(
        base=(family.body or "").removesuffix("."),
        roots=tuple({root(template) for template in family.tensors}),
        ties=(TieGroup(copies=family.ties, switch=(_TIE_KEY,), default=is_tied),),
    )


def _of_unknown_class(names: Collection[str]) -> ClassFacts:
    """transformers ties any class's `lm_head` to its embedding if the config says so."""
    embeddings = [name for name in names if is_embedding(name)]
    if len(embeddings) != 1:
        return ClassFacts()
    tie = TieGroup(copies={HEAD: embeddings[0]}, switch=(_TIE_KEY,), default=False)
    return ClassFacts(ties=(tie,))


def is_embedding(name: str) -> bool:
    """Whether this is a usual name for the matrix that has a row per token."""
    return bool(_EMBEDDING.fullmatch(name))


def _roots(facts: ClassFacts, names: Collection[str]) -> tuple[Prefix, list[str]]:
    """The root of each kind of name, as this class would have it."""
    kinds = {skeleton(name): name for name in names}.values()
    prefix = find_prefix(kinds, facts.roots, facts.base)
    return prefix, [root(prefix.apply(name)) for name in kinds]


def _head(facts: ClassFacts) -> set[str]:
    """The roots outside the body. A class that is a body has none."""
    outside = {each for each in facts.roots if not each.startswith(skeleton(f"{facts.base}."))}
    return outside if len(outside) < len(facts.roots) else set()


def _likeliest(classes: dict[str, ClassFacts], names: Collection[str]) -> str:
    def fit(name: str) -> tuple[int, ...]:
        prefix, found = _roots(facts := classes[name], names)
        copies = {root(copy) for group in facts.ties for copy in group.copies}
        absent = _head(facts) - set(found) - copies
        return sum(each in facts.roots for each in found), -len(absent), prefix == Prefix()

    return max(classes, key=fit) if names else next(iter(classes))


def is_task_head(name: str) -> bool:
    """Whether a tensor belongs to a head that a fine-tune adds, such as a reward model's."""
    return name.removeprefix("language_model.").startswith(_TASK_HEADS)


def classifier_for(architecture: Architecture, names: Collection[str]) -> str | None:
    """The class whose head the tensors have, if that is one class and not the config's own."""
    facts, family = architecture.facts, architecture.family
    if architecture.is_custom or not any(word in name for name in names for word in _TASK_HEADS):
        return None
    classes = catalogue.classes(family.model_type if family else architecture.model_type or "")
    classifiers = {n: other for n, other in classes.items() if any(map(is_task_head, other.roots))}
    found = set(_roots(facts, names)[1])
    fits = all(each in facts.roots for each in filter(is_task_head, found))
    own_head = _head(facts).difference(*(other.roots for other in classifiers.values()))
    if architecture.config.get("architectures") and (fits or own_head & found):
        return None
    misfits = {
        name: len(set(other.roots) ^ theirs)
        for name, other in classifiers.items()
        if {*filter(is_task_head, other.roots)} <= (theirs := set(_roots(other, names)[1]))
        if other.labels
        or not any(each.startswith(("score.", "classifier.")) for each in other.roots)
    }
    best = [name for name, count in misfits.items() if count == min(misfits.values())]
    return best[0] if len(best) == 1 else None


def body_for(architecture: Architecture, names: Collection[str]) -> str | None:
    """The bare class, if these tensors are an encoder's body under its pretraining config.

    Embedding models are published that way. Any other missing head is a lost weight.
    """
    facts, name = architecture.facts, architecture.name or ""
    if architecture.is_custom or not name.endswith(_PRETRAINING):
        return None
    prefix, found = _roots(facts, names)
    if not prefix.add or _head(facts) & set(found):
        return None
    return next(reversed(catalogue.classes(architecture.model_type or "")), None)
