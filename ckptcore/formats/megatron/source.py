"""Reads Megatron's checkpoints: the DCPs `torch_dist` and `fsdp_dtensor`, and legacy files."""

import re
from contextlib import suppress
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.documents import read_json
from ckptcore.errors import IncompleteError, SourceError, parsing
from ckptcore.formats.dcp import source as dcp
from ckptcore.formats.megatron import folders
from ckptcore.formats.megatron.folders import RANK_FOLDER, RUN_CONFIG, is_verls_copy, rank_folders
from ckptcore.formats.source import Source
from ckptcore.storage import read_bytes, urls
from ckptcore.storage.folder import Folder

NAME = "megatron"
TRACKER, MARKER, COMMON = "latest_checkpointed_iteration.txt", "metadata.json", "common.pt"
RELEASE = "release"

_STEP = re.compile(rf"iter_[0-9]{{7,}}|{RELEASE}")
_COMMON_ITEM = "common_state/shard_0_1"  # from 0.19, this item of the DCP replaces common.pt
# Megatron-FSDP writes a plain DCP, without the marker.
_OF_FSDP = re.compile(r"model\.(module\.)+(language_model\.)?embedding\.word_embeddings\.")
_PARALLEL_SIZES = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "virtual_pipeline_model_parallel_size": "vpp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "etp",
}


def detect(folder: Folder) -> bool:
    """Whether the folder is Megatron's. A step's folder counts even before its marker is saved."""
    if rank_folders(folder) and not folder.focus:
        return True
    is_step = _STEP.fullmatch(urls.name(folder.url)) or {COMMON, RUN_CONFIG} & {*folder.names}
    return bool(dcp.SOURCE.detect(folder) and (is_step or _read_marker(folder)))


def _read_marker(folder: Folder) -> dict[str, Any]:
    """The metadata.json that Megatron writes last. Empty if the folder has none."""
    if MARKER in folder.names and folder.inputs.allows(folder.entries[MARKER].url):
        with suppress(SourceError):  # any DCP may have a file of that name
            marker = read_json(folder.entries[MARKER])
            return marker if "sharded_backend" in marker else {}
    return {}


def describe(folder: Folder) -> Checkpoint:
    # Every job imports this module for `detect`, and most jobs need none of these.
    from ckptcore.formats.megatron import adapters, legacy
    from ckptcore.formats.megatron.settings import MegatronRun

    if rank_folders(folder):
        checkpoint, common = legacy.describe(Checkpoint(folder.url, format=NAME), folder)
    else:
        checkpoint = dcp.describe(folder)
        if _read_marker(folder):
            common = _common_state(checkpoint, folder)
        elif any(map(_OF_FSDP.match, checkpoint.tensors)):
            common = {
                n: checkpoint.value(n) for n in ("args", "iteration") if n in checkpoint.values
            }
        else:
            _refuse_unfinished(checkpoint)
            return checkpoint  # a plain DCP of another program
        checkpoint.format = NAME
    fields = folders.find_settings(common, folder)
    checkpoint.side_folders = folders.side_folders(folder)
    checkpoint.details = _details(common, fields)
    adapter = adapters.find_adapter_run(checkpoint.tensors, folder, fields)
    checkpoint.settings = MegatronRun(folder.url, fields, common, adapter)
    return checkpoint


def _refuse_unfinished(checkpoint: Checkpoint) -> None:
    if any("/shard_" in name for name in checkpoint.values):  # only Megatron has such keys
        raise IncompleteError(
            f"{checkpoint.url} has no whole {MARKER}, which Megatron writes last.",
            "Let the save finish, or copy the checkpoint again.",
        )


def _details(common: dict[str, Any], fields: dict[str, Any]) -> dict[str, int]:
    stated = {"iteration": common.get("iteration")}
    stated |= {short: fields.get(name) for name, short in _PARALLEL_SIZES.items()}
    return {key: int(str(value)) for key, value in stated.items() if str(value).isdecimal()}


def _common_state(checkpoint: Checkpoint, folder: Folder) -> dict[str, Any]:
    marker = _read_marker(folder)
    folder.file(MARKER)
    with parsing(folder.url):
        if COMMON in folder.names or (
            "common_backend" in marker and _COMMON_ITEM not in checkpoint.values
        ):
            return dict(torchzip.load_file(folder.file(COMMON)))
        return dict(checkpoint.value(_COMMON_ITEM)[0]) if _COMMON_ITEM in checkpoint.values else {}


def latest(run: Folder) -> Folder | None:
    """The step folder that the run's tracker file names."""
    # verl keeps a tracker too, but beside folders with other names.
    if TRACKER not in run.names or not any(map(_STEP.fullmatch, run.entries)):
        return None
    url = run.entries[TRACKER].url
    run.inputs.check(url)
    text = (read_bytes(url, 1024) or b"").decode("utf-8-sig", "replace").strip()
    if not re.fullmatch(rf"[0-9]{{1,12}}|{RELEASE}", text):
        raise SourceError(f"{url} must hold an iteration or the word release, not {text!r}.")
    name = text if text == RELEASE else f"iter_{int(text):07}"
    if name not in run.entries:
        raise IncompleteError(f"{url} names {name}, which is missing.", "Give a step's own folder.")
    step = run.at(urls.join(run.url, name))
    if not detect(step) and _read_marker(step).get("sharded_backend") == "zarr":
        raise SourceError(f"{step.url} is in Megatron's zarr format, which is not supported.")
    if not detect(step):
        raise IncompleteError(f"{url} names {name}, which holds no checkpoint of Megatron's.")
    return step


SOURCE = Source(
    NAME,
    detect,
    describe,
    inner_folders=re.compile(rf"iter_[0-9]{{7,}}|dist_ckpt|{RANK_FOLDER.pattern}"),
    latest=latest,
    holds_no_model=lambda folder: folders.holds_random_state(folder) or is_verls_copy(folder),
)
