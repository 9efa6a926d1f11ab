"""Reduces logits to a few numbers per position, one block of the vocabulary at a time."""

from collections.abc import Iterator, Sequence

import torch

from ckptcore.errors import VerificationError
from ckptcore.evaluation.child import lazy
from ckptcore.evaluation.child.lazy import read_box


def in_blocks(logits: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each block of the last dim in float64, with its first index."""
    for box in lazy.blocks(tuple(logits.shape), logits.ndim - 1, lazy.BLOCK // 4):
        block = read_box(logits, box).to("cpu", torch.float64)
        if not block.isfinite().all():
            raise VerificationError("The model's logits are not finite.")
        yield box.start[-1], block


def pick(picked: torch.Tensor, indices: torch.Tensor, start: int, block: torch.Tensor) -> None:
    """Set `picked` to the logits at those of the `indices` that lie in this block."""
    inside = (indices >= start) & (indices < start + block.shape[-1])
    found = block.gather(-1, (indices - start).clamp(0, block.shape[-1] - 1))
    picked[inside] = found[inside]


class Distribution:
    """The softmax at each position, as far as the blocks have been added."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.log_total = torch.full(tuple(positions), -torch.inf, dtype=torch.float64)
        self.top_logit = self.log_total.clone()
        self.top_token = torch.zeros(tuple(positions), dtype=torch.int64)
        self._mean = torch.zeros_like(self.log_total)

    def add(self, start: int, block: torch.Tensor, excess: torch.Tensor | None = None) -> None:
        """`excess` is by how much these logits exceed another model's, for `kl_from`."""
        before, self.log_total = self.log_total, self.log_total.logaddexp(block.logsumexp(-1))
        logit, token = block.max(-1)
        self.top_token = torch.where(logit > self.top_logit, token + start, self.top_token)
        self.top_logit = self.top_logit.maximum(logit)
        if excess is not None:
            self._mean *= (before - self.log_total).exp()
            self._mean += ((block - self.log_total[..., None]).exp() * excess).sum(-1)

    def kl_from(self, other: "Distribution") -> torch.Tensor:
        """Return KL(self || other) at each position."""
        return (self._mean - self.log_total + other.log_total).clamp_min(0)
