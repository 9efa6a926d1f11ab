"""For `--verify source`: ColossalAI's files by `torch.load`, joined with `torch.cat`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from ckptcore.formats.torch_loading import Fetchers, as_fetchers, flat, load


def tensors(folder: Path, files: list[Path]) -> Fetchers:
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
    joined: Fetchers = {name: partial(_join, held) for name, held in pieces.items()}
    return joined | as_fetchers(flat(load(folder / "other.bin")))


def _join(pieces: list[tuple[Any, torch.Tensor]]) -> torch.Tensor:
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
