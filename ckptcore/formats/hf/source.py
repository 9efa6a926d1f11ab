"""Reads Hugging Face safetensors: one file, or shards under an index."""

import re

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import safetensors
from ckptcore.formats.hf import index as hf_index
from ckptcore.formats.peft.files import ADAPTER_FILES, SIDE_WEIGHTS
from ckptcore.formats.source import Source
from ckptcore.storage.folder import Folder

NAME = "hf"


def describe(folder: Folder) -> Checkpoint:
    usual = ("model.safetensors", "diffusion_pytorch_model.safetensors", ADAPTER_FILES[0])
    chosen = hf_index.choose(folder, _candidates(folder), *usual)
    tensors = hf_index.read_model(folder, chosen, lambda entry: safetensors.load(entry).tensors)
    is_named = folder.focus and not hf_index.is_sharded(chosen)
    is_pretrained = bool(hf_index.USUAL_FILES.fullmatch(chosen))
    file = folder.file(chosen).url if is_named else None
    return Checkpoint(folder.url, tensors, format=NAME, file=file, is_pretrained=is_pretrained)


def _candidates(folder: Folder) -> list[str]:
    return [
        name
        for name in folder.given
        if _is_weights(name) and (folder.focus or name not in SIDE_WEIGHTS)
    ]


def _is_weights(name: str) -> bool:
    is_file = name.endswith(".safetensors") and not name.startswith("optim")
    return is_file or hf_index.is_index(name, "safetensors")


SOURCE = Source(
    NAME,
    lambda folder: bool(_candidates(folder)),
    describe,
    weight_files=re.compile(r".*\.(safetensors|index\.json)"),
    usual_files=hf_index.USUAL_FILES,
    is_model_file=_is_weights,
)
