"""For `--verify source`: a ZeRO checkpoint's tensors by `torch.load` and `torch.cat`."""

from bisect import bisect_right
from collections.abc import Iterator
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
    models = [load(path) for path in numbered(folder, "*_model_states.pt")]
    optims = [load(path)["optimizer_state_dict"] for path in numbered(folder, "*_optim_states.pt")]
    first = models[0]
    own = {key: value for key, value in first.items() if key not in ("module", "optimizer")}
    own.pop("frozen_param_fragments", None)
    result = as_fetchers(flat(own) | flat(first["module"], "model."))
    if not optims:
        return result | as_fetchers(flat(first.get("optimizer"), "optimizer."))
    stage_3 = "fp32_flat_groups" in optims[0]
    masters = [
        o["fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"] for o in optims
    ]
    places = list(_places(first["param_shapes"], optims[0], len(optims) if stage_3 else 0))
    for name, shape, group, offset in places:
        result[f"model.{name}"] = partial(_parameter, masters, shape, group, offset, stage_3)
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        fragments = [[model["frozen_param_fragments"][name].reshape(-1)] for model in models]
        result[f"model.{name}"] = partial(_parameter, fragments, shape, 0, 0, stage_3)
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
