"""A model's tensors as its source names them, and their way to the published names and onward."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import skeleton
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.models import stored_head
from ckptcore.models.architecture import Architecture, identify
from ckptcore.models.check.judge import is_extra_layer
from ckptcore.models.family import Family, family_of, model_types
from ckptcore.models.names.naming import FamilyNaming, Naming, namings
from ckptcore.models.names.translation import Translation, rename
from ckptcore.models.names.wrappers import Prefix
from ckptcore.models.ties import Tie
from ckptcore.quantization import detect
from ckptcore.tensors.node import Node, Tensors


@dataclass(frozen=True)
class Model:
    """
    Attributes:
        url: For messages.
        naming: A trainer's, or None if the names are transformers', live or published.
    """

    url: str
    tensors: Tensors
    architecture: Architecture
    naming: Naming | None
    prefix: Prefix

    @cached_property
    def trainer(self) -> FamilyNaming | None:
        return in_naming(self.architecture, self.naming, self.url) if self.naming else None

    @cached_property
    def as_saved(self) -> Translation:
        """Under the published names, with the older spellings that it has."""
        unwrapped = rename(self.tensors, self.prefix.apply)
        if self.trainer:
            return unwrapped.then(self.trainer.to_published)
        saved = unwrapped.then(self.architecture.pretrained.to_published)
        if scaled := detect.among(saved.rearranged, unwrapped.tensors):
            failed = dict.fromkeys(scaled, "it is quantized, and its scales would not follow it")
            return Translation(unwrapped.tensors, unwrapped.steps, failed)
        return saved

    @cached_property
    def published(self) -> Translation:
        """Under today's published names, which are the same whatever the source."""
        return self.as_saved.then(self.architecture.pretrained.modernise)

    def is_unpublished(self, name: str) -> bool:
        """Whether a name of `published` is the trainer's own buffer or table, and no weight."""
        if self.trainer is None:
            return False
        return name in self.trainer.unplaced or self.trainer.naming.is_derived(name)

    def is_no_weight(self, name: str) -> bool:
        """Whether a name of `published` is surely none of the live model's."""
        architecture = self.architecture
        if self.is_unpublished(name):
            return True
        if architecture.shapes is not None:
            return name not in architecture.shapes and architecture.pretrained.is_ignored(name)
        return architecture.is_known and architecture.pretrained.is_old_buffer(name)

    def weights(self, published: Tensors) -> dict[str, Node]:
        return {name: node for name, node in published.items() if not self.is_unpublished(name)}

    def filled(self, published: Tensors) -> dict[str, Node]:
        """With every name of each tied weight."""
        if self.architecture.is_known:
            return self.architecture.ties.filled(published)
        return stored_head.with_head(published, self.architecture.config)

    def stored_once(self, published: Tensors) -> tuple[dict[str, Node], list[Tie]]:
        if self.architecture.is_known:
            return self.architecture.ties.stored_once(published)
        return stored_head.without_head(published, self.architecture.config)

    def changed(self, published: Tensors) -> "Model":
        """The same model in the same spelling, with other values and perhaps more tensors."""
        known = self.published.tensors
        new = {name: node for name, node in published.items() if name not in known}
        if self.trainer:
            new = self.trainer.from_published(new).tensors
        tensors = self.published.back({n: node for n, node in published.items() if n in known})
        return replace(self, tensors=tensors | {self.prefix.strip + n: t for n, t in new.items()})

    def unknown(self) -> list[str]:
        """The names that a trainer's naming has no rule for. Refuses what shows another model."""
        if not (trainer := self.trainer):
            return []
        whose = f"{trainer.naming.title} {self.architecture.model_type}"
        names = [self.prefix.apply(name) for name in self.tensors]
        left = [n for n in names if not (trainer.covers(n, True) or trainer.naming.is_derived(n))]
        shapes, origins = self.architecture.shapes or {}, self.as_saved.origins()
        kept = {*left, *self.as_saved.failed}
        foreign = [name for name in left if any(other.knows(name) for other in namings().values())]
        foreign += [
            origins[name][0]
            for name in self.weights(self.as_saved.tensors)
            if name not in shapes and name not in kept
            if not (trainer.naming.has_extra_layers and is_extra_layer(self.architecture, name))
        ]
        if foreign:
            raise SourceError(
                f"{self.url} has {some(dict.fromkeys(foreign), 4)}, which {whose} with this "
                "config.json does not have. The config is another model's, and under it the rows "
                "of other weights could be put in the wrong order. Give the model's own with "
                "--assets."
            )
        if self.as_saved.failed:
            name, reason = next(iter(self.as_saved.failed.items()))
            raise SourceError(
                f"Tensor {name} in {self.url} does not fit {whose}: {reason}. A rank's file is "
                "missing, or the config is another model's (see --assets)."
            )
        return left


def model_of(
    url: str, tensors: Tensors, known: Architecture | Config | None, usual: str | None = None
) -> Model:
    """Works out how `tensors` are named. `usual` is the naming that their format mostly has."""
    architecture = known if isinstance(known, Architecture) else identify(known)
    naming, wrapper = naming_of(tensors, architecture.family, usual)
    if naming:
        return Model(url, tensors, architecture, naming, Prefix(wrapper))
    if not isinstance(known, Architecture):
        architecture = identify(known, tensors)
    return Model(url, tensors, architecture, None, architecture.prefix_in(tensors))


def comparable(a: Model, b: Model) -> tuple[Model, Model]:
    """Two models in a trainer's names need no translation if no family is there to give one."""
    family = a.architecture.family
    if a.naming and b.naming and not (family and a.naming.name in family.namings):
        return replace(a, naming=None), replace(b, naming=None)
    return a, b


def naming_of(
    names: Collection[str], family: Family | None, usual: str | None
) -> tuple[Naming | None, str]:
    """The trainer's naming that `names` are in, and a wrapper's prefix before them."""
    names = {skeleton(name): name for name in names}.values()  # one layer stands for all
    if usual and namings()[usual].marks is None:
        is_translated = any(name.startswith(("model.", "lm_head.")) for name in names)
        return (None if is_translated else namings()[usual]), ""
    marked = [naming for naming in namings().values() if naming.marks]
    possible = [naming for naming in marked if not family or naming.name in family.namings]
    prefixes = set().union(*(naming.prefixes(names) for naming in namings().values()))
    prefix = next(iter(prefixes)) if len(prefixes) == 1 and family and possible else ""
    bare = [name.removeprefix(prefix) for name in names]
    known = {naming.name: sum(map(naming.knows, bare)) for naming in namings().values()}
    best = max(possible or marked, key=lambda n: (known[n.name], n.name == usual))
    # A part of a model, such as a diff, may lack the marks.
    in_layers = any(name.startswith("layers.") and best.knows(name) for name in bare)
    is_usual = usual and not any(name.startswith(("model.", "lm_head.")) for name in bare)
    return (
        (best, prefix) if prefix in prefixes or (family and in_layers) or is_usual else (None, "")
    )


def in_naming(architecture: Architecture, naming: Naming, url: str) -> FamilyNaming:
    """Refuses unless the config's family is one that the trainer has."""
    family = architecture.family
    if family and naming.name in family.namings:
        return FamilyNaming(naming, family, architecture.config)
    if not architecture.config:
        raise OptionError(
            f"Between {naming.title} names and transformers', the order of each head's rows "
            f"depends on the family and on the head counts, and {url} does not say them. In the "
            "wrong order the model would load and talk nonsense. Pass --assets with a folder that "
            "has its config.json."
        )
    known = [t for t in model_types() if (each := family_of(t)) and naming.name in each.namings]
    raise OptionError(
        f"{naming.title} names are known for the model types {some(known, 20)}, and config.json's "
        f"is {architecture.model_type}. Taken for another family, {url} would load and be wrong."
    )
