"""Step 4: give the model the names that `--names` asks for, and put it back into its state."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ckptcore.errors import CkptError, OptionError, SourceError, some
from ckptcore.formats import registry
from ckptcore.formats.export import Export
from ckptcore.formats.peft.keys import is_lora
from ckptcore.job.options import Options
from ckptcore.models.model import Model
from ckptcore.models.names.naming import FamilyNaming, Naming, in_naming
from ckptcore.models.names.translation import Translation
from ckptcore.models.recognition import untranslated_names
from ckptcore.models.ties import Tie
from ckptcore.quantization import detect
from ckptcore.report import Report
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input
from ckptcore.transforms.routing_bias import judge_routing_bias
from ckptcore.transforms.state import join_state, names_in_state, orphaned_slots

# A layer for drafting may repeat the embedding and the head, and old buffers are computed anew.
_NO_WEIGHT_OF_ITS_OWN = re.compile(r"\.(embed_tokens|shared_head\.head|rotary_emb)\.|position_ids$")


@dataclass
class _Named:
    """The model's tensors under their new names. The other fields are those of `Export`."""

    tensors: dict[str, Node]
    ties: list[Tie] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    refusals: dict[str, CkptError] = field(default_factory=dict)


def name(model: Model, source: Input, context: Context) -> Export:
    naming, selection = export_naming(model, source, context.options), source.selection
    is_untouched = naming == "stored" or model.adapter_config is not None
    named = (
        _Named(dict(model.stored)) if is_untouched else _translate(model, naming, source, context)
    )
    full_names = names_in_state(selection, named.tensors, keeps_spelling=is_untouched)
    weights = {full_names[own]: node for own, node in named.tensors.items()}
    state = join_state(selection, model.url, weights)
    refusals = {full_names[own]: error for own, error in named.refusals.items()}
    if not is_untouched:
        refusals |= _refuse_orphans(source, named.tensors)
    elif not context.options.target.is_pretrained and live_names_differ(model):
        context.report.note(
            "The loaded model's state_dict() has other names; --names live gives those"
        )
    prefix = selection.prefix if selection.state else ""
    return Export(
        **vars(state),
        naming=naming,
        config=dict(model.config),
        side_files=model.side_files,
        adapter_config=model.adapter_config,
        adapters=model.adapters,
        settings=model.settings,
        subfolders=source.checkpoint.subfolders,
        prefix=prefix,
        model_names={full: own for own, full in full_names.items()},
        ties=named.ties,
        left_out=[prefix + each for each in (*named.left_out, *(tie.copy for tie in named.ties))],
        refusals=refusals,
        report=context.report,
    )


def export_naming(model: Model, source: Input, options: Options) -> str:
    """The value of `--names`, or its default.

    No trainer loads published names. So a target that trainers load gets the live names, unless
    the source is itself a training state.
    """
    if options.to == "deepspeed" and not (
        options.names or model.naming or model.architecture.is_known
    ):
        return "stored"  # DeepSpeed trains any module
    if options.naming != "stored" or options.names or options.target.is_pretrained:
        return options.naming
    if options.source_names:
        return "live"
    selection, architecture = source.selection, model.architecture
    is_model_alone = selection.state is None or (
        source.checkpoint.is_pretrained
        and not options.select
        and len(selection.tensors) == len(selection.state.names)
    )
    if not is_model_alone or not architecture.is_known or is_lora(model.stored):
        return "stored"
    if model.naming or architecture.facts.is_opaque or _is_wrapped(model):
        return "stored"
    return "stored" if _quantized_and_rearranged(model, model.published.tensors) else "live"


def _is_wrapped(model: Model) -> bool:
    return model.prefix.strip not in ("", f"{model.architecture.facts.base}.")


def live_names_differ(model: Model) -> bool:
    """Whether the loaded model's `state_dict()` has names that `model.stored` lacks."""
    if model.naming or not model.architecture.is_known:
        return False
    live = model.architecture.pretrained.to_live(model.with_tied_copies)
    return not live.tensors.keys() <= model.stored.keys()


def is_only_resharded(model: Model, naming: str, options: Options) -> bool:
    """Whether the model has the target format's own names already."""
    return model.naming is not None and model.naming.name == naming == options.target.names


def _translate(model: Model, naming: str, source: Input, context: Context) -> _Named:
    _require_one_model(model, source)
    if is_only_resharded(model, naming, context.options):
        return _respell(model)
    unknown = untranslated_names(model, registry.namings())
    if trainers := registry.namings().get(naming):
        named = _to_trainer(model, trainers, context.report)
    else:
        named = _to_live(model) if naming == "live" else _to_published(model)
        _note_new_names(model, naming, named.tensors, context.report)
    if model.naming:
        named.refusals |= dict.fromkeys(unknown, _no_translation(model, unknown, model.naming))
        if model.naming.name != naming:
            _drop_routing_bias(model, named, context.report)
    return named


def _require_one_model(model: Model, source: Input) -> None:
    selection = source.selection
    if selection.state and source.checkpoint.settings.extracts_model:
        raise OptionError(
            f"In this format only the model of {model.url} can be renamed, and not its optimizer.",
            "Add --select model, or move both with --to dcp --names live.",
        )
    selection.require_model()
    if model.prefix.rivals:
        prefixes = (selection.prefix + each for each in (model.prefix.strip, *model.prefix.rivals))
        raise OptionError(
            f"{model.url} holds more than one model.",
            f"Choose one with --select: {some(prefixes)}.",
        )


def _to_published(model: Model) -> _Named:
    architecture = model.architecture
    saved = (model.published if model.naming else model.as_saved).tensors
    if architecture.family:  # a source may have kept the head's name, and not the embedding's
        saved = architecture.ties.add_copies(saved)
    left_out = [n for n in saved if n in architecture.facts.unsaved or model.is_trainers_own(n)]
    tensors, ties = architecture.ties.drop_copies(_without(saved, left_out))
    return _Named(tensors, ties, left_out)


def _to_live(model: Model) -> _Named:
    architecture, published = model.architecture, model.with_tied_copies
    if not architecture.config:
        raise OptionError("The live names need the model's config.json.", "Pass --assets.")
    if architecture.facts.is_opaque:
        raise SourceError(f"No rule gives the live names of {architecture.name}.")
    left_out = [n for n in published if model.is_no_weight(n) or architecture.is_extra_layer(n)]
    weights = _without(published, left_out)
    _refuse_quantized(_quantized_and_rearranged(model, weights), model.url)
    return _Named(
        _complete(architecture.pretrained.to_live(weights), weights, model.url), [], left_out
    )


def _to_trainer(model: Model, naming: Naming, report: Report) -> _Named:
    architecture, published = model.architecture, model.with_tied_copies
    trainer = in_naming(architecture, naming, model.url)
    left_out = _find_left_out(model, trainer, report)
    weights, ties = _without(published, left_out), list[Tie]()
    if naming.stores_ties_once:
        weights, ties = architecture.ties.drop_copies(weights)
    tensors = _complete(trainer.from_published(weights), weights, model.url)
    unknown = [name for name in weights if not trainer.covers(name, native=False)]
    zeros = {n: t for n, t in trainer.zeros() if naming.adds_unplaced and n not in tensors}
    report.note(f"Names and rows are put in {naming.title} order")
    if zeros:
        report.note(f"Added as zeros: {some(zeros, 2)}")
    if left_out:
        report.note(f"Left out, as no part of the model there: {some(left_out, 2)}")
    refusals = dict.fromkeys(unknown, _no_translation(model, unknown, naming))
    return _Named(tensors | zeros, ties, left_out, refusals)


def _find_left_out(model: Model, trainer: FamilyNaming, report: Report) -> list[str]:
    """The tensors that the trainer has no use for. A drafting layer goes whole or not at all."""
    architecture = model.architecture
    spare = [
        name
        for name in model.with_tied_copies
        if name not in (architecture.shapes or ()) and name not in trainer.unplaced
        if model.is_no_weight(name) or architecture.is_extra_layer(name)
    ]
    ruleless = [n for n in spare if not (trainer.has_extra_layers and trainer.covers(n, False))]
    lacking = [name for name in ruleless if not _NO_WEIGHT_OF_ITS_OWN.search(name)]
    if lacking and len(ruleless) < len(spare):
        report.warn(
            "The layers for multi-token prediction are left out, since no rule has "
            f"{some(lacking, 2)}.",
            "Train without them.",
        )
        return spare
    return ruleless


def _respell(model: Model) -> _Named:
    """Only the spelling changes, so padding and the order of rows stay as they are."""
    assert model.naming
    respell = respeller(model)
    ties = (
        model.architecture.ties.drop_copies(model.published.tensors)[1]
        if model.naming.stores_ties_once
        else []
    )
    origins = model.published.origins() if ties else {}
    weights = _without(model.stored, [name for tie in ties for name in origins[tie.copy]])
    return _Named({respell(name): node for name, node in weights.items()}, ties)


def respeller(model: Model) -> Callable[[str], str]:
    """Gives a trainer's name the spelling that is written."""
    assert model.naming
    # Where one name means several things, only the family's rules can say which.
    rules = model.naming.any_family if model.naming.marks else model.trainer
    assert rules
    return lambda name: rules.respelled(model.prefix.apply(name))


def _without(tensors: Tensors, names: list[str]) -> dict[str, Node]:
    dropped = set(names)
    return {name: node for name, node in tensors.items() if name not in dropped}


def _complete(translation: Translation, before: Tensors, url: str) -> dict[str, Node]:
    """The translated tensors. Raises if any tensor could not be translated."""
    _refuse_quantized(detect.among(translation.rearranged, before), url)
    if translation.failed:
        name, reason = next(iter(translation.failed.items()))
        raise SourceError(f"Tensor {name} in {url} cannot take these names: {reason}.")
    return translation.tensors


def _quantized_and_rearranged(model: Model, published: Tensors) -> list[str]:
    if not detect.quantized(published):
        return []
    shapes, _ = detect.plain_shapes(published)
    coded = shapes.keys() - published.keys() | detect.quantized(published).keys()
    return sorted(filter(model.architecture.pretrained.rearranges, coded))


def _refuse_quantized(names: list[str], url: str) -> None:
    if names:
        raise OptionError(
            f"{some(names, 2)} in {url} are quantized, and these names would rearrange them "
            "without their scales.",
            "Add --dequantize.",
        )


def _no_translation(model: Model, names: list[str], naming: Naming) -> CkptError:
    return SourceError(
        f"{model.url} has {some(names)}, for which there is no translation between {naming.title} "
        f"names and those of transformers' {model.architecture.model_type}. Without them it would "
        "be another model."
    )


def _drop_routing_bias(model: Model, named: _Named, report: Report) -> None:
    """A bias that is too large to be dropped stays in the export, for the check to refuse."""
    assert model.trainer
    buffers = {n: t for n, t in model.published.tensors.items() if n in model.trainer.unplaced}
    if error := judge_routing_bias(buffers, report):
        named.tensors |= buffers
        named.refusals |= dict.fromkeys(buffers, error)


def _refuse_orphans(source: Input, tensors: Tensors) -> dict[str, CkptError]:
    if source.selection.state is None:
        return {}
    kept = set(map(id, tensors.values()))
    stored = source.selection.tensors
    is_rearranged = tensors.keys() != stored.keys() and not kept <= set(map(id, stored.values()))
    slots = orphaned_slots(source.selection, tensors, is_rearranged)
    error = OptionError(
        f"The optimizer's state ({some(slots, 1)}) has the source's names and layout, so it would "
        "not load with the renamed model.",
        "Export the model alone with --select model, or keep both as they are with --names stored.",
    )
    return dict.fromkeys(slots, error)


def _note_new_names(model: Model, naming: str, tensors: Tensors, report: Report) -> None:
    if model.naming:
        report.note(f"{model.naming.title} names and rows are put in transformers' order")
        return
    if model.prefix.strip:
        report.note(f"Took the prefix {model.prefix.strip} off the names")
    if model.architecture.facts.is_opaque:
        report.note(f"The names are as stored: no rule gives those of {model.architecture.name}")
    if new := [name for name in tensors if name not in model.stored]:
        report.note(f"{len(new)} tensors got their {naming} names, such as {new[0]}")
