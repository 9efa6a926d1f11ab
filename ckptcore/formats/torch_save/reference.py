"""`torch.save` files, read by `torch.load`."""

from pathlib import Path

import torch

from ckptcore.formats.hf.reference import read_indexed
from ckptcore.formats.torch_loading import Fetchers, flat, load, ready


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    def read(path: Path) -> Fetchers:
        saved = load(path)
        is_bare = isinstance(saved, torch.Tensor)
        return ready(flat({path.name.partition(".")[0]: saved} if is_bare else saved))

    return read_indexed(files, read)
