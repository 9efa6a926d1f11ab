"""Each format's tensors by the safetensors library or `torch.load`, joined with plain torch."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ckptcore.architectures import meta_split
from ckptcore.crosscheck import dcp, megatron, zero
from ckptcore.crosscheck.files import Fetchers, flat, load, numbered, ready


def _get(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
        return tensor


def _names(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _indexed(files: list[Path], read: Callable[[Path], Fetchers]) -> Fetchers:
    """If two files have a name, an index decides."""
    indexes = [json.loads(p.read_bytes())["weight_map"] for p in files if p.suffix == ".json"]
    owners = {name: Path(file).name for name, file in (indexes[0] if indexes else {}).items()}
    return {
        name: fetch
        for path in files
        if path.suffix != ".json"
        for name, fetch in read(path).items()
        if owners.get(name, path.name) == path.name
    }


def _hf(folder: Path, files: list[Path]) -> Fetchers:
    return _indexed(files, lambda path: {name: partial(_get, path, name) for name in _names(path)})


def _torch(folder: Path, files: list[Path]) -> Fetchers:
    def read(path: Path) -> Fetchers:
        saved = load(path)
        is_bare = isinstance(saved, torch.Tensor)
        return ready(flat({path.name.partition(".")[0]: saved} if is_bare else saved))

    return _indexed(files, read)


def _hf_ranks(folder: Path, files: list[Path]) -> Fetchers:
    pieces: dict[str, list[tuple[Path, list[int]]]] = {}
    for path in numbered(folder, "shard-*.safetensors"):
        with safe_open(path, "pt") as file:
            for name, info in json.loads(file.metadata().get("DCP_SHARDING_INFO", "{}")).items():
                pieces.setdefault(name, []).append((path, info["saved_offsets"]))

    def join(name: str) -> torch.Tensor:
        # In reverse, so that of replicas the first rank's stays.
        held = [(tuple(at), _get(path, name)) for path, at in reversed(pieces[name])]
        return _cat_grid(dict(sorted(held, key=lambda piece: piece[1].numel() > 0)))

    return {name: partial(join, name) for name in pieces}


def _cat_grid(blocks: dict[tuple[int, ...], torch.Tensor]) -> torch.Tensor:
    """Blocks by their offsets, copied into a tensor that reaches as far as they do."""
    first = next(iter(blocks.values()))
    if len(blocks) == 1:
        return first
    size = [max(at[d] + block.shape[d] for at, block in blocks.items()) for d in range(first.ndim)]
    whole = first.new_empty(size)
    for at, block in blocks.items():
        whole[tuple(slice(a, a + n) for a, n in zip(at, block.shape, strict=True))] = block
    return whole


def _meta(folder: Path, files: list[Path]) -> Fetchers:
    shards = [load(path) for path in sorted(files) if path.suffix == ".pth"]
    shards = [shard.get("model", shard) for shard in shards]
    widths = [t.shape[0] for name, t in shards[0].items() if name.endswith("norm.weight")]

    def join(name: str) -> torch.Tensor:
        split, pieces = meta_split.split_of(name), [s[name] for s in shards]
        if split is None or split.dim is None:
            return torch.as_tensor(pieces[0])
        by_rows = split.is_embedding and pieces[0].shape[1] in widths[:1]
        return torch.cat(pieces, 0 if by_rows else split.dim)

    return {name: partial(join, name) for name in shards[0]}


def _colossal(folder: Path, files: list[Path]) -> Fetchers:
    pieces: dict[str, list[tuple[Any, torch.Tensor]]] = {}
    for meta in (load(folder / name) for name in load(folder / "global_meta.bin")["meta"]):
        cuts = meta["dist_meta"] or {}
        names = {index: name for name, index in (meta.get("param_to_os") or {}).items()}
        for file in meta.get("model", ()):
            for name, tensor in load(folder / file).items():
                pieces.setdefault(f"model.{name}", []).append((cuts.get(name), tensor))
        for file in meta.get("optimizer", ()):
            saved = load(folder / file)
            for index, slots in saved["state"].items():
                param = names.get(index, index)
                for slot, tensor in flat(slots).items():
                    paired = tensor.ndim and meta["paired_os"].get(index, {}).get(slot)
                    piece = (cuts.get(param) if paired else None, tensor)
                    pieces.setdefault(f"optimizer.state.{param}.{slot}", []).append(piece)
            for name, tensor in flat(saved.get("param_groups"), "optimizer.param_groups.").items():
                pieces.setdefault(name, [(None, tensor)])
    joined: Fetchers = {name: partial(_colossal_join, held) for name, held in pieces.items()}
    return joined | ready(flat(load(folder / "other.bin")))


def _colossal_join(pieces: list[tuple[Any, torch.Tensor]]) -> torch.Tensor:
    if pieces[0][0] is None:
        return pieces[0][1]
    field, blocks = pieces[0][0].field, []
    for tp in range(field("tp_world_size")):
        own = {m.field("dp_rank"): t for m, t in reversed(pieces) if m.field("tp_rank") == tp}
        ordered = [own[dp] for dp in sorted(own)]
        is_zero = field("zero_numel") is not None and field("zero_orig_shape") is not None
        blocks.append(
            torch.cat(ordered).reshape(field("zero_orig_shape")) if is_zero else ordered[0]
        )
    dims = [dim % blocks[0].ndim for dim in field("tp_shard_dims") or ()]
    for dim, count in sorted(zip(dims, field("tp_num_parts") or (), strict=False), reverse=True):
        blocks = [torch.cat(blocks[at : at + count], dim) for at in range(0, len(blocks), count)]
    return blocks[0]


def _dtensor(folder: Path, files: list[Path]) -> Fetchers:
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
                fetchers |= ready({f"{name}.rank_{r}": value for r, value in enumerate(values)})
            else:
                fetchers[name] = partial(_dtensor_join, values)
    for path in numbered(folder, "extra_state_world_size_*.pt"):
        fetchers |= ready(flat(load(path), f"extra_state.rank_{path.stem.rpartition('_')[2]}."))
    return fetchers


def _dtensor_join(values: list[Any]) -> torch.Tensor:
    if isinstance(values[0], torch.Tensor):
        return values[0]
    if type(values[0]).__name__ == "ShardedTensor":
        shards = (shard for value in reversed(values) for shard in value.state[0])
        places = {
            tuple(s.field("metadata").field("shard_offsets")): s.field("tensor") for s in shards
        }
        return _cat_grid({at: tensor for at, tensor in places.items() if tensor.numel()})
    return _placed(values)


def _placed(values: list[Any]) -> torch.Tensor:
    """Cut each dim's indices as the placements cut the tensor, and put each shard at its own."""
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
                if (dim := placements[axis].field("dim")) is not None:
                    parts = _chunks(indices[dim], placements[axis].field("split_factor", 1))
                    indices[dim] = torch.cat([_chunks(p, mesh[axis])[place[axis]] for p in parts])
            box = torch.meshgrid(*indices, indexing="ij") if indices else ()
            whole[box] = local
    return whole


def _chunks(indices: torch.Tensor, count: int) -> list[torch.Tensor]:
    pieces = list(indices.chunk(count))
    return pieces + [indices[:0]] * (count - len(pieces))


# Each takes the checkpoint's folder, and the files in it that belong to the checkpoint.
LOADERS: dict[str, Callable[[Path, list[Path]], Fetchers]] = {
    "dcp": lambda folder, files: dcp.tensors(folder),
    "megatron": lambda folder, files: megatron.tensors(folder),
    "deepspeed": lambda folder, files: zero.tensors(folder),
    "hf": _hf,
    "hf-ranks": _hf_ranks,
    "torch": _torch,
    "meta": _meta,
    "colossal": _colossal,
    "dtensor": _dtensor,
}
TWO_READINGS = ("deepspeed",)
