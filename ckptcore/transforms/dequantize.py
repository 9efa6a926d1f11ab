"""--dequantize: a checkpoint with plain weights in place of its quantized ones."""

from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.config import Config
from ckptcore.errors import SourceError
from ckptcore.models import hf_config
from ckptcore.quantization import detect
from ckptcore.quantization.dequantize import dequantized


def dequantize(checkpoint: Checkpoint, *configs: Config | None) -> Checkpoint:
    """As the first of its own config and `configs` says that has a quantization."""
    stating = (c for c in (checkpoint.config, *configs) if c and detect.method(c) is not None)
    config, stored = next(stating, {}), checkpoint.tensors
    if not (detect.marks(stored) or (config and detect.lack_scales(stored))):
        return checkpoint
    tensors = dequantized(stored, config, checkpoint.url)
    count = sum(node is not stored.get(name) for name, node in tensors.items())
    note = f"Dequantized {count} {detect.method(config)} weights of {checkpoint.url}"
    return without_quantization(
        replace(checkpoint, tensors=tensors, notes=[*checkpoint.notes, note])
    )


def dequantize_if_able(checkpoint: Checkpoint) -> Checkpoint:
    """For callers that nobody has asked to. A note says why it stays as it is."""
    try:
        return dequantize(checkpoint)
    except SourceError as error:
        return replace(checkpoint, notes=[*checkpoint.notes, str(error)])


def without_quantization(checkpoint: Checkpoint) -> Checkpoint:
    """Without the config's key, and the files that stand in for it."""
    assets = {n: entry for n, entry in checkpoint.assets.items() if n not in detect.FILES}
    config = checkpoint.config and hf_config.without_quantization(checkpoint.config)
    return replace(checkpoint, config=config, assets=assets)
