"""For `--verify source`: a ZeRO checkpoint's tensors by `torch.load` and `torch.cat`."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import torch

from ckptcore.formats.torch_loading import Fetchers, as_fetchers, flat, load, numbered

# Names under these prefixes are given in two layouts, of which `source.py` gives one.
TWO_READINGS = ("optimizer.",)


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    first = load(numbered(folder, "*_model_states.pt")[0])
    result = _ranks(folder, first)
    if folder / "zero" / "optimizer_state.pt" in files:
        result |= _universal(folder / "zero", first)
    return result


def _universal(zero: Path, model: dict[str, Any]) -> Fetchers:
    """The trained parameters' tensors, which a universal checkpoint has whole."""
    result: Fetchers = {}
    states = load(zero / "optimizer_state.pt").get("optimizer_state_dict", {}).get("state", {})
    for group, shapes in enumerate(model["param_shapes"]):
        for name, shape in shapes.items():
            whole = partial(_universal_tensor, zero / name, shape)
            result[f"model.{name}"] = partial(whole, "fp32")
            for slot in ("exp_avg", "exp_avg_sq"):
                result[f"optimizer.state.{name}.{slot}"] = partial(whole, slot)
            file = zero / name / "step.pt"
            step = load(file) if file.exists() else states.get(group, {}).get("step")
            result |= as_fetchers(flat(step, f"optimizer.state.{name}.step"))
    trained = {a: f"model.{o}" for a, o in _owners(model).items() if f"model.{o}" in result}
    return result | {f"model.{alias}": result[owner] for alias, owner in trained.items()}


def _universal_tensor(folder: Path, shard_shape: Any, slot: str) -> torch.Tensor:
    saved = load(folder / f"{slot}.pt")
    if isinstance(saved, torch.Tensor):
        return saved.reshape(shard_shape)
    whole: torch.Tensor = saved["param"]
    return whole.flatten(0, whole.ndim - len(shard_shape))


def _ranks(folder: Path, first: dict[str, Any]) -> Fetchers:
    """The tensors in the ranks' own files. `first` is the model state of rank 0."""
    if (size := first.get("mp_world_size", 1)) == 1:
        return _group(folder, "*")
    ranks = [_group(folder, f"*mp_rank_{rank:02}") for rank in range(size)]
    result = {name: fetch for name, fetch in ranks[0].items() if not name.startswith(TWO_READINGS)}
    for tp_rank, rank in enumerate(ranks):
        for name in filter(lambda name: name.startswith(TWO_READINGS), rank):
            result[name.replace(".", f".tp_rank_{tp_rank}.", 1)] = rank[name]
    owners = _owners(first)
    for name in ranks[0]:
        if name.startswith("model."):
            parameter = name.removeprefix("model.")
        elif name.startswith("optimizer.state."):
            parameter = name.removeprefix("optimizer.state.").rpartition(".")[0]
        else:
            continue
        owner = owners.get(parameter, parameter)
        # Only rank 0 lists a tied weight, and an empty shard has no moments.
        shards = [rank[f"model.{owner}"] for rank in ranks]
        if name.startswith("optimizer."):
            shards = [rank.get(name, shard) for rank, shard in zip(ranks, shards, strict=True)]
        info = first["universal_checkpoint_info"]
        result[name] = partial(_join_shards, shards, owner, info)
    return result


def _owners(model: dict[str, Any]) -> dict[str, str]:
    """For each name of a tied weight, the first of its names."""
    storages: dict[object, str] = {}
    by_storage = {
        name: storages.setdefault((tensor.data_ptr(), tensor.shape), name)
        for name, tensor in flat(model["module"]).items()
        if tensor.numel()
    }
    return by_storage | dict(model.get("shared_params") or {})


def _join_shards(
    fetchers: list[Callable[[], torch.Tensor]], name: str, info: dict[str, Any]
) -> torch.Tensor:
    """Copy AutoTP's shards into the whole by the offsets and strides of their map."""
    shards, pattern = [fetch() for fetch in fetchers], f"^{re.escape(name)}$"
    layout = info["affine_map"]["params"].get(pattern)
    if not shards[0].ndim or pattern in info["tp_replicated_parameter_patterns"]:
        return shards[0]
    if layout is None:
        is_cut = pattern in info["parameter_with_row_parallelism_patterns"]
        return torch.cat(shards, 1) if is_cut else shards[0]
    whole = shards[0].new_empty(layout["logical_shape"])
    for rank, shard in enumerate(shards):
        own = shard.clone(memory_format=torch.contiguous_format)  # offsets count from its start
        for piece in layout["ranks"][rank]["pieces"]:
            (to, to_strides), (at, strides) = piece["source"], piece["dest"]
            block = own.as_strided(piece["shape"], strides, at)
            whole.as_strided(piece["shape"], to_strides, to).copy_(block)
    return whole.flatten(0, whole.ndim - shards[0].ndim)


def _group(folder: Path, ranks: str) -> Fetchers:
    """The tensors of the data-parallel group whose files start with the glob `ranks`."""
    models = [load(path) for path in numbered(folder, f"{ranks}_model_states.pt")]
    optims = [
        load(path)["optimizer_state_dict"] for path in numbered(folder, f"{ranks}_optim_states.pt")
    ]
    first = models[0]
    own = {key: value for key, value in first.items() if key not in ("module", "optimizer")}
    own.pop("frozen_param_fragments", None)
    result = as_fetchers(flat(own) | flat(first["module"], "model."))
    stage_3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        fragments = [[model["frozen_param_fragments"][name].reshape(-1)] for model in models]
        result[f"model.{name}"] = partial(_parameter, fragments, shape, 0, 0, stage_3)
    if not optims:
        for alias, owner in (first.get("shared_params") or {}).items():
            if f"model.{owner}" in result:  # or else only a universal checkpoint's `zero/` has it
                result[f"model.{alias}"] = result[f"model.{owner}"]
        return result | as_fetchers(flat(first.get("optimizer"), "optimizer."))
    masters = [
        o["fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"] for o in optims
    ]
    places = list(_places(first["param_shapes"], optims[0], len(optims) if stage_3 else 0))
    for name, shape, group, offset in places:
        result[f"model.{name}"] = partial(_parameter, masters, shape, group, offset, stage_3)
    for alias, owner in _aliases(first, [place[0] for place in places], stage_3).items():
        result[f"model.{alias}"] = result[f"model.{owner}"]
    inner = [o.get("optimizer_state_dict" if stage_3 else "base_optimizer_state") for o in optims]
    states = [i["state"] if isinstance(i, dict) else dict(enumerate(i or ())) for i in inner]
    return result | _optimizer(states, masters, places, stage_3)


def _optimizer(states: list[Any], masters: list[Any], places: list[Any], stage_3: bool) -> Fetchers:
    """The optimizer's state both by parameter and by rank. source.py gives one of the two."""
    result: Fetchers = {}
    for rank, state in enumerate(states):
        for group, slots in state.items():
            result |= as_fetchers(flat(slots, f"optimizer.flat.group_{group}.rank_{rank}."))
    starts = list(accumulate(map(len, masters[0]), initial=0))
    for name, shape, group, offset in places:
        if stage_3:
            group = min(bisect_right(starts, offset), len(masters[0])) - 1
            offset -= starts[group]
        for slot, value in flat(states[0].get(group, {})).items():
            buffers = [[flat(state.get(group, {})).get(slot, value)] for state in states]
            cut = partial(_parameter, buffers, shape, 0, offset, stage_3)
            result[f"optimizer.state.{name}.{slot}"] = cut if value.ndim else value.detach
    return result


def _places(groups: Any, optim: Any, sharers: int) -> Iterator[tuple[str, Any, int, int]]:
    """Each parameter's name, shape, group and offset. In stage 3, `sharers` ranks split each."""
    paddings, offset = optim.get("param_alignment_paddings"), 0
    for group, shapes in enumerate(groups):
        offset = offset if sharers else 0
        for position, (name, shape) in enumerate(shapes.items()):
            yield name, shape, group, offset
            offset += -(-prod(shape) // sharers) if sharers else prod(shape)
            offset += paddings[group][position] if paddings else 0


def _aliases(model: dict[str, Any], trained: list[str], stage_3: bool) -> dict[str, str]:
    def place(name: str) -> object:
        tensor = model["module"][name]
        return (tensor.data_ptr(), tensor.shape) if isinstance(tensor, torch.Tensor) else name

    owners = {} if stage_3 else {place(name): name for name in trained if name in model["module"]}
    shared = {name: owners[place(name)] for name in model["module"] if place(name) in owners}
    return shared | dict(model.get("shared_params") or {})


def _parameter(
    buffers: list[list[torch.Tensor]], shape: Any, group: int, offset: int, stage_3: bool
) -> torch.Tensor:
    if stage_3:
        share = -(-prod(shape) // len(buffers))
        joined = torch.cat([_range(rank, offset, share) for rank in buffers])
    else:
        joined = _range([rank[group] for rank in buffers], offset, prod(shape))
    return joined[: prod(shape)].reshape(shape)


def _range(pieces: list[torch.Tensor], start: int, count: int) -> torch.Tensor:
    """`torch.cat(pieces)[start : start + count]`, without making all of it."""
    taken = []
    for piece in pieces:
        taken.append(piece.detach()[max(start, 0) : max(start + count, 0)])
        start -= len(piece)
    return torch.cat(taken)
