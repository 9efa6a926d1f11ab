"""Measures how far a model's output is from a reference, and how far it may be.

No fixed bound serves all models: bf16 moves GPT-2's logits about as much as a wrong rotary base
moves SmolLM2's. So the model is run once more in bf16, and its own noise sets the bound.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ckptcore.errors import VerificationError
from ckptcore.evaluation.messages import Picks
from ckptcore.evaluation.reference import Reference
from ckptcore.evaluation.runner import Runner
from ckptcore.evaluation.streamed import StreamedModel
from ckptcore.storage import read_bytes
from ckptcore.tensors.scratch import Array

_FP32_BOUND = 2e-4
_TIMES_NOISE = 3
_WIDEST_BOUND = 0.5  # a broken model is noisy too, and must not excuse itself
_FEW_LABELS = 32
_FEW_LABELS_BOUND = 0.05  # so few numbers may show no noise by chance
# For a file of whole logits, as a share of the largest one, by the bits of the coarsest number.
_LOGITS_TOLERANCE = {32: 1e-4, 16: 5e-2, 8: 0.25}


class Agreement(NamedTuple):
    """`error` is infinite if the model's output has another shape than the reference."""

    error: float
    bound: float

    @property
    def holds(self) -> bool:
        return self.error <= self.bound


def compare_with_reference(runner: Runner, model: StreamedModel, reference: Reference) -> Agreement:
    recording, wanted = reference.recording, reference.outputs
    indices = np.broadcast_to(reference.indices, wanted.shape)
    # Of transformers' attention implementations, `sdpa` alone leaves out Gemma 2's soft-capping.
    attention = None if recording.attention in (None, "sdpa") else "eager"

    def run(dtype: str) -> Any:
        return runner.call("pick_outputs", [model], reference.input_ids, indices, attention, dtype)

    in_fp32: Picks | None = run("float32")
    if in_fp32 is None or recording.width not in (None, in_fp32.width):
        return Agreement(math.inf, _FP32_BOUND)
    error = relative_error(in_fp32.values, wanted)
    if error <= _FP32_BOUND or min(recording.bits, *model.bits) >= 32:
        return Agreement(error, _FP32_BOUND)
    least = _FEW_LABELS_BOUND if wanted.shape[-1] < _FEW_LABELS else _FP32_BOUND
    noise = relative_error(run("bfloat16").values, in_fp32.values)
    return Agreement(error, min(max(_TIMES_NOISE * noise, least), _WIDEST_BOUND))


def relative_error(found: Array, wanted: Array) -> float:
    """Return the distance of two outputs, relative to the size of `wanted`.

    A softmax ignores a shift of all logits, so each position is centered first. The result is the
    upper quartile over the positions, because rounding sends a few tokens to another expert.
    """
    found, wanted = (each.reshape(-1, each.shape[-1]).astype(float) for each in (found, wanted))
    # A trainer's vocabulary may be padded, and the padding may be masked.
    shared = np.isfinite(found).all(0) & np.isfinite(wanted).all(0)
    if not shared.any():
        return math.inf
    has_few_labels = len(shared) < _FEW_LABELS
    found, wanted = found[:, shared], wanted[:, shared]
    if has_few_labels:
        return math.sqrt(np.square(found - wanted).mean() / max(1.0, np.square(wanted).mean()))
    errors = (found - wanted).std(1) / np.maximum(wanted.std(1), 1e-30)
    return float(np.quantile(errors, 0.75))


def compare_with_logits(runner: Runner, model: StreamedModel, url: str) -> float:
    """Raise unless the model gives the logits of `--reference-logits`. Return the difference."""
    gap, largest, bits = runner.call("compare_logits", [model], url, read_bytes(url) or b"")
    allowed = _LOGITS_TOLERANCE[min(32, bits, *model.bits)] * max(1.0, largest)
    if not gap <= allowed:
        raise VerificationError(
            f"The logits are {gap:.2g} off the reference; {allowed:.2g} may be."
        )
    return float(gap)
