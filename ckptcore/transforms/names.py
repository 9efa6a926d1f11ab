"""--names: the model's tensors under the names that the export is to have.

Filters and renames come between two steps. `first_names` leaves transformers' names as the source
has them, and `final_names` then makes them the published or the live ones.
"""

from collections.abc import Sequence
from dataclasses import replace

from ckptcore.checkpoint.config import Config
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.job.options import Job
from ckptcore.job.sharding import matches
from ckptcore.models import stored_head
from ckptcore.models.check.judge import is_extra_layer
from ckptcore.models.model import Model, in_naming
from ckptcore.models.names.naming import Naming, namings
from ckptcore.models.names.translation import Translation
from ckptcore.models.ties import Tie
from ckptcore.quantization import detect
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.select import passes


def first_names(model: Model, job: Job) -> tuple[dict[str, Node], list[str]]:
    """Translates from a trainer's names, or to them. Also returns notes."""
    wanted = namings().get(job.naming)
    if keeps_its_names(model, job):
        return _respelled(model), []
    _refuse_unknown(model, model.unknown(), job.exclude, model.naming)
    if wanted:
        return _for_trainer(model, wanted, job.exclude)
    if model.naming is None:
        return dict(model.tensors), []
    note = f"{model.naming.title} names and rows are put in transformers' order"
    return model.weights(model.published.tensors), [note]


def keeps_its_names(model: Model, job: Job) -> bool:
    """Whether the job only cuts a model anew that is in the target's own naming already."""
    return model.naming is not None and model.naming.name == job.naming == job.target.names


def _respelled(model: Model) -> dict[str, Node]:
    assert model.naming
    # Where one name means several things, only the family's rules can say which.
    rules = model.naming.any_family if model.naming.marks else model.trainer
    assert rules
    return {rules.respelled(model.prefix.apply(n)): node for n, node in model.tensors.items()}


def _refuse_unknown(
    model: Model, names: list[str], exclude: Sequence[str], naming: Naming | None
) -> None:
    unknown = [name for name in names if not any(matches(name, glob) for glob in exclude)]
    if unknown and naming:
        raise SourceError(
            f"{model.url} has {some(unknown)}, for which there is no translation between "
            f"{naming.title} names and those of transformers' {model.architecture.model_type}. "
            "Without them it would be another model."
        )


def _for_trainer(
    model: Model, naming: Naming, exclude: Sequence[str]
) -> tuple[dict[str, Node], list[str]]:
    architecture = model.architecture
    trainer = in_naming(architecture, naming, model.url)
    published = model.filled(model.published.tensors)
    left_out = [
        name
        for name in published
        if name not in (architecture.shapes or ()) and name not in trainer.unplaced
        if model.is_no_weight(name) or is_extra_layer(architecture, name)
        if not (naming.has_extra_layers and trainer.covers(name, native=False))
    ]
    for name in left_out:
        del published[name]
    translated = _whole(trainer.from_published(published), published, model.url)
    unknown = [name for name in published if not trainer.covers(name, native=False)]
    _refuse_unknown(model, unknown, exclude, naming)
    zeros = {name: node for name, node in trainer.zeros() if name not in translated}
    notes = [f"Names and rows are put in {naming.title} order"]
    notes += [f"Added as zeros: {some(zeros, 2)}"] if zeros else []
    notes += [f"Left out, as no part of it there: {some(left_out, 2)}"] if left_out else []
    return translated | zeros, notes


def _refuse_quantized(names: list[str], url: str) -> None:
    if names:
        raise OptionError(
            f"{some(names, 2)} in {url} are quantized, and these names would rearrange them "
            "without their scales. Add --dequantize."
        )


def _whole(translation: Translation, before: Tensors, url: str) -> dict[str, Node]:
    _refuse_quantized(detect.among(translation.rearranged, before), url)
    if translation.failed:
        name, reason = next(iter(translation.failed.items()))
        raise SourceError(f"Tensor {name} in {url} cannot take these names: {reason}.")
    return translation.tensors


def final_names(model: Model, tensors: Tensors, job: Job) -> tuple[dict[str, Node], list[Tie]]:
    """`tensors` are what is left of `model`, which has the first names. Also returns its ties."""
    if model.naming and model.naming.stores_ties_once:
        return _stored_once(replace(model, tensors=tensors))
    if job.naming not in ("published", "live"):
        return with_stored_head(tensors, model.architecture.config, job)
    now = replace(model, tensors=tensors)
    if job.naming == "live":
        return _live(now, job), []
    saved, architecture = now.as_saved.tensors, model.architecture
    if architecture.family and not (job.include or job.exclude):
        saved = now.filled(saved)  # a source may have kept the head's name, and not the embedding's
    unsaved = set(architecture.entry.unsaved)
    return now.stored_once({name: node for name, node in saved.items() if name not in unsaved})


def _stored_once(model: Model) -> tuple[dict[str, Node], list[Tie]]:
    """For a model in a trainer's names."""
    _, ties = model.stored_once(model.published.tensors)
    origins = model.published.origins() if ties else {}
    copies = {name for tie in ties for name in origins[tie.copy]}
    return {name: node for name, node in model.tensors.items() if name not in copies}, ties


def _live(model: Model, job: Job) -> dict[str, Node]:
    if not model.architecture.config:
        raise OptionError("--names live needs the model's config.json: pass --assets.")
    architecture, published = model.architecture, model.published.tensors
    if architecture.entry.is_opaque:
        raise SourceError(f"No rule gives the live names of {architecture.name}.")
    weights = {
        name: node
        for name, node in model.filled(published).items()
        if name in published or passes(name, job.include, job.exclude)
        if not (model.is_no_weight(name) or is_extra_layer(architecture, name))
    }
    _, packed = detect.plain_shapes(weights)
    _refuse_quantized(list(filter(architecture.pretrained.rearranges, packed)), model.url)
    return _whole(architecture.pretrained.to_live(weights), weights, model.url)


def with_stored_head(
    tensors: Tensors, config: Config, job: Job
) -> tuple[dict[str, Node], list[Tie]]:
    """`from_pretrained` wants a tied head once, and a trainer's loader under both names."""
    if job.naming != "stored" or (job.target.is_pretrained and job.selection == "all"):
        return dict(tensors), []
    if job.target.is_pretrained:
        return stored_head.without_head(tensors, config)
    if job.include or job.exclude:
        return dict(tensors), []
    return stored_head.with_head(tensors, config), []


def live_would_differ(model: Model, tensors: Tensors) -> bool:
    """Whether the loaded model's `state_dict()` has names that `tensors` lack."""
    if model.naming or not model.architecture.is_known:
        return False
    live = model.architecture.pretrained.to_live(model.filled(model.published.tensors))
    return not live.tensors.keys() <= tensors.keys()


def dropped(model: Model, job: Job) -> dict[str, Node]:
    """The trainer's buffers that the export's naming has no place for."""
    if model.naming is None or model.naming.name == job.naming:
        return {}
    unplaced = model.trainer.unplaced if model.trainer else {}
    return {name: node for name, node in model.published.tensors.items() if name in unplaced}


def notes(model: Model, before: Tensors, after: Tensors, job: Job) -> list[str]:
    """What `final_names` has done."""
    if job.naming in namings():
        return []
    found = [] if job.target.is_pretrained or job.naming == "live" else about_live(model, after)
    if job.naming == "stored":
        return [*added(before, after), *found]
    if model.prefix.strip:
        found.append(f"Took the prefix {model.prefix.strip} off the names")
    if model.architecture.entry.is_opaque:
        found.append(f"The names are as stored: no rule gives those of {model.architecture.name}")
    if new := [name for name in after if name not in before]:
        found.append(f"{len(new)} tensors got their {job.naming} names, such as {new[0]}")
    return found


def added(before: Tensors, after: Tensors) -> list[str]:
    return [f"{name} is added, as the tied embedding" for name in after if name not in before]


def about_live(model: Model, tensors: Tensors) -> list[str]:
    if not live_would_differ(replace(model, tensors=tensors), tensors):
        return []
    return ["The loaded model's state_dict() has other names than these; --names live gives those"]
