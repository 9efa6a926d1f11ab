"""Which part of a stored tensor a live one holds: a DTensor, a ShardedTensor or a plain one."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from ckptcore.api.torch_fill import Transfer
from ckptcore.errors import OptionError
from ckptcore.job.sharding import Sharding, Spec
from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.cutting import cut
from ckptcore.tensors.device_mesh import MeshPlacement, local_part
from ckptcore.tensors.node import Node

Specs = Spec | Sharding | Mapping[str, Any]


def fills_for(
    name: str, node: Node, tensor: Any, specs: Specs | None, rank: int | None
) -> tuple[Shape, list[Transfer]]:
    """The shape that `tensor` must have, and what to read into it if it has."""
    if _is(tensor, "torch.distributed.tensor", "DTensor"):
        held = _of_dtensor(tensor)
    elif _is(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        shards = tensor.local_shards()
        held = [(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in shards]
    else:
        node = node if specs is None else _own_part(name, node, specs, rank)
        held = [((0,) * tensor.ndim, tensor)]
    if any(local.is_meta for _, local in held):
        raise OptionError(
            "it is on the meta device, which holds no values.", "Use to_empty() first."
        )
    if tuple(tensor.shape) != node.shape:
        return node.shape, []
    fills = [
        Transfer(name, node.crop(Box(start, tuple(local.shape))), local) for start, local in held
    ]
    return node.shape, fills


def _is(tensor: Any, module: str, kind: str) -> bool:
    """A class that is not imported has no instances, and importing it would take a second."""
    return module in sys.modules and isinstance(tensor, getattr(sys.modules[module], kind))


def _of_dtensor(tensor: Any) -> list[tuple[Shape, torch.Tensor]]:
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:  # this rank is not in the tensor's mesh
        return []
    placements = [
        MeshPlacement(type(p).__name__, getattr(p, "dim", 0), getattr(p, "split_factor", 1))
        for p in tensor.placements
    ]
    orders = getattr(tensor._spec, "shard_order", None) or ()
    coordinate = tuple(mesh.get_coordinate())
    part = local_part(tuple(tensor.shape), placements, tuple(mesh.shape), coordinate, orders)
    local = tensor._local_tensor.detach()
    if part.boxes and part.shape != tuple(local.shape):
        raise OptionError(f"its local shard is {list(local.shape)}, not {list(part.shape)}.")
    return [(start, local[box.slices]) for box, start in part.boxes]


def _own_part(name: str, node: Node, specs: Specs, rank: int | None) -> Node:
    if rank is None:
        raise OptionError("`sharding` needs `rank`, to know which shard this is.")
    if not isinstance(specs, Sharding):
        specs = Sharding.parse({"tensors": specs if isinstance(specs, Mapping) else {"*": specs}})
    pattern = specs.pattern_for(name)
    if pattern is None or not node.shape:
        return node
    shards = specs.tensors[pattern].cut(Box.whole(node.shape), specs.world())
    own = [shard.region for shard in shards if shard.rank == rank]
    if len(own) != 1:
        raise OptionError(f"its spec gives rank {rank} {len(own)} shards, and a tensor holds one.")
    return cut(node, own[0])
