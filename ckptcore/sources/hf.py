"""Hugging Face safetensors: one file, or shards under an index."""

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import safetensors
from ckptcore.sources import hf_index
from ckptcore.storage.folder import Folder

NAME = "hf"


def detect(names: list[str]) -> bool:
    return bool(_candidates(names))


def describe(folder: Folder) -> Checkpoint:
    usual = ("model.safetensors", "model.safetensors.index.json")
    chosen = hf_index.choose(folder, _candidates(folder.names), *usual)
    tensors = hf_index.read_model(folder, chosen, lambda entry: safetensors.load(entry).tensors)
    return Checkpoint(NAME, folder.url, tensors)


def _candidates(names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if hf_index.is_index(name, "safetensors")
        or (name.endswith(".safetensors") and not name.startswith("optim"))
    ]
