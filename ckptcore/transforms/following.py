"""The config follows the weights, where they leave no doubt: a trained head, or plain numbers."""

from collections.abc import Collection
from dataclasses import replace

from ckptcore.architectures import hf_config, quantisation
from ckptcore.architectures.architecture import body_for, classifier_for
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.transforms.opening import as_model


def following_weights(checkpoint: Checkpoint, fixed: Collection[str]) -> Checkpoint:
    """`fixed` are the keys that --set has decided."""
    if not checkpoint.config:
        return checkpoint
    if not any(key.partition(".")[0] == quantisation.KEY for key in fixed):
        checkpoint = _unquantised(checkpoint)
    if "architectures" not in fixed:
        checkpoint = _with_class(checkpoint)
    return checkpoint if {"num_labels", "id2label"} & {*fixed} else _with_labels(checkpoint)


def _noted(checkpoint: Checkpoint, config: dict[str, object], note: str) -> Checkpoint:
    return replace(checkpoint, config=config, notes=[*checkpoint.notes, f"Config: {note}"])


def _unquantised(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config or {}
    if not quantisation.is_left_over(config, checkpoint.tensors):
        return checkpoint
    assets = {n: entry for n, entry in checkpoint.assets.items() if n not in quantisation.FILES}
    note = f"{quantisation.KEY} is left out, since these weights are not quantised"
    return _noted(replace(checkpoint, assets=assets), hf_config.without_quantisation(config), note)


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
