"""The config follows the weights, where they leave no doubt: a trained head, or plain numbers."""

from collections.abc import Collection
from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.config import Config
from ckptcore.errors import OptionError
from ckptcore.models import hf_config, stored_head
from ckptcore.models.architecture import body_for, classifier_for, identify
from ckptcore.quantization import detect
from ckptcore.transforms.dequantize import without_quantization
from ckptcore.transforms.opening import as_model


def following_weights(checkpoint: Checkpoint, fixed: Collection[str]) -> Checkpoint:
    """`fixed` are the keys that --set has decided."""
    if not checkpoint.config:
        return checkpoint
    if not any(key.partition(".")[0] == detect.KEY for key in fixed):
        checkpoint = _unquantized(checkpoint)
    if not {"model_type", "tie_word_embeddings"} & {*fixed}:
        checkpoint = _untied(_with_model_type(checkpoint))
    if "architectures" not in fixed:
        checkpoint = _with_class(checkpoint)
    return checkpoint if {"num_labels", "id2label"} & {*fixed} else _with_labels(checkpoint)


def _noted(checkpoint: Checkpoint, config: dict[str, object], note: str) -> Checkpoint:
    return replace(checkpoint, config=config, notes=[*checkpoint.notes, f"Config: {note}"])


def _unquantized(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config or {}
    if not detect.is_left_over(config, checkpoint.tensors):
        return checkpoint
    note = f"Config: {detect.KEY} is left out, since these weights are not quantized"
    return replace(without_quantization(checkpoint), notes=[*checkpoint.notes, note])


def _with_model_type(checkpoint: Checkpoint) -> Checkpoint:
    """The auto classes need it."""
    config = checkpoint.config or {}
    if "model_type" in config or "auto_map" in config or not (name := identify(config).model_type):
        return checkpoint
    return _noted(checkpoint, {**config, "model_type": name}, f"model_type is {name}")


def _untied(checkpoint: Checkpoint) -> Checkpoint:
    """transformers 5 calls every T5 tied, and 4 would then drop a head of its own."""
    config = checkpoint.config or {}
    if not _keys_beside_ties(config):
        return checkpoint
    model = as_model(checkpoint)
    if stored_head.facts().head not in model.architecture.ties.apart(model.published.tensors):
        return checkpoint
    note = "tie_word_embeddings is false, since the head is stored apart"
    return _noted(checkpoint, {**config, "tie_word_embeddings": False}, note)


def _keys_beside_ties(config: Config) -> set[str]:
    """Keys whose default follows from whether the head is tied."""
    return {key for tie in identify(config).entry.ties for key in tie.may_differ if "." not in key}


def refuse_open_untying(before: Config | None, after: Config | None) -> None:
    """A T5 scales its decoder's output exactly if it is tied, unless its config says otherwise."""
    key = "tie_word_embeddings"
    is_untied = before and before.get(key) is not False and after and after.get(key) is False
    if after and is_untied and (unsaid := sorted(_keys_beside_ties(after) - after.keys())):
        raise OptionError(
            f"Untying this model's head also turns off {unsaid[0]}. If it was trained under this "
            f"config, pass --set {unsaid[0]}=true, which only transformers 5 reads. If it was "
            f"trained untied, pass --set {unsaid[0]}=false."
        )


def _with_class(checkpoint: Checkpoint) -> Checkpoint:
    architecture, names = as_model(checkpoint).architecture, checkpoint.tensors
    name = classifier_for(architecture, names) or body_for(architecture, names)
    if name is None:
        return checkpoint
    config = {**(checkpoint.config or {}), "architectures": [name]}
    return _noted(checkpoint, config, f"architectures is {name}, as the weights show")


def _with_labels(checkpoint: Checkpoint) -> Checkpoint:
    model, config = as_model(checkpoint), checkpoint.config or {}
    name = model.architecture.entry.labels
    head = model.published.tensors.get(name) if name else None
    if head is None or not (head.shape and head.numel):
        return checkpoint
    if (count := head.shape[0]) == hf_config.label_count(config):
        return checkpoint
    note = f"{count} label(s), as the head has, in place of {hf_config.label_count(config)}"
    return _noted(checkpoint, hf_config.with_labels(config, count), note)
