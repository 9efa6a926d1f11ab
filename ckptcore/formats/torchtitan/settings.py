"""Tells torchtitan's checkpoints from other DCPs that use the same names."""

import re

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.storage import urls


class TorchtitanRun(TrainerSettings):
    """torchtitan stores no settings. The family files say which ones it never varies."""

    naming = "torchtitan"


def is_torchtitan_run(checkpoint: Checkpoint) -> bool:
    """Whether torchtitan saved this DCP. Version 0.2 uses Meta's names, so they cannot tell."""
    names = checkpoint.names
    # Version 0.1 stored `freqs_cis`, and did not yet scale the rotary embedding.
    if "tok_embeddings.weight" not in checkpoint.tensors or "freqs_cis" in names:
        return False
    is_step = re.fullmatch("step-[0-9]+", urls.name(checkpoint.url))
    return bool(is_step) or any(name.startswith("train_state.") for name in names)
