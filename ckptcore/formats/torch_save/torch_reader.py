"""For `--verify source`: `torch.save` files by `torch.load`."""

from pathlib import Path

import torch

from ckptcore.formats.hf.torch_reader import read_indexed
from ckptcore.formats.torch_loading import Fetchers, as_fetchers, flat, load


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    def read(path: Path) -> Fetchers:
        saved = load(path)
        is_bare = isinstance(saved, torch.Tensor)
        return as_fetchers(flat({path.name.partition(".")[0]: saved} if is_bare else saved))

    return read_indexed(files, read)
