"""Reads verl's layout: for each rank, `torch.save` files of DTensors or ShardedTensors."""

import re
from math import prod
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.nesting import KeyPath, flat_name, flatten
from ckptcore.containers import torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import OptionError, SourceError, concerning, expect, parsing, some
from ckptcore.formats.rank_files import first_step, read_step, require_one_step
from ckptcore.formats.source import Source, has_file
from ckptcore.report import Message
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import assemble, replicated
from ckptcore.tensors.boxes import Shape, as_shape
from ckptcore.tensors.device_mesh import MeshPlacement, local_part
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.views import Tile

NAME = "dtensor"

_FILE = re.compile(r"(model|optim|extra_state)_world_size_([0-9]{1,6})_rank_([0-9]{1,6})\.pt")


def describe(folder: Folder) -> Checkpoint:
    checkpoint, files = Checkpoint(folder.url, format=NAME), folder.matches(_FILE)
    if len(sizes := {int(match[2]) for match in files}) > 1:
        raise OptionError(
            f"{folder.url} mixes the files of world sizes {some(sorted(sizes))}.",
            "Move the files of the other save away.",
        )
    (world,) = sizes
    for kind, key in (("model", "model"), ("optim", "optimizer"), ("extra_state", "extra_state")):
        ranks = [int(match[3]) for match in files if match[1] == kind]
        pattern = f"{kind}_world_size_{world}_rank_{{}}.pt"
        if kind == "extra_state":
            _add_extra_state(checkpoint, folder, {r: pattern.format(r) for r in sorted(ranks)})
        elif ranks or kind == "model":
            folder.require_ranks(ranks, world, pattern)
            _add(checkpoint, folder, key, [pattern.format(rank) for rank in range(world)])
    return checkpoint


def _add_extra_state(checkpoint: Checkpoint, folder: Folder, names: dict[int, str]) -> None:
    """Each rank's scheduler and random state. A rank may lack this file."""
    steps = {}
    for rank, name in names.items():
        entry = folder.file(name)
        saved = torchzip.load_file(entry)
        checkpoint.ranks[entry.url] = rank
        checkpoint.put(("extra_state", f"rank_{rank}"), saved)
        steps[entry.url] = first_step(
            value for path, value in flatten(saved, ()) if path == ("lr_scheduler", "last_epoch")
        )
    require_one_step(steps)


def _add(checkpoint: Checkpoint, folder: Folder, key: str, names: list[str]) -> None:
    """Join the ranks' values of the model or the optimizer, and put them under `key`."""
    held: dict[KeyPath, list[tuple[str, Any]]] = {}
    for rank, saved in enumerate(folder.each(torchzip.load_file, names)):
        url = folder.file(names[rank]).url
        checkpoint.ranks[url] = rank
        for path, value in flatten(saved, (key,)):
            held.setdefault(path, []).append((url, value))
    if key == "optimizer":
        counters = (values for path, values in held.items() if path[-1] == "step")
        shared = next((values for values in counters if len(values) == len(names)), [])
        require_one_step({url: read_step(counter) for url, counter in shared})
    has_shards = any(_is_sharded(values[0][1]) for values in held.values())
    is_flat = len(names) > 1 and not has_shards
    for path, values in held.items():
        shapes = {getattr(value, "shape", ()) for _, value in values}
        if key == "optimizer" and (len(shapes) > 1 or (is_flat and len(min(shapes)) == 1)):
            # FSDP1's flat shards do not name their parameters, so each stays with its rank.
            for url, value in values:
                checkpoint.put((*path, f"rank_{checkpoint.ranks[url]}"), value)
            checkpoint.state_warnings = [
                Message(
                    "The optimizer's state is FSDP1's flat shards, which name no parameter. "
                    "They are kept per rank, so the run resumes only on as many ranks."
                )
            ]
            continue
        if key == "model" and has_shards and not _is_sharded(values[0][1]):
            checkpoint.buffers.add(flat_name(path))
        with concerning(f"Tensor {flat_name(path)}"):
            checkpoint.put(path, _join(values))


def _is_sharded(value: Any) -> bool:
    return isinstance(value, Record) and value.kind in ("DTensor", "ShardedTensor")


def _join(values: list[tuple[str, Any]]) -> Any:
    first = values[0][1]
    if isinstance(first, Node):
        if odd := [url for url, value in values if not isinstance(value, Node)]:
            raise SourceError(f"it is a plain tensor in {values[0][0]}, but not in {odd[0]}.")
        return replicated([value for _, value in values])
    if not _is_sharded(first):
        return first
    tiles: list[Tile] = []
    with parsing(values[0][0]):
        shape = as_shape(first.args[2])  # the arguments of `_rebuild_wrapper_subclass`
    for url, value in values:
        with parsing(url):
            if first.kind == "ShardedTensor":
                tiles += map(_shard, value.state[0])
            else:
                local, spec = value.fields["_local_tensor"], value.fields["_spec"].fields
                tiles += _tiles(expect(local, Stored), spec, shape, url)
    return assemble(shape, tiles)


def _shard(shard: Record) -> Tile:
    tensor, place = expect(shard.fields["tensor"], Stored), shard.fields["metadata"].fields
    if tensor.numel and tensor.shape != as_shape(place["shard_sizes"]):
        raise ValueError("a shard has another shape than its metadata says")
    return as_shape(place["shard_offsets"]), tensor


def _tiles(local: Stored, spec: dict[str, Any], shape: Shape, url: str) -> list[Tile]:
    mesh = spec["mesh"].fields
    coordinate = mesh["_coordinate_on_dim"]
    if coordinate is None:  # this rank is not in the tensor's mesh
        return []
    placements = [
        MeshPlacement(
            p.kind, p.fields.get("dim", 0), p.fields.get("split_factor", p.fields.get("sf", 1))
        )
        for p in spec["placements"]
    ]
    orders = [entry.args for entry in spec.get("shard_order") or ()]
    held = local_part(shape, placements, _mesh_shape(mesh), as_shape(coordinate), orders)
    if local.shape != held.shape and (local.numel or held.boxes):
        raise SourceError(f"{url} has a shard of {list(local.shape)}, not {list(held.shape)}.")
    return [(start, local.view(box)) for box, start in held.boxes] or [((0,) * len(shape), local)]


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if mesh.keys().isdisjoint(("_layout", "mesh")):  # as `--to verl` writes it
        return (len(mesh["_flatten_mesh_list"]),)
    if "_layout" not in mesh:  # torch 2.8 and older
        return as_shape(mesh["mesh"].shape)
    layout = mesh["_layout"].fields
    sizes = (
        [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    )
    return as_shape([_count(size) for size in sizes])


def _count(size: Any) -> Any:
    return prod(as_shape([_count(each) for each in size])) if isinstance(size, tuple) else size


SOURCE = Source(NAME, has_file(_FILE), describe)
