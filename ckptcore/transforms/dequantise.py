"""--dequantize: a checkpoint with plain weights in place of its quantised ones."""

from dataclasses import replace

from ckptcore.architectures import hf_config, quantisation
from ckptcore.architectures.dequantisation import dequantised
from ckptcore.architectures.sizes import Config
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError


def dequantise(checkpoint: Checkpoint, *configs: Config | None) -> Checkpoint:
    """As the first of its own config and `configs` says that has a quantisation."""
    stating = (c for c in (checkpoint.config, *configs) if c and quantisation.method(c) is not None)
    config, stored = next(stating, {}), checkpoint.tensors
    if not (quantisation.marks(stored) or (config and quantisation.lack_scales(stored))):
        return checkpoint
    tensors = dequantised(stored, config, checkpoint.url)
    count = sum(node is not stored.get(name) for name, node in tensors.items())
    note = f"Dequantised {count} {quantisation.method(config)} weights of {checkpoint.url}"
    return without_quantisation(
        replace(checkpoint, tensors=tensors, notes=[*checkpoint.notes, note])
    )


def dequantise_if_able(checkpoint: Checkpoint) -> Checkpoint:
    """For callers that nobody has asked to. A note says why it stays as it is."""
    try:
        return dequantise(checkpoint)
    except SourceError as error:
        return replace(checkpoint, notes=[*checkpoint.notes, str(error)])


def without_quantisation(checkpoint: Checkpoint) -> Checkpoint:
    """Without the config's key, and the files that stand in for it."""
    assets = {n: entry for n, entry in checkpoint.assets.items() if n not in quantisation.FILES}
    config = checkpoint.config and hf_config.without_quantisation(checkpoint.config)
    return replace(checkpoint, config=config, assets=assets)
