"""Makes one model of a base and an adapter, whichever naming each has, and updates the config."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.formats.peft.keys import Adapter
from ckptcore.formats.peft.settings import LoraSettings
from ckptcore.models import catalogue
from ckptcore.models.architecture import classifier_for, is_task_head
from ckptcore.models.model import Model
from ckptcore.models.names.translation import Translation, rename
from ckptcore.models.names.wrappers import root
from ckptcore.models.text_only import text_name
from ckptcore.report import Report
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.lora.fold import TOKENS, Fold, UnmatchedName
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
    relabeled = base.with_config({**base.config, "architectures": [name]})
    kept = {n: node for n, node in relabeled.published.tensors.items() if root(n) not in gone}
    report.note(f"Config: architectures is {name}, as the adapter's head shows")
    return relabeled.with_published(kept)


def _fold(base: Model, adapter: Adapter, settings: LoraSettings) -> dict[str, Node]:
    """The published tensors with the adapter in them, in whichever spelling the adapter has."""
    facts, trained = base.architecture.facts, adapter.others | adapter.copies
    heads = [name for name in trained if root(name) in facts.roots and is_task_head(name)]
    errors = []
    for spelling in _spellings(base, adapter):
        spelled = {old: new for new, olds in spelling.published_names.items() for old in olds}
        copies = base.architecture.ties.copies.items()
        ties = {spelled.get(copy, copy): spelled.get(kept, kept) for copy, kept in copies}
        try:
            return spelling.to_published(
                Fold(spelling.tensors, adapter, settings, ties).result(heads)
            )
        except UnmatchedName as error:
            errors.append(error)
    raise errors[0]


class _Spelling(NamedTuple):
    """The base's tensors under one set of names, with the way back to the published names."""

    tensors: Tensors
    published_names: dict[str, list[str]]
    to_published: Callable[[Tensors], dict[str, Node]]


def _spellings(base: Model, adapter: Adapter) -> Iterator[_Spelling]:
    """The spellings that have the adapter's modules, and at last the published one.

    An adapter may have the stored or the live names, its text class's, or transformers 4's.
    """
    if base.naming is None and adapter.fits(base.stored):
        own = {old: [new] for new, olds in base.published.origins().items() for old in olds}
        yield _Spelling(base.stored, own, lambda t: replace(base, stored=t).published.tensors)
    pretrained, published = base.architecture.pretrained, Translation(base.published.tensors)
    live = published.then(pretrained.to_live)
    for start, new_name in (
        (live, str),
        (live, text_name),
        (live, pretrained.with_tower_level),
        (published, pretrained.with_tower_level),
    ):
        if adapter.fits((spelled := start.then(partial(rename, new_name=new_name))).tensors):
            yield _Spelling(spelled.tensors, spelled.origins(), spelled.back)
    yield _Spelling(published.tensors, {}, dict)
