"""For `--verify source`: each rank's file by `torch.load`, joined with plain torch."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from ckptcore.formats.torch_loading import Fetchers, as_fetchers, flat, join_blocks, load, numbered


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    fetchers: Fetchers = {}
    for kind, prefix in (("model", "model."), ("optim", "optimizer.")):
        ranks = [flat(load(path), prefix) for path in numbered(folder, f"{kind}_world_size_*.pt")]
        is_flat = (
            kind == "optim" and len(ranks) > 1 and all(map(torch.is_tensor, ranks[0].values()))
        )
        for name in {name for rank in ranks for name in rank}:
            values = [rank[name] for rank in ranks if name in rank]
            shapes = {getattr(value, "shape", None) for value in values}
            if len(shapes) > 1 or (is_flat and values[0].ndim == 1):
                held = {f"{name}.rank_{r}": own[name] for r, own in enumerate(ranks) if name in own}
                fetchers |= as_fetchers(held)
            else:
                fetchers[name] = partial(_join, values)
    for path in numbered(folder, "extra_state_world_size_*.pt"):
        fetchers |= as_fetchers(
            flat(load(path), f"extra_state.rank_{path.stem.rpartition('_')[2]}.")
        )
    return fetchers


def _join(values: list[Any]) -> torch.Tensor:
    if isinstance(values[0], torch.Tensor):
        return values[0]
    if type(values[0]).__name__ == "ShardedTensor":
        shards = (shard for value in reversed(values) for shard in value.state[0])
        places = {
            tuple(s.field("metadata").field("shard_offsets")): s.field("tensor") for s in shards
        }
        return join_blocks({at: tensor for at, tensor in places.items() if tensor.numel()})
    return _join_dtensors(values)


def _join_dtensors(values: list[Any]) -> torch.Tensor:
    """Join DTensors: cut each dim's indices as the placements do, and put each shard there."""
    specs = [value.field("_spec") for value in values]
    places = [spec.field("mesh").field("_coordinate_on_dim") for spec in specs]
    mesh = [max(axis) + 1 for axis in zip(*(p for p in places if p is not None), strict=True)]
    whole: torch.Tensor = values[0].field("_local_tensor").new_empty(values[0].args[2])
    for value, spec, place in reversed(list(zip(values, specs, places, strict=True))):
        if (local := value.field("_local_tensor")).numel():
            indices = [torch.arange(size) for size in whole.shape]
            placements = spec.field("placements")
            ordered = [axis for entry in spec.field("shard_order") or () for axis in entry.args[1]]
            for axis in ordered or range(len(mesh)):
                if (dim := placements[axis].field("dim", *placements[axis].args[:1])) is not None:
                    parts = _chunks(indices[dim], placements[axis].field("split_factor", 1))
                    indices[dim] = torch.cat([_chunks(p, mesh[axis])[place[axis]] for p in parts])
            box = torch.meshgrid(*indices, indexing="ij") if indices else ()
            whole[box] = local
    return whole


def _chunks(indices: torch.Tensor, count: int) -> list[torch.Tensor]:
    pieces = list(indices.chunk(count))
    return pieces + [indices[:0]] * (count - len(pieces))
