"""Reading recipes into torch tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ckptcore.boxes import Box, slab_boxes
from ckptcore.engine.crew import Crew
from ckptcore.engine.stream import settle
from ckptcore.errors import concerning
from ckptcore.sizes import KiB
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Array, Reader, scratch

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_PAGE = 4 * KiB  # a smaller gap between rows costs the disk the same whether read or not


class Fill(NamedTuple):
    """`target` is to hold `node`, which has its shape."""

    name: str
    node: Node
    target: torch.Tensor


def torch_dtype(node: Node) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, node.dtype.name)
    return dtype


def fill(fills: Iterable[Fill], threads: int | None, remote: bool, add: bool = False) -> None:
    """Straight into a CPU tensor of the stored dtype, and through a slab into any other."""
    with Crew(threads, memory=2**40, remote=remote) as crew:
        reader = Reader(crew.slab, crew.stop, skip=_PAGE)

        def slabs() -> Iterator[tuple[Fill, Box]]:
            for each in fills:
                step = crew.slab // each.node.dtype.size
                yield from ((each, box) for box in slab_boxes(each.node.shape, step))

        def read(item: tuple[Fill, Box]) -> None:
            (reader.tensor, node, target), box = item
            with concerning(f"Tensor {reader.tensor}"), torch.inference_mode(target.is_inference()):
                _read(node, box, target.detach()[box.slices], reader, add)

        crew.each(read, slabs())
        # A CRC covers a whole blob. The rest of one is read only if it is mere padding.
        nearly_whole = [
            account
            for account in reader.ledger.unsettled()
            if sum(s.stop - s.start for s in account.stretches) >= 0.95 * account.blob.size
        ]
        settle(nearly_whole, crew)


def _read(node: Node, box: Box, target: torch.Tensor, reader: Reader, add: bool) -> None:
    dtype = torch_dtype(node)
    if not add and target.device.type == "cpu" and target.dtype == dtype:
        node.read(box, _as_array(target, node), reader)
        return
    with scratch(box.shape, node.dtype.carrier) as raw:
        node.read(box, raw, reader)
        stored = torch.frombuffer(raw.reshape(-1).data, dtype=dtype).view(box.shape)
        if not add:
            target.copy_(stored)
        elif target.is_floating_point() and target.dtype != torch.float64:
            target.copy_(target.float() + stored.to(target.device).float())  # rounded once
        else:
            target.add_(stored.to(target.device))


def _as_array(tensor: torch.Tensor, node: Node) -> Array:
    return tensor.view(_SAME_SIZE[node.dtype.size]).numpy().view(node.dtype.carrier)
