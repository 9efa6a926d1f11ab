"""A base and an adapter made one model: in whichever naming each has, and with the config."""

from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.config import Config
from ckptcore.models import catalogue
from ckptcore.models.architecture import classifier_for
from ckptcore.models.model import Model
from ckptcore.models.names.wrappers import root
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.lora.adapter import Adapter
from ckptcore.transforms.lora.fold import TOKENS, Fold
from ckptcore.transforms.lora.settings import LoraSettings
from ckptcore.transforms.merge import changed
from ckptcore.transforms.opening import as_model

_CLASS_OF_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def with_adapter(base: Checkpoint, adapter: Adapter, settings: LoraSettings) -> Checkpoint:
    base = _with_adapters_class(base, adapter, settings)
    model = as_model(base)
    before = model.filled(model.published.tensors)
    after = _folded(model.changed(before), adapter, settings)
    config, warnings = dict(base.config or {}), list(base.warnings)
    for name, node in before.items():
        if node.shape != after[name].shape:
            config = _with_vocabulary(config, node.shape[0], after[name].shape[0])
    # Trained tokens change both names of a tie alike.
    parts = {module: each for module, each in adapter.parts.items() if TOKENS not in each}
    without = (
        _folded(model.changed(before), replace(adapter, parts=parts), settings)
        if parts != adapter.parts
        else after
    )
    _, ties = model.stored_once(before)
    moved = [t for t in ties if any(without[n] != before[n] for n in (t.kept, t.copy))]
    if is_untied := any(after[tie.kept] != after[tie.copy] for tie in moved):
        config["tie_word_embeddings"] = False
        if "tie_word_embeddings" in (text := config.get("text_config") or {}):
            config["text_config"] = text | {"tie_word_embeddings": False}
        warnings.append("The adapter changes the embedding or the head, so they are untied.")
    after = {
        name: before[name] if node == before.get(name) else node for name, node in after.items()
    }
    brought = after if is_untied else {name: after[name] for name in after.keys() - before.keys()}
    return replace(
        base,
        tensors=changed(model, after, brought),
        config=config or None,
        notes=[*base.notes, f"Folded in {adapter.url}"],
        warnings=warnings,
    )


def _with_vocabulary(config: Config, old: int, new: int) -> dict[str, object]:
    """For an adapter that brings new tokens."""
    result = {**config, "vocab_size": new} if config.get("vocab_size") == old else dict(config)
    if text := config.get("text_config"):
        result["text_config"] = _with_vocabulary(text, old, new)
    return result


def _with_adapters_class(base: Checkpoint, adapter: Adapter, settings: LoraSettings) -> Checkpoint:
    """A reward model or a classifier has a head of its own, in place of the base's."""
    model = as_model(base)
    architecture, trained = model.architecture, adapter.others | adapter.copies
    family, published = architecture.family, model.published.tensors
    classes = catalogue.classes(family.model_type if family else architecture.model_type or "")
    ending = _CLASS_OF_TASK.get(settings.task_type or "")
    name = next((name for name in classes if ending and name.endswith(ending)), None)
    if name is None and trained:
        body = [each for each in published if each.startswith(f"{architecture.entry.base}.")]
        name = classifier_for(architecture, [*body, *trained])
    if name is None or name == architecture.name or not base.config:
        return base
    gone = set(architecture.entry.roots) - set(classes[name].roots)
    kept = {n: node for n, node in published.items() if root(n) not in gone}
    return replace(
        base,
        tensors=model.published.back(kept),
        config={**base.config, "architectures": [name]},
        notes=[*base.notes, f"Config: architectures is {name}, as the adapter's head shows"],
    )


def _folded(model: Model, adapter: Adapter, settings: LoraSettings) -> dict[str, Node]:
    """The published tensors with the adapter in them, which may be spelled in any of three ways."""
    entry, published = model.architecture.entry, model.published.tensors
    trained = adapter.others | adapter.copies
    heads = [n for n in trained if root(n) in entry.roots and not n.startswith(f"{entry.base}.")]

    def fold(tensors: Tensors, origins: dict[str, list[str]]) -> dict[str, Node]:
        """`origins` gives each name's published ones."""
        spelled = {old: new for new, olds in origins.items() for old in olds}
        copies = model.architecture.ties.copies.items()
        ties = {spelled.get(copy, copy): spelled.get(kept, kept) for copy, kept in copies}
        return Fold(tensors, adapter, settings, ties).result(new=heads if entry.labels else ())

    if model.naming is None and adapter.fits(model.tensors):
        own = {old: [new] for new, olds in model.published.origins().items() for old in olds}
        return replace(model, tensors=fold(model.tensors, own)).published.tensors
    live = model.architecture.pretrained.to_live(published)
    if adapter.fits(live.tensors):
        return live.back(fold(live.tensors, live.origins()))
    return fold(published, {})
