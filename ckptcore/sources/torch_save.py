"""Plain `torch.save`: one file with any nesting, or `pytorch_model.bin` shards under an index."""

import re

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import SourceError, parsing
from ckptcore.sources import hf_index
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Node

NAME = "torch"

_EXTENSIONS = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar")
# What trainers save beside the weights.
_OTHER = re.compile(r"(pytorch_)?optim|scheduler|scaler|rng_state|training_args|sampler|dl_state")


def detect(names: list[str]) -> bool:
    return bool(_candidates(names))


def has_named_weights(names: list[str]) -> bool:
    return any("model" in name for name in _candidates(names))


def describe(folder: Folder) -> Checkpoint:
    usual = ("pytorch_model.bin", "pytorch_model.bin.index.json")
    chosen = hf_index.choose(folder, _candidates(folder.names), *usual)
    if hf_index.is_sharded(chosen):
        return Checkpoint(NAME, folder.url, hf_index.read_model(folder, chosen, _shard))
    entry = folder.file(chosen)
    saved = torchzip.load_file(entry)
    if isinstance(saved, Record) and not saved.entries:
        raise SourceError(
            f"{entry.url} holds a whole {saved.kind} object, whose code is never run here. "
            "Save its state_dict() instead."
        )
    checkpoint = Checkpoint(NAME, folder.url)
    with parsing(entry.url):
        checkpoint.put(
            (urls.name(chosen).partition(".")[0],) if isinstance(saved, Node) else (), saved
        )
    return checkpoint


def _candidates(names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if hf_index.is_index(name, "bin") or (name.endswith(_EXTENSIONS) and not _OTHER.match(name))
    ]


def _shard(entry: Entry) -> dict[str, Node]:
    return torchzip.state_dict(torchzip.load_file(entry), entry.url)
