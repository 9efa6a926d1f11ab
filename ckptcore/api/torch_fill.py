"""Reading recipes into torch tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ckptcore.engine.pool import WORKER_MEMORY, WorkerPool
from ckptcore.engine.stream import settle
from ckptcore.errors import concerning
from ckptcore.job.options import DEFAULT_MEMORY
from ckptcore.tensors.boxes import Box, slab_boxes
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.scratch import Array, scratch
from ckptcore.util.sizes import KiB, MiB

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_PAGE = 4 * KiB  # a smaller gap between rows costs the disk the same whether read or not
_DIRECT_SLAB = 32 * MiB  # it needs no buffer, so it only has to leave work for every thread


class Transfer(NamedTuple):
    """`target` is to hold `node`, which has its shape."""

    name: str
    node: Node
    target: torch.Tensor


def torch_dtype(node: Node) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, node.dtype.name)
    return dtype


def fill(fills: Iterable[Transfer], threads: int | None, remote: bool, add: bool = False) -> None:
    """Straight into a CPU tensor of the stored dtype, and through a slab into any other."""
    with WorkerPool(threads, DEFAULT_MEMORY + (threads or 0) * WORKER_MEMORY, remote) as pool:
        reader = pool.reader(skip=_PAGE)

        def slabs() -> Iterator[tuple[Transfer, Box, Array | None]]:
            for each in fills:
                array = None if add else _memory_of(each)
                size = pool.slab if array is None or remote else _DIRECT_SLAB
                boxes = slab_boxes(each.node.shape, size // each.node.dtype.size)
                yield from ((each, box, array) for box in boxes)

        def read(item: tuple[Transfer, Box, Array | None]) -> None:
            (reader.tensor, node, target), box, array = item
            with concerning(f"Tensor {reader.tensor}"):
                if array is None:
                    _read_through_slab(node, box, target, reader, add)
                else:
                    node.read(box, array[box.slices], reader)

        pool.each(read, slabs(), lambda item: item[0].node.extents(item[1]))
        # A CRC covers a whole blob. The rest of one is read only if it is mere padding.
        settle(reader.crc_tracker.unsettled(least_share=0.95), pool)


def _memory_of(fill: Transfer) -> Array | None:
    """The target as an array, if the stored bytes can go into it as they are."""
    _, node, target = fill
    if target.device.type != "cpu" or target.dtype != torch_dtype(node):
        return None
    return target.detach().view(_SAME_SIZE[node.dtype.size]).numpy().view(node.dtype.carrier)


def _read_through_slab(
    node: Node, box: Box, whole: torch.Tensor, reader: Reader, add: bool
) -> None:
    with scratch(box.shape, node.dtype.carrier) as raw, torch.inference_mode(whole.is_inference()):
        node.read(box, raw, reader)
        target = whole.detach()[box.slices]
        stored = torch.frombuffer(raw.reshape(-1).data, dtype=torch_dtype(node)).view(box.shape)
        if not add:
            target.copy_(stored)
        elif target.is_floating_point() and target.dtype != torch.float64:
            target.copy_(target.float() + stored.to(target.device).float())  # rounded once
        else:
            target.add_(stored.to(target.device))
