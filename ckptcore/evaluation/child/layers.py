"""Follows a forward pass from layer to layer: for progress, and to find where two models part."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ckptcore.evaluation.child.lazy import Lazy
from ckptcore.evaluation.messages import Difference, Progress
from ckptcore.util.child import ask_parent

_SAMPLED = 64  # positions, and channels, of each output
_PARTS = {  # the first pattern that a module's name has gives its word
    "norm": r"norm|ln_",
    "attention": r"attn|attention",
    "MLP": r"mlp|feed_forward|ffn|moe|intermediate|dense",
    "mixer": r"mixer|mamba",
    "embedding": r"embed|w[tp]e|shared",
}

Samples = dict[str, torch.Tensor]  # of each module's output, in the order in which they end


@contextmanager
def reporting_progress(model: Any, forward_pass: int = 1, passes: int = 1) -> Iterator[None]:
    def report(number: int, count: int, *_: Any) -> None:
        ask_parent(Progress(number, count, forward_pass, passes))

    with ExitStack() as hooks:
        for name, stack in model.named_modules():
            if isinstance(stack, torch.nn.ModuleList) and _split(name).layer is None:
                for number, layer in enumerate(stack, 1):
                    hook = partial(report, number, len(stack))
                    hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield


@contextmanager
def sampling_outputs(model: Any) -> Iterator[Samples]:
    """Sample the output of each layer, of its direct parts, and of the modules around them."""
    samples: Samples = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if _is_activation(output) and name not in samples:
            rows = output.reshape(-1, output.shape[-1])
            steps = [max(1, size // _SAMPLED) for size in rows.shape]
            samples[name] = rows[:: steps[0], :: steps[1]].to("cpu", torch.float32, copy=True)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            # Rotary tables are no activations, and a fault in them shows in the first attention.
            is_deep = "." in _split(name).inner.removeprefix("layer.")  # T5's parts are in a list
            if name and "rotary" not in name and not is_deep:
                hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield samples


def compare_samples(ours: Samples, theirs: Samples) -> Iterator[Difference]:
    for name, sample in ours.items():
        if name in theirs and theirs[name].shape == sample.shape:
            sizes = torch.maximum(sample.norm(dim=1), theirs[name].norm(dim=1)).clamp_min(1e-30)
            error = ((sample - theirs[name]).norm(dim=1) / sizes).mean().item()
            yield Difference(name, _split(name).layer, _describe(name), error)


def _is_activation(output: Any) -> bool:
    if not isinstance(output, torch.Tensor) or isinstance(output, Lazy):
        return False
    return output.is_floating_point() and output.ndim > 1 and output.numel() > 0


class _Place(NamedTuple):
    """A module's name, split at its layer's number. A module outside the layers has no number."""

    stack: str
    layer: int | None
    inner: str


def _split(name: str) -> _Place:
    found = re.fullmatch(r"(.*?)\.([0-9]+)(?:\.(.*))?", name)
    return _Place(found[1], int(found[2]), found[3] or "") if found else _Place(name, None, "")


def _describe(name: str) -> str:
    stack, layer, inner = _split(name)
    own = name.rpartition(".")[2] if layer is None else inner
    word = next((word for word, marks in _PARTS.items() if re.search(marks, own.lower())), own)
    if layer is None:
        return f"the {word}"
    side = next((f"{each} " for each in ("encoder", "decoder") if each in stack), "")
    return f"{side}layer {layer}'s {word or 'output'}"
