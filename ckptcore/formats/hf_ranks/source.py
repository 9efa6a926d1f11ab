"""Reads the per-rank safetensors files of `HuggingFaceStorageWriter`, before consolidation."""

import json
import re

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import safetensors
from ckptcore.errors import IncompleteError, SourceError, concerning, parsing
from ckptcore.formats.rank_files import ONE_SAVE
from ckptcore.formats.source import Source, has_file
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import assemble
from ckptcore.tensors.boxes import Box, as_shape
from ckptcore.tensors.views import Tile

NAME = "hf-ranks"

_FILE = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")


def describe(folder: Folder) -> Checkpoint:
    checkpoint = Checkpoint(folder.url, format=NAME, shapes_inferred=True)
    files = folder.matches(_FILE)
    if len(counts := {int(match[3]) for match in files}) > 1:
        raise SourceError(f"{folder.url} mixes the files of two saves.", ONE_SAVE)
    (count,), groups = counts, {int(match[2]) for match in files}
    for group in set(range(1, count + 1)) - groups:
        raise IncompleteError(
            f"{folder.url} lacks shard-*-model-{group:05}-of-{count:05}.safetensors.",
            "Let the save finish, or copy the checkpoint again from all nodes.",
        )
    pieces: dict[str, list[Tile]] = {}
    headers = folder.each(safetensors.load, (match[0] for match in files))
    for match, header in zip(files, headers, strict=True):
        url = folder.file(match[0]).url
        checkpoint.ranks[url] = max(0, int(match[1]) - 1)
        with parsing(url):
            sharding = json.loads(header.metadata["DCP_SHARDING_INFO"]) if header.tensors else {}
            for name, stored in header.tensors.items():
                start = as_shape(sharding[name]["saved_offsets"])
                pieces.setdefault(name, []).append((start, stored))
                if not len(start) == len(stored.shape) == len(pieces[name][0][0]):
                    raise ValueError(f"the offsets of {name} do not fit its dims")
    for name, tiles in pieces.items():
        # The files record no whole shape, so the tensor ends where its furthest piece ends.
        stops = (Box(start, node.shape).stop for start, node in tiles)
        with concerning(f"Tensor {name}"):
            checkpoint.tensors[name] = assemble(tuple(map(max, zip(*stops, strict=True))), tiles)
    return checkpoint


SOURCE = Source(NAME, has_file(_FILE), describe, inner_folders=re.compile("sharded"))
