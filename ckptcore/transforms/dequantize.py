"""`--dequantize`: a checkpoint with plain weights in place of its quantized weights."""

from collections.abc import Sequence
from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.config import Config
from ckptcore.formats.assets import find_config
from ckptcore.quantization import detect
from ckptcore.quantization.dequantize import dequantize_tensors
from ckptcore.report import Report
from ckptcore.storage.folder import Folder


def dequantize(checkpoint: Checkpoint, folders: Sequence[Folder], report: Report) -> Checkpoint:
    """The scheme is that of the first of `folders` that names one."""
    stored = checkpoint.tensors
    if not (detect.marks(stored) or detect.lack_scales(stored)):
        return checkpoint
    config = quantized_config(folders)
    if not (config or detect.marks(stored)):  # fp8 without scales or a config is plain numbers
        return checkpoint
    tensors = dequantize_tensors(stored, config, checkpoint.url)
    count = sum(node is not stored.get(name) for name, node in tensors.items())
    report.note(f"Dequantized {count} {detect.method(config)} weights of {checkpoint.url}")
    return replace(checkpoint, tensors=tensors)


def quantized_config(folders: Sequence[Folder]) -> Config:
    """The first config of `folders` that names a scheme, itself or by a side file. Else empty."""
    for folder in folders:
        found = find_config([folder])
        files = {name: folder.file(name) for name in detect.FILES if name in folder.names}
        config = detect.with_settings_file(found.config if found else {}, files)
        if detect.method(config) is not None:
            return config
    return {}
