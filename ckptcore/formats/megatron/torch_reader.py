"""For `--verify source`: `dcp.load` for `torch_dist`, and `torch.load` for legacy files."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ckptcore.formats.dcp import torch_reader as dcp
from ckptcore.formats.torch_loading import Fetchers, load, numbered

_LAYER = re.compile(r"(?<=^decoder\.layers\.)[0-9]+")
_LOCAL = re.compile(r"(?<=\.experts\.)local_experts\.([0-9]+)\.|(?<=[ts])([0-9]+)$")
_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|eh_proj|linear_(qkv|fc1|\w+_proj))\.(weight|bias)"
)
_BY_COLUMNS = ("linear_proj.weight", "linear_fc2.weight")

Held = dict[int, dict[int, torch.Tensor]]  # by expert, and then by tensor-parallel rank


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    paths = numbered(folder, "mp_rank_*")
    if not paths:
        return dcp.tensors(folder, files)
    ranks = {path.name: load(path / "model_optim_rng.pt") for path in paths}
    args = ranks[paths[0].name].get("args")
    fields = getattr(args, "state", args) or {}
    held: dict[str, Held] = {}
    stages, ep = (fields.get(f"{kind}_model_parallel_size") or 1 for kind in ("pipeline", "expert"))
    layers = 0
    for chunk in sorted(
        (k for k in ranks[paths[0].name] if re.fullmatch("model[0-9]*", k)),
        key=lambda k: (len(k), k),
    ):
        for stage in range(stages):
            first = layers
            for folder_name, saved in ranks.items():
                tp, *rest = map(int, folder_name.split("_")[2:])
                if stages == 1 or rest[0] == stage:
                    _add(held, saved[chunk], first, tp, rest[-1] if ep > 1 else 0, fields)
                    found = filter(None, map(_LAYER.search, saved[chunk]))
                    layers = max([layers, *(first + int(each[0]) + 1 for each in found)])
    return {name: partial(_join, name, each, fields) for name, each in held.items()}


def _add(held: dict[str, Held], model: Any, first: int, tp: int, ep: int, args: Any) -> None:
    for key, tensor in model.items():
        if "_extra_state" in key:
            continue
        name, expert, rank = _LAYER.sub(lambda found: str(first + int(found[0])), key), 0, tp
        if ".experts." in name and (local := _LOCAL.search(name)):
            per_rank = args.get("num_experts", 0) // (args.get("expert_model_parallel_size") or 1)
            expert = ep * per_rank + int(local[1] or local[2])
            name = _LOCAL.sub("", name).replace(".experts.", ".experts.experts.")
            rank = tp % (args.get("expert_tensor_parallel_size") or tp + 1)
        held.setdefault(name, {}).setdefault(expert, {}).setdefault(rank, tensor)


def _join(name: str, held: Held, args: Any) -> torch.Tensor:
    joined = [_cat(name, [held[e][r] for r in sorted(held[e])], args) for e in sorted(held)]
    return torch.stack(joined) if ".experts.experts." in name else joined[0]


def _cat(name: str, pieces: list[torch.Tensor], args: Any) -> torch.Tensor:
    if name.endswith(_BY_COLUMNS):
        return torch.cat(pieces, 1)
    if "q_down_proj" in name and len(pieces[0]) == args.get("q_lora_rank"):
        return pieces[0]
    if "kv_down_proj" in name and len(pieces) > 1:
        is_whole = len(pieces[0]) == args["kv_lora_rank"] + args["qk_pos_emb_head_dim"]
        return pieces[0] if is_whole else torch.cat(pieces)
    if not _BY_ROWS.search(name):
        return pieces[0]
    if "linear_fc1" in name:
        return torch.cat([piece.chunk(2)[half] for half in (0, 1) for piece in pieces])
    return torch.cat(pieces)
