"""`--dequantize`: a checkpoint with plain weights in place of its quantized weights."""

from collections.abc import Sequence
from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.formats.assets import find_config
from ckptcore.quantization import detect
from ckptcore.quantization.dequantize import dequantize_tensors
from ckptcore.report import Report
from ckptcore.storage.folder import Folder


def dequantize(checkpoint: Checkpoint, folders: Sequence[Folder], report: Report) -> Checkpoint:
    """The scheme is that of the first config.json in `folders` that names one."""
    stored = checkpoint.tensors
    if not (detect.marks(stored) or detect.lack_scales(stored)):
        return checkpoint
    configs = (found.config for folder in folders if (found := find_config([folder])))
    config = next((each for each in configs if detect.method(each) is not None), {})
    if not (config or detect.marks(stored)):  # fp8 without scales or a config is plain numbers
        return checkpoint
    tensors = dequantize_tensors(stored, config, checkpoint.url)
    count = sum(node is not stored.get(name) for name, node in tensors.items())
    report.note(f"Dequantized {count} {detect.method(config)} weights of {checkpoint.url}")
    return replace(checkpoint, tensors=tensors)
