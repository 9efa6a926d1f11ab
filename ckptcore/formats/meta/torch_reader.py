"""For `--verify source`: Meta's files by `torch.load`, joined with `torch.cat`."""

from functools import partial
from pathlib import Path

import torch

from ckptcore.formats.meta import split as meta_split
from ckptcore.formats.torch_loading import Fetchers, load


def tensors(folder: Path, files: list[Path]) -> Fetchers:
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
