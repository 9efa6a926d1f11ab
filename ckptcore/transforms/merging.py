"""Diffs, an adapter and an average applied to a model, whichever Llama naming each one uses."""

from collections.abc import Callable
from dataclasses import replace

from ckptcore.architectures import hf_checks, llama, tying
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.find_model import model_names
from ckptcore.containers.documents import read_json
from ckptcore.errors import some
from ckptcore.job.options import Job, split_weight
from ckptcore.job.sharding import matches
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.node import Node
from ckptcore.transforms import lora, merge
from ckptcore.transforms.assets import with_config
from ckptcore.transforms.select import select

Open = Callable[[str, Inputs], Checkpoint]


def merged(state: Checkpoint, job: Job, inputs: Inputs, open_source: Open) -> Checkpoint:
    """`state` with the job's merges, in the naming of its target."""
    if job.selection != "all":
        model = _merged_model(state, job, inputs, open_source)
        if job.to != "meta":
            return _spelled(model, job, as_meta=False)
        model = _spelled(model, job, as_meta=True)
        return model.renamed({name: llama.meta_spelling(name) for name in model.tensors})
    if not (job.diff or job.lora or job.average):
        return state
    model = with_config(select(state, "model"))
    result = _spelled(_merged_model(model, job, inputs, open_source), job, _is_meta(model))
    prefix, own_names = model_names(state)
    stored = {own: name for name, own in own_names.items()}
    weights = {stored.get(own, prefix + own): node for own, node in result.tensors.items()}
    return replace(
        state,
        tensors=state.tensors | weights,
        config=state.config and result.config,
        notes=[*state.notes, *result.notes[len(model.notes) :]],
    )


def _merged_model(model: Checkpoint, job: Job, inputs: Inputs, open_source: Open) -> Checkpoint:
    def alike(url: str, selection: str) -> Checkpoint:
        other = select(open_source(url, inputs), selection)
        return _spelled(replace(other, config=model.config), job, _is_meta(model))

    for url in job.diff:
        model = _with_diff(model, alike(url, "model"))
    if job.lora:
        model = _with_lora(
            _spelled(model, job, as_meta=False), open_source(job.lora, inputs), inputs
        )
    if job.average:
        selection = "model" if job.selection == "all" else job.selection
        others = [
            (url, weight, _comparable(alike(url, selection)))
            for url, weight in map(split_weight, job.average)
        ]
        notes = [*model.notes, f"Averaged with {some(job.average)}"]
        model = replace(model, tensors=merge.average(_comparable(model), others), notes=notes)
    return model


def _with_diff(model: Checkpoint, diff: Checkpoint) -> Checkpoint:
    adds = not diff.replaces
    base, changes = tying.alike(model.tensors, diff.tensors, model.config)
    shared = len(base.keys() & changes.keys())
    verb, new = "added to" if adds else "replaced", len(changes) - shared
    note = f"{diff.url}: {verb} {shared} tensors, and brought {new} new ones"
    if not shared:
        model.warnings.append(
            f"{diff.url} shares no name with the source, so it changes no weight."
        )
    return replace(
        model, tensors=merge.apply_diff(base, changes, diff.url, adds), notes=[*model.notes, note]
    )


def _comparable(model: Checkpoint) -> dict[str, Node]:
    """Formats differ in whether they store a tied head, and Meta's rotary table."""
    weights = tying.with_head(model.tensors, model.config)
    return {n: w for n, w in weights.items() if not (_is_meta(model) and llama.is_derived(n))}


def _is_meta(model: Checkpoint) -> bool:
    """A part of a Meta checkpoint may have only names such as `norm.weight`."""
    if llama.has_meta_names(model.tensors):
        return True
    return model.format == "meta" and not any(llama.identify(n, meta=False) for n in model.tensors)


def _spelled(model: Checkpoint, job: Job, as_meta: bool) -> Checkpoint:
    """Names that the Llama mapping lacks are an error, unless --exclude is going to drop them."""
    if _is_meta(model) == as_meta:
        return model
    tensors = model.tensors
    if as_meta:
        hf_checks.check_shapes(model.config or {}, tensors)
        if not job.include:
            hf_checks.check_complete(model.config or {}, tensors)
        tensors = tying.with_head(tensors, model.config)
    doomed = {
        name: node
        for name, node in tensors.items()
        if any(matches(name, glob) for glob in job.exclude) and not llama.maps(name, not as_meta)
    }
    known = {name: node for name, node in tensors.items() if name not in doomed}
    note = f"Llama's names and rotary rows are put in {'Meta' if as_meta else 'Hugging Face'} order"
    translated = llama.translate(known, model.config, as_meta)
    return replace(model, tensors=translated | doomed, notes=[*model.notes, note])


def _with_lora(model: Checkpoint, adapter: Checkpoint, inputs: Inputs) -> Checkpoint:
    settings = read_json(Folder(adapter.url, inputs).file("adapter_config.json"))
    base = tying.with_head(model.tensors, model.config)
    folded = lora.fold(base, select(adapter, "model").tensors, settings, adapter.url)
    model = replace(model, tensors=folded, notes=[*model.notes, f"Folded in {adapter.url}"])
    for name in (tying.HEAD, "model.embed_tokens.weight"):
        if model.config and name in base and folded[name].shape != base[name].shape:
            model.config = {**model.config, "vocab_size": folded[name].shape[0]}  # new tokens
    if tying.is_broken(base, folded, model.config):
        model.config = {**(model.config or {}), "tie_word_embeddings": False}
        model.warnings.append("The adapter changes the embedding or the head, so they are untied.")
    return model
