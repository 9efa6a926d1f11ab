"""Makes one model of a base and an adapter, whichever naming each has, and updates the config."""

from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.formats.peft.keys import Adapter
from ckptcore.formats.peft.settings import LoraSettings
from ckptcore.models import catalogue
from ckptcore.models.architecture import classifier_for
from ckptcore.models.model import Model
from ckptcore.models.names.translation import rename
from ckptcore.models.names.wrappers import root
from ckptcore.models.text_only import text_name
from ckptcore.report import Report
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.lora.fold import TOKENS, Fold
from ckptcore.transforms.sums import with_results

_TIE_KEY = "tie_word_embeddings"
_CLASS_OF_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def merge_adapter(base: Model, adapter: Adapter, settings: LoraSettings, report: Report) -> Model:
    base = _with_adapters_class(base, adapter, settings, report)
    before = base.with_tied_copies
    with_copies = base.with_published(before)
    folded = _fold(with_copies, adapter, settings)
    after = {
        name: before[name] if node == before.get(name) else node for name, node in folded.items()
    }
    config = dict(base.config)
    for name, node in before.items():
        if node.shape != after[name].shape:
            config = _with_vocabulary(config, node.shape[0], after[name].shape[0])
    if is_untied := _unties(with_copies, after, adapter, settings):
        config = _untied(config)
        report.note("Config: the adapter changes the embedding or the head, so they are untied")
    brought = after.keys() if is_untied else after.keys() - before.keys()
    report.note(f"Folded in {adapter.url}")
    return with_results(base, after, brought).with_config(config)


def _unties(base: Model, after: Tensors, adapter: Adapter, settings: LoraSettings) -> bool:
    """Whether the merge gives two tied weights different values. Trained tokens never do."""
    before = base.with_tied_copies
    parts = {module: each for module, each in adapter.parts.items() if TOKENS not in each}
    has_tokens = parts != adapter.parts
    without = _fold(base, replace(adapter, parts=parts), settings) if has_tokens else after
    _, ties = base.architecture.ties.drop_copies(before)
    changed = (t for t in ties if any(without[n] != before[n] for n in (t.kept, t.copy)))
    return any(after[tie.kept] != after[tie.copy] for tie in changed)


def _untied(config: Config) -> dict[str, Any]:
    text = config.get("text_config") or {}
    inner = {"text_config": text | {_TIE_KEY: False}} if _TIE_KEY in text else {}
    return {**config, _TIE_KEY: False, **inner}


def _with_vocabulary(config: Config, old: int, new: int) -> dict[str, Any]:
    """For an adapter that brings new tokens."""
    result = {**config, "vocab_size": new} if config.get("vocab_size") == old else dict(config)
    if text := config.get("text_config"):
        result["text_config"] = _with_vocabulary(text, old, new)
    return result


def _with_adapters_class(
    base: Model, adapter: Adapter, settings: LoraSettings, report: Report
) -> Model:
    """A reward model or a classifier has a head of its own, in place of the base's head."""
    architecture, trained = base.architecture, adapter.others | adapter.copies
    family, published = architecture.family, base.published.tensors
    classes = catalogue.classes(family.model_type if family else architecture.model_type or "")
    ending = _CLASS_OF_TASK.get(settings.task_type or "")
    name = next((name for name in classes if ending and name.endswith(ending)), None)
    if name is None and trained:
        body = [each for each in published if each.startswith(f"{architecture.facts.base}.")]
        name = classifier_for(architecture, [*body, *trained])
    if name is None or name == architecture.name or not base.config:
        return base
    gone = set(architecture.facts.roots) - set(classes[name].roots)
    kept = {n: node for n, node in published.items() if root(n) not in gone}
    report.note(f"Config: architectures is {name}, as the adapter's head shows")
    return base.with_published(kept).with_config({**base.config, "architectures": [name]})


def _fold(base: Model, adapter: Adapter, settings: LoraSettings) -> dict[str, Node]:
    """The published tensors with the adapter in them.

    The adapter may have the base's stored names, its live names, or its text class's names.
    """
    facts, published = base.architecture.facts, base.published.tensors
    trained = adapter.others | adapter.copies
    heads = [n for n in trained if root(n) in facts.roots and not n.startswith(f"{facts.base}.")]

    def fold(tensors: Tensors, published_names: dict[str, list[str]]) -> dict[str, Node]:
        spelled = {old: new for new, olds in published_names.items() for old in olds}
        copies = base.architecture.ties.copies.items()
        ties = {spelled.get(copy, copy): spelled.get(kept, kept) for copy, kept in copies}
        return Fold(tensors, adapter, settings, ties).result(new=heads if facts.labels else ())

    if base.naming is None and adapter.fits(base.stored):
        own = {old: [new] for new, olds in base.published.origins().items() for old in olds}
        return replace(base, stored=fold(base.stored, own)).published.tensors
    live = base.architecture.pretrained.to_live(published)
    for spelling in (live, live.then(lambda tensors: rename(tensors, text_name))):
        if adapter.fits(spelling.tensors):
            return spelling.back(fold(spelling.tensors, spelling.origins()))
    return fold(published, {})
