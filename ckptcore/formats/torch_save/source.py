"""Reads `torch.save` files: one with any nesting, or `pytorch_model.bin` shards with an index."""

import re

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import SourceError, parsing
from ckptcore.formats.hf import index as hf_index
from ckptcore.formats.peft.files import ADAPTER_FILES
from ckptcore.formats.source import Source
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Node

NAME = "torch"

EXTENSIONS = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar")
# What trainers save beside the weights.
TRAINING_FILES = re.compile(
    r"(pytorch_)?optim|scheduler|scaler|rng_state|training_args|sampler|dl_state|recipe_state"
)


def describe(folder: Folder) -> Checkpoint:
    usual = ("pytorch_model.bin", "diffusion_pytorch_model.bin", ADAPTER_FILES[1])
    chosen = hf_index.choose(folder, _candidates(folder.names), *usual)
    if hf_index.is_sharded(chosen):
        return Checkpoint(
            folder.url, hf_index.read_model(folder, chosen, _shard), format=NAME, is_pretrained=True
        )
    entry = folder.file(chosen)
    saved = torchzip.load_file(entry)
    if isinstance(saved, Record) and not saved.entries:
        raise SourceError(
            f"{entry.url} holds a whole {saved.kind} object, whose code is never run here.",
            "Save its state_dict() instead.",
        )
    checkpoint = Checkpoint(folder.url, format=NAME, file=None if chosen in usual else entry.url)
    checkpoint.is_pretrained = chosen in usual[:2]
    with parsing(entry.url):
        checkpoint.put(
            (urls.name(chosen).partition(".")[0],) if isinstance(saved, Node) else (), saved
        )
    return checkpoint


def _candidates(names: list[str]) -> list[str]:
    found = [
        name
        for name in names
        if hf_index.is_index(name, "bin")
        or (name.endswith(EXTENSIONS) and not TRAINING_FILES.match(name))
    ]
    # torchtune saves its adapter beside the model that has it merged.
    return [name for name in found if not re.fullmatch(r"adapter_[0-9]+\.pt", name)] or found


def _shard(entry: Entry) -> dict[str, Node]:
    return torchzip.state_dict(torchzip.load_file(entry), entry.url)


def _separate_files(folder: Folder) -> list[str]:
    """Files such as `epoch-3.ckpt` are a checkpoint each; `model.pt` stands for its folder."""
    files = _candidates(folder.names)
    models = hf_index.one_per_model(files)
    is_alone = len(models) == 1 and (len(files) > 1 or not re.search("[0-9]", files[0]))
    return [] if is_alone or any(name.endswith(".json") for name in files) else models


SOURCE = Source(
    NAME,
    lambda folder: bool(_candidates(folder.given)),
    describe,
    weight_files=re.compile(r"pytorch_model.*\.bin"),
    usual_files=hf_index.USUAL_FILES,
    is_model_file=lambda name: "model" in name and bool(_candidates([name])),
    separate_files=_separate_files,
)
