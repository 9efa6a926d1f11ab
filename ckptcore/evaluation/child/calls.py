"""The functions that the parent process calls."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

import numpy as np
import safetensors.torch
import torch

from ckptcore.errors import OptionError, VerificationError
from ckptcore.evaluation.child.inputs import Batch, make_batches
from ckptcore.evaluation.child.layers import (
    Samples,
    compare_samples,
    reporting_progress,
    sampling_outputs,
)
from ckptcore.evaluation.child.logits import Distribution, in_blocks, pick
from ckptcore.evaluation.child.model import LazyModel
from ckptcore.evaluation.messages import Blueprint, Difference, Scores, Text
from ckptcore.evaluation.probe import predictable_part
from ckptcore.tensors.scratch import Array

_HAS_LOSS = ("causal", "masked", "encoder-decoder")


@torch.inference_mode()
def score(blueprints: list[Blueprint], device: str, text: Text) -> Scores:
    """Score the first model on the text. If there is a second model, compare the two."""
    models = [LazyModel(blueprint, device) for blueprint in blueprints]
    model = models[0]
    batches, window = make_batches(model, text)
    figures: dict[str, list[torch.Tensor]] = defaultdict(list)
    samples: list[Samples] = []
    passes = count(1)
    for batch in batches:
        outputs = []
        for each in models:
            progress = reporting_progress(each.module, next(passes), len(batches) * len(models))
            with progress, sampling_outputs(each.module) as sampled:
                outputs.append(each.run(batch.ids, _decoder_ids(model, batch.ids)))
            if batch is batches[0]:
                samples.append(sampled)
        for name, values in _measure(model.kind, batch, *outputs):
            figures[name].append(values.flatten().double())
    joined = {name: torch.cat(parts) for name, parts in figures.items()}
    means = {name: values.mean().item() for name, values in joined.items() if len(values)}
    tokens = sum(batch.ids[: batch.text_rows].numel() for batch in batches)
    errors: tuple[Difference, ...] = ()
    if len(models) > 1:
        head = Difference("", None, "the output", means.pop("output_error"))
        errors = (*compare_samples(*samples), head)
    return Scores(model.name, model.kind, tokens, window, model.unused, **means, errors=errors)


def _decoder_ids(model: LazyModel, labels: torch.Tensor) -> torch.Tensor | None:
    """Return what an encoder-decoder's own loss feeds its decoder."""
    if model.kind != "encoder-decoder":
        return None
    module = model.module
    if hasattr(module, "prepare_decoder_input_ids_from_labels"):
        shifted: torch.Tensor = module.prepare_decoder_input_ids_from_labels(labels)
        return shifted
    first = getattr(module.config, "decoder_start_token_id", None) or 0
    return torch.nn.functional.pad(labels[:, :-1], (1, 0), value=first)


def _measure(
    kind: str, batch: Batch, logits: torch.Tensor, other: torch.Tensor | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each figure's name, and its value at every position that counts."""
    if other is not None and other.shape != logits.shape:
        raise OptionError(
            f"The two models cannot be compared: their outputs are {list(logits.shape)} and "
            f"{list(other.shape)}."
        )
    labels = (batch.ids.roll(-1, 1) if kind == "causal" else batch.ids)[..., None]
    of_label = torch.zeros(labels.shape, dtype=torch.float64)
    ours, theirs = Distribution(logits.shape[:-1]), Distribution(logits.shape[:-1])
    other_blocks = in_blocks(other) if other is not None else None
    squares = torch.zeros(2, dtype=torch.float64)  # of the difference, and of the other's output
    for start, block in in_blocks(logits):
        ours.add(start, block)
        if kind in _HAS_LOSS:
            pick(of_label, labels, start, block)
        if other_blocks:
            _, other_block = next(other_blocks)
            theirs.add(start, other_block, other_block - block)
            squares[0] += (other_block - block).square().sum()
            squares[1] += other_block.square().sum()
    if kind in _HAS_LOSS:
        losses = (ours.log_total - of_label[..., 0])[:, : -1 if kind == "causal" else None]
        yield "loss", losses[: batch.text_rows]
        if kind == "causal" and batch.ends_in_probe:
            yield "repeat_loss", losses[-1, predictable_part(batch.ids.shape[1])]
    if other is None:
        return
    yield "output_error", (squares[0] / squares[1].clamp_min(1e-30)).sqrt()
    if kind != "encoder" and logits.shape[-1] > 1:  # otherwise the output is no distribution
        rows = slice(batch.text_rows or None)  # the probe counts only without a text
        yield "kl", theirs.kl_from(ours)[rows]
        yield "top_token_agreement", (ours.top_token == theirs.top_token)[rows]


@torch.inference_mode()
def pick_outputs(
    blueprints: list[Blueprint],
    device: str,
    ids: Array,
    indices: Array,
    attention: str | None,
    dtype: str,
) -> Array | None:
    """Return the model's outputs at `indices` of the last dim, and NaN beyond that dim's end.

    Return None if the model cannot give outputs of that shape for these ids.
    """
    model = LazyModel(blueprints[0], device, getattr(torch, dtype), attention)
    if ids.max() >= model.vocabulary:
        return None
    with reporting_progress(model.module):
        output = model.run(torch.tensor(ids, dtype=torch.int64))
    if output.shape[:-1] != indices.shape[:-1]:
        return None
    picked = torch.full(indices.shape, np.nan, dtype=torch.float64)
    places = torch.tensor(indices, dtype=torch.int64)
    for start, block in in_blocks(output):
        pick(picked, places, start, block)
    return picked.numpy()


@torch.inference_mode()
def compare_logits(
    blueprints: list[Blueprint], device: str, url: str, file: bytes
) -> tuple[float, float, int]:
    """Return the largest difference from a file's logits, their largest one, and their bits."""
    try:
        tensors = safetensors.torch.load(file)
        ids, wanted = tensors["input_ids"], tensors["logits"]
    except (KeyError, safetensors.SafetensorError) as error:
        raise OptionError(f"{url} must be a safetensors file of input_ids and logits.") from error
    model = LazyModel(blueprints[0], device)
    with reporting_progress(model.module):
        logits = model.run(ids)
    if logits.shape != wanted.shape:
        raise VerificationError(f"The logits are {list(logits.shape)}, not {list(wanted.shape)}.")
    gaps = [
        (block - wanted[..., start : start + block.shape[-1]]).abs().max()
        for start, block in in_blocks(logits)
    ]
    return torch.stack(gaps).max().item(), wanted.abs().max().item(), 8 * wanted.element_size()
