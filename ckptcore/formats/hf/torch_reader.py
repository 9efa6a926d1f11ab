"""For `--verify source`: safetensors files by the safetensors library."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from ckptcore.formats.torch_loading import Fetchers


def read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
        return tensor


def _names(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())


def read_indexed(files: list[Path], read: Callable[[Path], Fetchers]) -> Fetchers:
    """The tensors of all `files`. If two files have the same tensor, the index decides."""
    indexes = [json.loads(p.read_bytes())["weight_map"] for p in files if p.suffix == ".json"]
    owners = {name: Path(file).name for name, file in (indexes[0] if indexes else {}).items()}
    return {
        name: fetch
        for path in files
        if path.suffix != ".json"
        for name, fetch in read(path).items()
        if owners.get(name, path.name) == path.name
    }


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    return read_indexed(
        files, lambda path: {name: partial(read_tensor, path, name) for name in _names(path)}
    )
