"""The functions that the parent process calls."""

from collections import defaultdict
from contextlib import suppress
from itertools import count

import numpy as np
import safetensors.torch
import torch

from ckptcore.errors import OptionError, VerificationError
from ckptcore.evaluation.child.batches import make_batches
from ckptcore.evaluation.child.figures import measure
from ckptcore.evaluation.child.layers import (
    Samples,
    compare_samples,
    reporting_progress,
    sampling_outputs,
)
from ckptcore.evaluation.child.logits import in_blocks, pick
from ckptcore.evaluation.child.model import LazyModel
from ckptcore.evaluation.messages import Blueprint, Picks, Scores, Text
from ckptcore.tensors.scratch import Array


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
        for name, values in measure(model.task, batch, *outputs):
            figures[name].append(values.flatten().double())
    joined = {name: torch.cat(parts) for name, parts in figures.items()}
    means = {name: values.mean().item() for name, values in joined.items() if len(values)}
    tokens = sum(batch.ids[: batch.text_rows].numel() for batch in batches)
    differences = tuple(compare_samples(*samples)) if len(models) > 1 else ()
    return Scores(model.name, model.task, tokens, window, model.unused, differences, **means)


def _decoder_ids(model: LazyModel, labels: torch.Tensor) -> torch.Tensor | None:
    """Return what an encoder-decoder's own loss feeds its decoder."""
    if model.task != "encoder-decoder":
        return None
    with suppress(AttributeError, ValueError):  # there is no such rule, or no first token
        shifted: torch.Tensor = model.module.prepare_decoder_input_ids_from_labels(labels)
        return shifted
    first = getattr(model.module.config, "decoder_start_token_id", None) or 0
    return torch.nn.functional.pad(labels[:, :-1], (1, 0), value=first)


@torch.inference_mode()
def pick_outputs(
    blueprints: list[Blueprint],
    device: str,
    ids: Array,
    indices: Array,
    attention: str | None,
    dtype: str,
) -> Picks | None:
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
    return Picks(picked.numpy(), output.shape[-1])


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
