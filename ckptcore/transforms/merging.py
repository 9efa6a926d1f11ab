"""Diffs, an adapter and an average applied to a model, whichever naming each one has."""

from collections.abc import Callable
from dataclasses import replace

from ckptcore.architectures import quantisation
from ckptcore.architectures.model import Model, comparable
from ckptcore.architectures.translation import Tensors
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError, some
from ckptcore.job.options import Job, split_weight
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.node import Node
from ckptcore.transforms import lora, merge
from ckptcore.transforms.opening import as_model
from ckptcore.transforms.select import select

Open = Callable[[str, Inputs], Checkpoint]


def merged(base: Checkpoint, job: Job, inputs: Inputs, open_source: Open) -> Checkpoint:
    """A selected model with the job's merges, under the names that it has."""
    for url in job.diff:
        base = _with_diff(base, select(open_source(url, inputs), "model"))
    if job.lora:
        base = _with_lora(base, open_source(job.lora, inputs), inputs)
    if job.average:
        selection = "model" if job.selection == "all" else job.selection
        weighted = map(split_weight, job.average)
        others = [(weight, select(open_source(url, inputs), selection)) for url, weight in weighted]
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


def _changed(model: Model, result: Tensors, brought: Tensors) -> dict[str, Node]:
    """`result` under the model's own names, without the tied copies that no input stores."""
    stored = model.published.tensors.keys() | brought.keys()
    before = model.filled(model.published.tensors)
    _refuse_quantised([n for n in before if result.get(n) is not before[n]], before, model.url)
    return dict(model.changed({n: node for n, node in result.items() if n in stored}).tensors)


def _refuse_quantised(names: list[str], tensors: Tensors, url: str) -> None:
    if found := quantisation.among(names, tensors):
        raise SourceError(
            f"{some(found, 3)} in {url} are quantised weights or their scales, and arithmetic on "
            "them would give wrong weights. Merge the unquantised model."
        )


def _with_diff(base: Checkpoint, diff: Checkpoint) -> Checkpoint:
    model, changes = _pair(base, diff)
    before, brought = model.published.tensors, changes.published.tensors
    _refuse_quantised(list(brought), brought, diff.url)
    result = merge.apply_diff(
        model.filled(before), model.filled(brought), diff.url, not diff.replaces
    )
    shared = len(brought.keys() & model.filled(before).keys())
    verb = "replaced" if diff.replaces else "added to"
    note = f"{diff.url}: {verb} {shared} tensors, and brought {len(brought) - shared} new ones"
    warning = f"{diff.url} shares no name with the source, so it changes no weight."
    return replace(
        base,
        tensors=_changed(model, result, brought),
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
    return _changed(model, own | result, brought)


def _with_lora(base: Checkpoint, adapter: Checkpoint, inputs: Inputs) -> Checkpoint:
    settings = lora.Settings.read(Folder(adapter.url, inputs).file("adapter_config.json"))
    model, factors = as_model(base), select(adapter, "model").tensors
    before = model.filled(model.published.tensors)
    after = _folded(model.changed(before), factors, settings, adapter.url)
    config, warnings = dict(base.config or {}), list(base.warnings)
    for name, node in before.items():
        if node.shape[:1] == (config.get("vocab_size"),) != after[name].shape[:1]:
            config["vocab_size"] = after[name].shape[0]  # new tokens
    _, ties = model.stored_once(before)
    is_untied = any(after[name] != before[name] for tie in ties for name in (tie.kept, tie.copy))
    if is_untied:
        config["tie_word_embeddings"] = False
        if "tie_word_embeddings" in (text := config.get("text_config") or {}):
            config["text_config"] = text | {"tie_word_embeddings": False}
        warnings.append("The adapter changes the embedding or the head, so they are untied.")
    after = {name: before[name] if node == before[name] else node for name, node in after.items()}
    return replace(
        base,
        tensors=_changed(model, after, before if is_untied else {}),
        config=config or None,
        notes=[*base.notes, f"Folded in {adapter.url}"],
        warnings=warnings,
    )


def _folded(model: Model, adapter: Tensors, settings: lora.Settings, url: str) -> dict[str, Node]:
    """The published tensors with the adapter in them, which may be spelled in any of three ways."""
    published = model.published.tensors
    if model.naming is None and lora.fits(model.tensors, adapter):
        return replace(
            model, tensors=lora.fold(model.tensors, adapter, settings, url)
        ).published.tensors
    live = model.architecture.pretrained.to_live(published)
    if lora.fits(live.tensors, adapter):
        return live.back(lora.fold(live.tensors, adapter, settings, url))
    return lora.fold(published, adapter, settings, url)
