"""What each kind of node means, in plain torch on whole tensors."""

from collections.abc import Callable
from typing import Any

import torch

from ckptcore.crosscheck import quantization
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.compute import Compute, Product, Rescaled
from ckptcore.tensors.deferred import Deferred
from ckptcore.tensors.dequantized import Scaled, TwoLevel
from ckptcore.tensors.node import Constant, Fill, Node, Window, immutable
from ckptcore.tensors.quantized import GlobalScale, Quantized, Scales
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.scratch import Array
from ckptcore.tensors.unpacked import Gathered, Unpacked
from ckptcore.tensors.views import Permute, Replicated, Reshape, Shuffle, Tiled


@immutable
class Loaded(Node):
    """A tensor that torch's own loaders give, in place of all the pieces that it is stored in."""

    fetch: Callable[[], torch.Tensor]

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        """For the few numbers that planning needs."""
        raw = self.fetch()[box.slices].contiguous().reshape(-1).view(torch.uint8).numpy()
        out[...] = raw.view(self.dtype.carrier).reshape(out.shape)


def work_out(node: Node) -> torch.Tensor:
    return MEANINGS[type(node)](node)


def _dtype(node: Node) -> Any:
    return getattr(torch, node.dtype.name)


def _compute(node: Compute) -> torch.Tensor:
    working = torch.float64 if _dtype(node) == torch.float64 else torch.float32
    first, *rest = (work_out(term).to(working) * weight for weight, term in node.terms)
    total: torch.Tensor = sum(rest, first) / node.divisor
    total = total + node.offset if node.offset else total
    return total.to(dtype=_dtype(node))


def _rescaled(node: Rescaled) -> torch.Tensor:
    rows, lengths = (work_out(child).double() for child in node.children)
    return (torch.nn.functional.normalize(rows, eps=0) * lengths[:, None]).float()


def _tiled(node: Tiled) -> torch.Tensor:
    whole = torch.empty(node.shape, dtype=_dtype(node))
    for start, tile in node.tiles:
        whole[Box(start, tile.shape).slices] = work_out(tile)
    return whole


def _shuffle(node: Shuffle) -> torch.Tensor:
    groups: torch.Tensor = work_out(node.inner).unflatten(0, (-1, len(node.order)))
    return groups[:, list(node.order)].flatten(0, 1)


def _two_level(node: TwoLevel) -> torch.Tensor:
    inner, outer = (work_out(child).float() for child in node.children)
    return inner / outer if node.divides else inner * outer


def _global_scale(node: GlobalScale) -> torch.Tensor:
    weights, earlier = list(map(work_out, node.weights)), _work_out_if_any(node.earlier)
    return quantization.global_scale(weights, getattr(torch, node.math_dtype), earlier)


def _inputs(node: Quantized | Scales) -> quantization.Inputs:
    outer, earlier = work_out(node.outer) if node.outer else torch.ones(1), None
    scales = node.base.scales if node.base else None
    if scales and not (isinstance(scales, TwoLevel) and work_out(scales.outer).float() != outer):
        earlier = quantization.as_scales(work_out(scales))
    weight, dtype, before = (
        work_out(node.weight),
        getattr(torch, node.math_dtype),
        _work_out_if_any(node.base),
    )
    return quantization.Inputs(weight, dtype, node.encoding, outer, node.seed, before, earlier)


def _work_out_if_any(node: Node | None) -> torch.Tensor | None:
    return work_out(node) if node else None


MEANINGS: dict[type[Node], Callable[[Any], torch.Tensor]] = {
    Loaded: lambda node: node.fetch(),
    Compute: _compute,
    Constant: lambda node: torch.tensor(node.values, dtype=_dtype(node)),
    Deferred: lambda node: work_out(node.inner),
    Fill: lambda node: torch.zeros(node.shape, dtype=_dtype(node)),
    Gathered: lambda node: work_out(node.table).index_select(node.axis, work_out(node.indices)),
    GlobalScale: _global_scale,
    Permute: lambda node: work_out(node.inner).permute(node.order),
    Product: lambda node: (work_out(node.left).double() @ work_out(node.right).double()).float(),
    Quantized: lambda node: quantization.codes(_inputs(node)).view(_dtype(node)),
    Replicated: lambda node: work_out(node.inner),
    Rescaled: _rescaled,
    Reshape: lambda node: work_out(node.inner).reshape(node.shape),
    Scaled: lambda node: quantization.scaled(node, *map(work_out, node.children)).to(_dtype(node)),
    Scales: lambda node: quantization.stored_scales(_inputs(node)),
    Shuffle: _shuffle,
    Tiled: _tiled,
    TwoLevel: _two_level,
    Unpacked: lambda node: quantization.unpacked(node, work_out(node.words)),
    Window: lambda node: work_out(node.inner)[Box(node.start, node.shape).slices],
}
