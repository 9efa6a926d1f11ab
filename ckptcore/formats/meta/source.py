"""Reads the checkpoints of Meta's Llama and LLaMA2-Accessory: a file per tensor-parallel rank.

The files do not say along which dim a weight was split. naming.toml does:

- `wq`, `wk`, `wv`, `w1`, `w3` and `output`, each [out / ranks, in], are joined on dim 0.
- `wo` and `w2`, each [out, in / ranks], are joined on dim 1.
- `tok_embeddings` is [vocab, dim / ranks] up to Llama 2, and [vocab / ranks, dim] in Llama 3.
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
from ckptcore.formats.rank_files import require_own_names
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
            f"{folder.url} mixes checkpoints: consolidated.NN{some(sorted(endings))}.",
            "Keep each checkpoint in a folder of its own.",
        )
    _, ending, count, diff = files[-1].groups()
    ranks = [int(match[1]) for match in files]
    folder.require_ranks(
        ranks, max(int(count or 0), ranks[-1] + 1), f"consolidated.{{:02}}{ending}"
    )
    names = [match[0] for match in files]
    shards = folder.each(_load, names)
    require_own_names(folder, names)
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
        _refuse_lost_last_rank(checkpoint, settings.params, len(files))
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
                return MetaSettings(meta_params.parse(document, entry.url), entry.url)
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


def _refuse_lost_last_rank(checkpoint: Checkpoint, params: dict[str, Any], count: int) -> None:
    """Meta's file names do not count the ranks, so only the shapes show that the last are lost.

    Fewer rows than expected can also mean narrow heads. So a rank is blamed only if a whole number
    of ranks would have the expected rows, and the vocabulary does not show that all are present.
    """
    tensors = checkpoint.tensors
    name = next((name for name in tensors if name.endswith("attention.wq.weight")), None)
    if name is None or len(tensors[name].shape) != 2:
        return
    rows, width = tensors[name].shape
    expected = params["head_dim"] * params["n_heads"] if "head_dim" in params else width
    if not 0 < rows < expected or expected * count % rows:
        return
    if (head := tensors.get("output.weight")) and head.shape[:1] == (params.get("vocab_size"),):
        return
    raise IncompleteError(
        f"Tensor {name} has {rows} rows of {expected}, so consolidated.{count:02}.pth is missing "
        f"from {checkpoint.url}.",
        "Copy the checkpoint again. If no file is missing because the model has narrow heads, "
        "give their head_dim in params.json.",
    )


SOURCE = Source(
    NAME,
    has_file(_FILE),
    describe,
    weight_files=re.compile(r".*\.pth"),
    find_settings=find_settings,
)
