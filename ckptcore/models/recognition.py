"""Works out from a checkpoint's names which naming its model is in."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import INDEX
from ckptcore.errors import SourceError, some
from ckptcore.models.architecture import Architecture, identify
from ckptcore.models.check.request import OTHER_CONFIG
from ckptcore.models.family import Family
from ckptcore.models.model import Model
from ckptcore.models.names.naming import Naming
from ckptcore.models.names.wrappers import Prefix
from ckptcore.tensors.node import Tensors

Namings = Mapping[str, Naming]


def recognize(
    url: str,
    tensors: Tensors,
    known: Architecture | Config,
    namings: Namings,
    usual: str | None = None,
) -> Model:
    """`tensors` as the model of `known`. `usual` is the naming that their format mostly has."""
    architecture = known if isinstance(known, Architecture) else identify(known)
    naming, wrapper = find_naming(tensors, architecture.family, namings, usual)
    if naming and not architecture.publishes_as(tensors):
        return Model(url, tensors, architecture, naming, Prefix(wrapper))
    if not isinstance(known, Architecture):
        architecture = identify(known, tensors)
    return Model(url, tensors, architecture, None, architecture.prefix_in(tensors))


def find_naming(
    names: Collection[str], family: Family | None, namings: Namings, usual: str | None
) -> tuple[Naming | None, str]:
    """The trainer's naming that `names` are in, and a wrapper's prefix before them."""
    names = {INDEX.sub("#", name): name for name in names}.values()  # one layer stands for all
    if usual and namings[usual].marks is None:
        return (None if _look_published(names) else namings[usual]), ""
    marked = [naming for naming in namings.values() if naming.marks]
    possible = [naming for naming in marked if not family or naming.name in family.namings]
    prefixes = set().union(*(naming.prefixes(names) for naming in marked))
    prefix = next(iter(prefixes)) if len(prefixes) == 1 and family and possible else ""
    bare = [name.removeprefix(prefix) for name in names]
    best = max(possible or marked, key=lambda n: (sum(map(n.knows, bare)), n.name == usual))
    # A part of a model, such as a diff, may lack the marks.
    in_layers = family and any(name.startswith("layers.") and best.knows(name) for name in bare)
    is_found = prefix in prefixes or in_layers or (usual and not _look_published(bare))
    return (best, prefix) if is_found else (None, "")


def _look_published(names: Collection[str]) -> bool:
    return any(name.startswith(("model.", "lm_head.")) for name in names)


def comparable(a: Model, b: Model) -> tuple[Model, Model]:
    """The two models, left untranslated if both have a trainer's names that no family explains."""
    family = a.architecture.family
    if a.naming and b.naming and not (family and a.naming.name in family.namings):
        return replace(a, naming=None), replace(b, naming=None)
    return a, b


def untranslated_names(model: Model, namings: Namings) -> list[str]:
    """The names that the model's naming has no rule for.

    Raises if the names or shapes show that the config is another model's.
    """
    if not (trainer := model.trainer):
        return []
    names = map(model.prefix.apply, model.stored)
    left = [n for n in names if not (trainer.covers(n, True) or trainer.naming.is_derived(n))]
    whose = f"{trainer.naming.title} {model.architecture.model_type}"
    foreign = [name for name in left if any(other.knows(name) for other in namings.values())]
    if foreign := foreign + _not_in_family(model, {*left, *model.as_saved.failed}):
        raise SourceError(
            f"{model.url} has {some(dict.fromkeys(foreign), 4)}, which {whose} with this "
            "config.json does not have. The config is another model's, and under it the rows of "
            "other weights could be put in the wrong order.",
            OTHER_CONFIG,
        )
    if model.as_saved.failed:
        name, reason = next(iter(model.as_saved.failed.items()))
        raise SourceError(
            f"Tensor {name} in {model.url} does not fit {whose}: {reason}.", OTHER_CONFIG
        )
    return left


def _not_in_family(model: Model, untranslated: Collection[str]) -> list[str]:
    """The stored names that translate to tensors which the config's model does not have."""
    assert model.trainer
    architecture, origins = model.architecture, model.as_saved.origins()
    return [
        origins[name][0]
        for name in model.as_saved.tensors
        if name not in (architecture.shapes or ()) and name not in untranslated
        if not model.is_trainers_own(name)
        if not _is_for_drafting(architecture, name)
        or not model.trainer.may_be_extra_layer(model.prefix.apply(origins[name][0]))
    ]


def _is_for_drafting(architecture: Architecture, name: str) -> bool:
    """Qwen3-Next's config does not declare its layer for multi-token prediction."""
    return architecture.is_extra_layer(name) or name.startswith("mtp.")
