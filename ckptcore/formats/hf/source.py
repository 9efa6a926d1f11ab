"""Hugging Face safetensors: one file, or shards under an index."""

import re

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import safetensors
from ckptcore.formats.hf import index as hf_index
from ckptcore.formats.source import Source
from ckptcore.storage.folder import Folder

NAME = "hf"


def describe(folder: Folder) -> Checkpoint:
    usual = ("model.safetensors", "diffusion_pytorch_model.safetensors")
    chosen = hf_index.choose(folder, list(filter(_is_weights, folder.names)), *usual)
    tensors = hf_index.read_model(folder, chosen, lambda entry: safetensors.load(entry).tensors)
    is_named = folder.focus and not hf_index.is_sharded(chosen)
    return Checkpoint(NAME, folder.url, tensors, file=folder.file(chosen).url if is_named else None)


def _is_weights(name: str) -> bool:
    is_file = name.endswith(".safetensors") and not name.startswith("optim")
    return is_file or hf_index.is_index(name, "safetensors")


SOURCE = Source(
    NAME,
    lambda folder: any(map(_is_weights, folder.given)),
    describe,
    weight_files=re.compile(r".*\.(safetensors|index\.json)"),
    usual_files=hf_index.USUAL_FILES,
    is_model_file=_is_weights,
)
