"""A model's tensors under the names that a caller's state dict has, in whichever naming."""

from collections.abc import Collection
from typing import NamedTuple

from ckptcore.errors import SourceError, some
from ckptcore.formats.registry import namings
from ckptcore.models import catalogue
from ckptcore.models.model import Model
from ckptcore.models.names.wrappers import root
from ckptcore.models.recognition import comparable, recognize, untranslated_names
from ckptcore.quantization import detect
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node


class Matched(NamedTuple):
    """A model's tensors, sorted by whether the caller's state dict has a place for them.

    Attributes:
        tensors: Those that have a place, under the caller's names.
        unused: The other weights, under their published names.
        dropped: The trainer's own buffers that have no place.
    """

    tensors: dict[str, Node]
    unused: dict[str, Node]
    dropped: dict[str, Node]


def under_names(model: Model, names: Collection[str]) -> Matched:
    """Translate `model` to the naming that `names` are in."""
    # The caller's shapes may be those of shards. Without elements, a tensor is only ever renamed,
    # and one that a rule would rearrange is listed as failed.
    blanks = dict.fromkeys(names, Fill(F32, (0,)))
    model, wanted = comparable(
        model, recognize("the state dict", blanks, model.architecture, namings())
    )
    # This refuses another family's config, under which rows would be misplaced.
    untranslated_names(model, namings())
    have, trainer = model.with_tied_copies, wanted.trainer
    native = (
        trainer.from_published(have) if trainer else model.architecture.pretrained.to_live(have)
    )
    made_of, zeros = native.origins(), dict(trainer.zeros()) if trainer else {}
    tensors: dict[str, Node] = {}
    used: set[str] = set()
    for name, (own, *_) in wanted.published.origins().items():
        if name not in wanted.published.failed:
            if (node := have.get(name, zeros.get(name))) is not None:
                tensors[own] = node
                used.add(name)
        elif (spelled := trainer.respelled(name) if trainer else name) in native.tensors:
            if coded := detect.among(made_of[spelled], have):
                raise SourceError(f"{some(coded, 2)} are quantized, so they cannot become {own}.")
            if spelled not in native.failed:
                tensors[own] = native.tensors[spelled]
                used.update(made_of[spelled])
    served = {id(have[name]) for name in used if name in have}
    unused = {
        name: node
        for name, node in model.published.tensors.items()
        if id(node) not in served and not model.is_trainers_own(name)
    }
    buffers = model.trainer.unplaced if model.trainer else {}
    return Matched(tensors, unused, {n: have[n] for n in have if n in buffers and n not in used})


def may_be_passed_over(model: Model, name: str) -> bool:
    """Published files hold old buffers, and the heads of other classes than their config's."""
    architecture = model.architecture
    if model.is_no_weight(name):
        return True
    others = catalogue.classes(architecture.model_type or "").values()
    is_own = root(name) in architecture.facts.roots
    return not is_own and any(root(name) in other.roots for other in others)
