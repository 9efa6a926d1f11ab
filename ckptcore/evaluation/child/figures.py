"""Computes a batch's figures at each position, from logits that are read in blocks."""

from collections.abc import Iterator

import torch

from ckptcore.errors import OptionError
from ckptcore.evaluation.child.batches import Batch
from ckptcore.evaluation.child.logits import Distribution, in_blocks, pick
from ckptcore.evaluation.probe import predictable_part

Figures = Iterator[tuple[str, torch.Tensor]]  # a field of `Scores`, and its value at each position


def measure(
    task: str, batch: Batch, logits: torch.Tensor, other: torch.Tensor | None = None
) -> Figures:
    """Go through the logits once, since each pass reads the head."""
    if other is not None and other.shape != logits.shape:
        raise OptionError(
            f"The two models cannot be compared: their outputs are {list(logits.shape)} and "
            f"{list(other.shape)}."
        )
    ours = Distribution(logits.shape[:-1])
    figures: list[_Loss | _Comparison] = []
    if task in ("causal", "masked", "encoder-decoder"):
        figures.append(_Loss(task, batch))
    if other is not None:
        figures.append(_Comparison(task, batch, other))
    for start, block in in_blocks(logits):
        ours.add(start, block)
        for figure in figures:
            figure.add(start, block)
    for figure in figures:
        yield from figure.finish(ours)


class _Loss:
    def __init__(self, task: str, batch: Batch) -> None:
        self._is_causal, self._batch = task == "causal", batch
        self._labels = (batch.ids.roll(-1, 1) if self._is_causal else batch.ids)[..., None]
        self._label_logits = torch.zeros(self._labels.shape, dtype=torch.float64)

    def add(self, start: int, block: torch.Tensor) -> None:
        pick(self._label_logits, self._labels, start, block)

    def finish(self, ours: Distribution) -> Figures:
        batch, losses = self._batch, ours.log_total - self._label_logits[..., 0]
        # The last position of a causal model has no next token.
        yield "loss", losses[: batch.text_rows, : -1 if self._is_causal else None]
        if self._is_causal and batch.ends_in_probe:
            yield "repeat_loss", losses[-1, predictable_part(batch.ids.shape[1])]


class _Comparison:
    def __init__(self, task: str, batch: Batch, other: torch.Tensor) -> None:
        self._is_distribution = task != "encoder" and other.shape[-1] > 1
        self._rows = slice(batch.text_rows or None)  # the probe counts only without a text
        self._blocks, self._theirs = in_blocks(other), Distribution(other.shape[:-1])
        self._squared_difference = self._squared_size = 0.0

    def add(self, start: int, block: torch.Tensor) -> None:
        _, other = next(self._blocks)
        self._theirs.add(start, other, other - block)
        self._squared_difference += (other - block).square().sum().item()
        self._squared_size += other.square().sum().item()

    def finish(self, ours: Distribution) -> Figures:
        relative = self._squared_difference / max(self._squared_size, 1e-30)
        yield "output_error", torch.tensor(relative).sqrt()
        if self._is_distribution:
            yield "kl", self._theirs.kl_from(ours)[self._rows]
            yield "top_token_agreement", (ours.top_token == self._theirs.top_token)[self._rows]
