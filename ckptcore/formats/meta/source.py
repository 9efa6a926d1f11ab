"""Meta's Llama and LLaMA2-Accessory: one file per tensor-parallel rank.

The files do not say along which dim a weight was split, so the naming file does.
"""

import re
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.containers.documents import read_json
from ckptcore.errors import IncompleteError, OptionError, SourceError, concerning, some
from ckptcore.formats.meta import params as meta_params
from ckptcore.formats.meta import split as meta_split
from ckptcore.formats.meta.settings import MetaSettings, find_settings
from ckptcore.formats.source import Source, has_file
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import concatenate, replicated
from ckptcore.tensors.node import Node

NAME = "meta"

_FILE = re.compile(r"consolidated\.([0-9]{2,4})(\.pth|-of-([0-9]{2,4})\.model(-diff)?\.pth)")


def describe(folder: Folder) -> Checkpoint:
    files = sorted(folder.matches(_FILE), key=lambda match: int(match[1]))
    if len(endings := {match[2] for match in files}) > 1:
        raise OptionError(
            f"{folder.url} mixes checkpoints: consolidated.NN{some(sorted(endings))}."
        )
    _, ending, count, diff = files[-1].groups()
    ranks = [int(match[1]) for match in files]
    folder.require_ranks(
        ranks, max(int(count or 0), ranks[-1] + 1), f"consolidated.{{:02}}{ending}"
    )
    names = [match[0] for match in files]
    shards = folder.each(_load, names)
    settings = _settings(folder)
    checkpoint = Checkpoint(
        folder.url, format=NAME, settings=settings, is_diff=bool(diff), replaces=not diff
    )
    checkpoint.ranks = {folder.file(name).url: rank for rank, name in enumerate(names)}
    width = _width(shards[0], settings.params)
    for name in dict.fromkeys(name for shard in shards for name in shard):
        with concerning(f"Tensor {name}"):
            checkpoint.tensors[name] = _join(name, dict(zip(names, shards, strict=True)), width)
    if not count:
        _refuse_lost_tail(checkpoint, settings.params, len(files))
    return checkpoint


def _load(entry: Entry) -> dict[str, Node]:
    saved = torchzip.load_file(entry)
    inner = saved.get("model") if isinstance(saved, dict) else None
    return torchzip.state_dict(inner if isinstance(inner, dict) else saved, entry.url)


def _settings(folder: Folder) -> MetaSettings:
    for name in (meta_params.FILE, "config.json"):  # Accessory's config.json is params too
        if name in folder.names:
            entry = folder.file(name)
            if "model_type" not in (document := read_json(entry)):
                return MetaSettings(meta_params.tidy(document, entry.url), entry.url)
    return MetaSettings({})


def _width(shard: dict[str, Node], params: dict[str, Any]) -> int | None:
    """The model's dim, from any weight that holds it unsplit."""
    for name, node in shard.items():
        split = meta_split.split_of(name)
        if split and split.is_weight and not split.is_embedding and node.shape:
            return node.shape[-1 if split.dim == 0 else 0]
    return params["dim"] if params else None


def _join(name: str, shards: dict[str, dict[str, Node]], width: int | None) -> Node:
    if len(shards) > 1 and ".experts." in name:
        raise SourceError("Accessory's Mixtral spreads experts in a way that is not supported.")
    if lacking := [file for file, shard in shards.items() if name not in shard]:
        raise SourceError(f"it is missing from {some(lacking)}, though other ranks have it.")
    pieces = [shard[name] for shard in shards.values()]
    split = meta_split.split_of(name)
    if split is None or split.dim is None or len(pieces) == 1:
        return replicated(pieces)
    if len({piece.shape for piece in pieces}) > 1 or len(pieces[0].shape) <= split.dim:
        raise SourceError(f"its pieces in {some(shards)} do not have one shape that can be joined.")
    by_rows = split.is_embedding and pieces[0].shape[-1] == width
    return concatenate(pieces, 0 if by_rows else split.dim)


def _refuse_lost_tail(checkpoint: Checkpoint, params: dict[str, Any], count: int) -> None:
    """These file names do not count the ranks, so only the shapes show a missing last one."""
    for name, node in checkpoint.tensors.items():
        if name.endswith("attention.wq.weight") and len(node.shape) == 2:
            rows = params["head_dim"] * params["n_heads"] if "head_dim" in params else node.shape[1]
            if node.shape[0] < rows:
                raise IncompleteError(
                    f"Tensor {name} has {node.shape[0]} rows of {rows}, so "
                    f"consolidated.{count:02}.pth is missing from {checkpoint.url}."
                )


SOURCE = Source(
    NAME,
    has_file(_FILE),
    describe,
    weight_files=re.compile(r".*\.pth"),
    find_settings=find_settings,
)
