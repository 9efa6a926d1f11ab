"""For `--verify source`: `dcp.load`, with metadata that was unpickled safely."""

import io
import json
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import FileSystemReader, _StorageInfo
from torch.distributed.checkpoint.state_dict_loader import load

from ckptcore.formats import torch_loading
from ckptcore.formats.torch_loading import Fetchers, Unpickler, numbered
from ckptcore.tensors.boxes import Box


class _Reader(FileSystemReader):
    """A reader that is handed its metadata, since torch would unpickle it without restriction."""

    def __init__(self, folder: Path, metadata: meta.Metadata) -> None:
        super().__init__(folder)
        self._metadata = metadata

    def read_metadata(self, *_: Any, **__: Any) -> meta.Metadata:
        return self._metadata


def tensors(folder: Path, files: list[Path]) -> Fetchers:
    whole = folder / ".metadata"
    paths = [whole] if whole.exists() else numbered(folder, "__*.metadata")
    described: dict[str, meta.TensorStorageMetadata] = {}
    places: dict[str, dict[meta.MetadataIndex, _StorageInfo]] = {}
    for path in reversed(paths):  # of replicas, the first rank's is entered last
        with path.open("rb") as file:
            saved = Unpickler(file).load()
        for index, info in saved.field("storage_data").items():
            name = index.field("fqn")
            place = _StorageInfo(*map(info.field, ("relative_path", "offset", "length")))
            place.transform_descriptors = info.field("transform_descriptors")
            places.setdefault(name, {})[meta.MetadataIndex(name, index.field("offset"))] = place
        for name, item in saved.field("state_dict_metadata").items():
            if type(item).__name__ == "TensorStorageMetadata":
                _add_chunks(described, name, item)
    return {n: partial(_load, folder, n, item, places.get(n, {})) for n, item in described.items()}


def _add_chunks(described: dict[str, meta.TensorStorageMetadata], name: str, item: Any) -> None:
    state = item.field("properties").state
    properties = meta.TensorProperties(state["dtype"] if isinstance(state, dict) else state[0])
    blank = meta.TensorStorageMetadata(properties, torch.Size(item.field("size")), [])
    chunks = described.setdefault(name, blank).chunks
    for chunk in item.field("chunks"):
        if 0 not in chunk.field("sizes"):
            offsets, sizes = (torch.Size(chunk.field(key)) for key in ("offsets", "sizes"))
            chunks.append(meta.ChunkStorageMetadata(offsets, sizes))


def _load(
    folder: Path,
    name: str,
    item: meta.TensorStorageMetadata,
    places: dict[meta.MetadataIndex, _StorageInfo],
) -> torch.Tensor:
    tensor = torch.empty(item.size, dtype=item.properties.dtype)
    if not item.chunks:
        return tensor
    first = places[meta.MetadataIndex(name, item.chunks[0].offsets)]
    is_raw = first.length == item.chunks[0].sizes.numel() * tensor.element_size()
    # torch cannot read its own safetensors variant, and needs torchao for torchao's tensors.
    is_plain = not first.transform_descriptors
    if is_plain and (is_raw or b"torchao." in _item(folder, first, 512)):
        for chunk in item.chunks:
            place = places[meta.MetadataIndex(name, chunk.offsets)]
            tensor[Box(tuple(chunk.offsets), tuple(chunk.sizes)).slices] = (
                _from_blob(folder / place.relative_path, place.offset, name)
                if is_raw
                else torch_loading.load(io.BytesIO(_item(folder, place, place.length)))
            )
        return tensor
    reader = _Reader(folder, meta.Metadata({name: item}, storage_data=places))
    with warnings.catch_warnings(action="ignore"):
        load({name: tensor}, storage_reader=reader, no_dist=True)
    return tensor


def _item(folder: Path, place: _StorageInfo, size: int) -> bytes:
    with (folder / place.relative_path).open("rb") as file:
        file.seek(place.offset)
        return file.read(size)


def _from_blob(path: Path, offset: int, name: str) -> torch.Tensor:
    """The official library cannot start at an offset, so it is given this one tensor's bytes."""
    with path.open("rb") as file:
        file.seek(offset)
        info = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, stop = info["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        header = json.dumps({name: {**info, "data_offsets": [0, stop - start]}}).encode()
        data = len(header).to_bytes(8, "little") + header + file.read(stop - start)
    return safetensors.torch.load(data)[name]
