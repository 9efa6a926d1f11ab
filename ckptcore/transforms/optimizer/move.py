"""Gives the optimizer the export's names, and puts it beside the model for a run to resume from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ckptcore.checkpoint.optimizer.state import OptimizerState, Unmovable
from ckptcore.checkpoint.optimizer.writing import flattened, nested
from ckptcore.checkpoint.state import State
from ckptcore.errors import some
from ckptcore.formats import registry
from ckptcore.formats.export import Export
from ckptcore.formats.peft.keys import is_lora
from ckptcore.job.options import Options
from ckptcore.models.model import Model
from ckptcore.models.names.naming import in_naming
from ckptcore.models.names.translation import Translation
from ckptcore.tensors.node import Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input
from ckptcore.transforms.names import is_only_resharded, respeller
from ckptcore.transforms.optimizer.read import optimizer_entries, read_optimizer


def find_optimizer(source: Input, context: Context) -> OptimizerState | Unmovable | None:
    """The optimizer that the job moves. Its refusal waits, since a filter may drop the state."""
    try:
        return read_optimizer(source, context) if context.options.moves_optimizer else None
    except Unmovable as refusal:
        return refusal


def with_masters(source: Input, optimizer: OptimizerState | Unmovable | None) -> Input:
    if not (isinstance(optimizer, OptimizerState) and optimizer.masters):
        return source
    model, masters = source.model, optimizer.masters
    if not model.naming:  # a tied copy must not stay rounded
        masters = model.architecture.ties.add_copies(masters)
    stored = {name: masters.get(name, node) for name, node in model.stored.items()}
    return replace(source, model=replace(model, stored=stored))


def move_optimizer(
    export: Export,
    optimizer: OptimizerState | Unmovable | None,
    model: Model,
    source: Input,
    options: Options,
) -> Export:
    if isinstance(optimizer, OptimizerState) and model.adapter_config is None:
        try:
            moved = _translate(optimizer, export, model, options)
            _note_what_moved(moved, export, options)
            return _put_beside_model(moved, export, source)
        except Unmovable as refusal:
            optimizer = refusal
    export.report.extend(source.selection.notes)
    return (
        _refuse(export, optimizer, source, options) if isinstance(optimizer, Unmovable) else export
    )


def _refuse(export: Export, refusal: Unmovable, source: Input, options: Options) -> Export:
    if options.selection != "all":  # nobody has asked for the optimizer
        export.report.warn(f"{refusal.cause} The export has the model alone.")
        return export
    if source.selection.state is None:
        raise refusal
    entries = optimizer_entries(source.checkpoint, source.selection)
    if source.checkpoint.format == options.to and export.refusals.keys().isdisjoint(entries):
        return export  # no name changes, so the state still fits as it is stored
    return replace(export, refusals=export.refusals | dict.fromkeys(entries, refusal))


def _translate(
    optimizer: OptimizerState, export: Export, model: Model, options: Options
) -> OptimizerState:
    translate, weights = _translator(export.naming, model, options), export.model_tensors
    if is_lora(optimizer.parameters) and not is_lora(weights):
        raise Unmovable("it trains an adapter, which this job merges")
    moved = optimizer.translated(translate, model.stored)
    for name, parameter in moved.parameters.items():
        shapes = {node.shape for node in parameter.slots.values()}
        if name in weights and not shapes <= {weights[name].shape}:
            raise Unmovable(f"it has only a part of {name}")
        if name not in weights and export.naming not in registry.namings():
            raise Unmovable(f"the export has no weight {name}")
    return replace(moved, aliases=_aliases(export, model, moved))


def _translator(naming: str, model: Model, options: Options) -> Callable[[Tensors], Tensors]:
    """A function that gives an optimizer's tensors the names and layout of the weights."""
    if naming == "stored":
        return dict
    if is_only_resharded(model, naming, options):
        respell = respeller(model)
        return lambda tensors: {respell(name): node for name, node in tensors.items()}
    if trainers := registry.namings().get(naming):
        rules = in_naming(model.architecture, trainers, model.url)
        return partial(_through_published, model, rules.from_published_slots, False)
    return partial(_through_published, model, model.architecture.pretrained.to_live, True)


def _through_published(
    model: Model, to_export: Callable[[Tensors], Translation], is_live: bool, tensors: Tensors
) -> Tensors:
    published, architecture = _whole(replace(model, stored=tensors).published), model.architecture
    once, _ = architecture.ties.drop_copies(architecture.ties.add_copies(published))
    kept = {n: t for n, t in once.items() if not (is_live and architecture.is_extra_layer(n))}
    if strays := [name for name in kept if name not in model.with_tied_copies]:
        raise Unmovable(f"the export has no weight {strays[0]}")
    return _whole(to_export(kept))


def _whole(translation: Translation) -> Tensors:
    for name, reason in translation.failed.items():
        raise Unmovable(f"{name} is frozen or grouped apart from its other parts ({reason})")
    return translation.tensors


def _aliases(export: Export, model: Model, optimizer: OptimizerState) -> dict[str, str]:
    """The tied copies among the export's weights, by the config or by their storage."""
    weights, tied = export.model_tensors, model.with_tied_copies
    owners = {weights[name]: name for name in optimizer.parameters if name in weights}
    ties = model.architecture.ties.copies.items()
    owners |= {tied[c]: owners[tied[kept]] for c, kept in ties if tied.get(kept) in owners}
    return {
        n: owners[t] for n, t in weights.items() if t in owners and n not in optimizer.parameters
    }


def _put_beside_model(optimizer: OptimizerState, export: Export, source: Input) -> Export:
    state, is_for_trainer = State(export.url), export.naming in registry.namings()
    entries = set(optimizer_entries(source.checkpoint, source.selection))
    # A DCP in transformers' names keeps its own keys, which the code that saved it will ask for.
    keeps_keys = (
        bool(export.prefix) and source.checkpoint.format == "dcp" and not source.model.naming
    )
    prefix = export.prefix if keeps_keys else "" if is_for_trainer else "model."
    if source.selection.state and not source.model.naming:
        others = (n for n in export.names if n not in entries and n not in export.model_names)
        rest = export.renamed({name: name for name in others})
        state = State(export.url, rest.tensors, rest.values, rest.paths)
    for name, node in export.model_tensors.items():
        state.put((*prefix.split(".")[:-1], name), node)
    holder = tuple(optimizer.holder.split(".")) if keeps_keys else ("optimizer",)
    state.put(holder, (flattened if is_for_trainer else nested)(optimizer))
    if naming := registry.namings().get(export.naming):
        counters = dict.fromkeys(naming.step_counters, optimizer.step)
        for key, value in (counters | dict.fromkeys(naming.zero_counters, 0)).items():
            state.put(tuple(key.split(".")), value)
    return replace(
        export,
        **vars(state),
        optimizer=optimizer,
        prefix=prefix,
        model_names={prefix + own: own for own in export.model_names.values()},
        subfolders=export.subfolders if keeps_keys else {},
        refusals={
            prefix + export.model_names[name]: error
            for name, error in export.refusals.items()
            if name in export.model_names
        },
    )


def _note_what_moved(optimizer: OptimizerState, export: Export, options: Options) -> None:
    report = export.report
    report.note(
        f"The optimizer is {optimizer.kind} at step {optimizer.step}, in the export's names"
    )
    if options.average or options.diff or options.lora:
        report.warn("The merge changes only the weights. The optimizer's moments are the source's.")
    if optimizer.masters:
        report.note("The optimizer's masters are the weights")
    for number, group in enumerate(optimizer.groups):
        settings = ", ".join(f"{k} {group[k]}" for k in ("lr", "weight_decay") if k in group)
        members = optimizer.members(number)
        report.note(f"Group {number} has {settings}: {len(members)} weights, {some(members, 2)}")
    if len(optimizer.groups) > 1:
        report.note("torch and DeepSpeed match groups by position, so build them in this order")
    report.note(
        "These do not cross between trainers: the data loader's position, the random states, and "
        "the scheduler's own settings"
    )
