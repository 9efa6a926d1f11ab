"""Diffs, an adapter and an average applied to a model, whichever naming each one has."""

from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError, some
from ckptcore.job.paths import split_weight
from ckptcore.models.model import Model, comparable
from ckptcore.tensors.node import Node
from ckptcore.transforms import merge
from ckptcore.transforms.inputs import JobInputs
from ckptcore.transforms.opening import as_model
from ckptcore.transforms.select import select


def merged(base: Checkpoint, reading: JobInputs) -> Checkpoint:
    """A selected model with the job's merges, under the names that it has."""
    job = reading.job
    for url in job.diff:
        base = _with_diff(base, select(reading.open(url).checkpoint, "model"))
    if job.lora:
        base = reading.with_lora(base, job.lora)
    if job.average:
        selection = "model" if job.selection == "all" else job.selection
        weighted = map(split_weight, job.average)
        others = [(weight, reading.model(url, selection, base)) for url, weight in weighted]
        notes = [*base.notes, f"Averaged with {some(job.average)}"]
        base = replace(base, tensors=_averaged(base, others), notes=notes)
    return base


def _pair(base: Checkpoint, other: Checkpoint) -> tuple[Model, Model]:
    model = as_model(base)
    pair = comparable(model, as_model(other, like=model))
    if pair[0].published.failed.keys() != pair[1].published.failed.keys():
        unfit = next(each for each in pair if each.published.failed)
        name, reason = next(iter(unfit.published.failed.items()))
        raise SourceError(f"Tensor {name} in {unfit.url} cannot be merged: {reason}.")
    return pair


def _with_diff(base: Checkpoint, diff: Checkpoint) -> Checkpoint:
    model, changes = _pair(base, diff)
    before, brought = model.published.tensors, changes.published.tensors
    merge.refuse_quantized(list(brought), brought, diff.url)
    result = merge.apply_diff(
        model.filled(before), model.filled(brought), diff.url, not diff.replaces
    )
    shared = len(brought.keys() & model.filled(before).keys())
    verb = "replaced" if diff.replaces else "added to"
    note = f"{diff.url}: {verb} {shared} tensors, and brought {len(brought) - shared} new ones"
    warning = f"{diff.url} shares no name with the source, so it changes no weight."
    return replace(
        base,
        tensors=merge.changed(model, result, brought),
        notes=[*base.notes, note],
        warnings=base.warnings if shared else [*base.warnings, warning],
    )


def _averaged(base: Checkpoint, weighted: list[tuple[float, Checkpoint]]) -> dict[str, Node]:
    """Formats differ in whether they store tied copies, and tables that are no weights."""
    pairs = [(weight, *_pair(base, other)) for weight, other in weighted]
    model = pairs[0][1]
    own = model.filled(model.published.tensors)
    everywhere = set(own).intersection(*(other.published.tensors for *_, other in pairs))

    def weights(each: Model) -> dict[str, Node]:
        return {
            name: node
            for name, node in each.filled(each.published.tensors).items()
            if name in everywhere or not each.is_no_weight(name)
        }

    result = merge.average(weights(model), [(o.url, weight, weights(o)) for weight, _, o in pairs])
    brought = {name: node for *_, o in pairs for name, node in o.published.tensors.items()}
    return merge.changed(model, own | result, brought)
