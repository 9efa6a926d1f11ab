"""The per-rank safetensors files of `HuggingFaceStorageWriter`, before consolidation."""

import json
import re

from ckptcore.boxes import Box, as_shape
from ckptcore.checkpoint import Checkpoint
from ckptcore.containers import safetensors
from ckptcore.errors import IncompleteError, concerning, parsing
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import assemble
from ckptcore.tensors.views import Tile

NAME = "hf-ranks"

_FILE = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")


def detect(names: list[str]) -> bool:
    return any(_FILE.fullmatch(name) for name in names)


def describe(folder: Folder) -> Checkpoint:
    checkpoint, files = Checkpoint(NAME, folder.url), folder.matches(_FILE)
    groups = {int(match[2]) for match in files}
    # The writer numbers its groups as its caller does, from 0 or 1; the last is always there.
    if len({match[3] for match in files}) > 1 or max(groups) != int(files[0][3]):
        raise IncompleteError(
            f"{folder.url} lacks the files *-model-{files[0][3]}-of-{files[0][3]}.safetensors, "
            "or mixes the files of two saves."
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
    for name, tiles in pieces.items():
        # No shape is recorded, so it is that of the furthest piece.
        stops = (Box(start, node.shape).stop for start, node in tiles)
        with concerning(f"Tensor {name}"):
            checkpoint.tensors[name] = assemble(tuple(map(max, zip(*stops, strict=True))), tiles)
    checkpoint.notes.append("This format has no rank count: only a config reveals a lost last rank")
    return checkpoint
