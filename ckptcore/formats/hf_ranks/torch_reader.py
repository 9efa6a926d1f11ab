"""For `--verify source`: each rank's file by the safetensors library, joined with plain torch."""

import json
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from ckptcore.formats.hf.torch_reader import read_tensor
from ckptcore.formats.torch_loading import Fetchers, join_blocks, numbered


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    pieces: dict[str, list[tuple[Path, list[int]]]] = {}
    for path in numbered(folder, "shard-*.safetensors"):
        with safe_open(path, "pt") as file:
            for name, info in json.loads(file.metadata().get("DCP_SHARDING_INFO", "{}")).items():
                pieces.setdefault(name, []).append((path, info["saved_offsets"]))

    def join(name: str) -> torch.Tensor:
        # In reverse, so that of replicas the first rank's stays.
        held = [(tuple(at), read_tensor(path, name)) for path, at in reversed(pieces[name])]
        return join_blocks(dict(sorted(held, key=lambda piece: piece[1].numel() > 0)))

    return {name: partial(join, name) for name in pieces}
