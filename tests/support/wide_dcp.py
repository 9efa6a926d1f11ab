"""DCP checkpoints of more ranks than can be live here, made of torch's own classes."""

import io
import itertools
import pickle

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo


def tiles(tensor, parts):
    """Cut each dim into its number of `parts`. Yields each tile with its start."""
    edges = [range(0, size, -(-size // n)) for size, n in zip(tensor.shape, parts, strict=True)]
    for start in itertools.product(*edges):
        index = tuple(slice(at, at + each.step) for at, each in zip(start, edges, strict=True))
        yield start, tensor[index].clone(memory_format=torch.contiguous_format)


def save_tiles(state, folder):
    """`state` has pairs of a name and a tensor's tiles. Tile N goes into the file of rank N."""
    folder.mkdir(exist_ok=True)
    described, places = {}, {}
    for name, pieces in state:
        chunks = []
        for rank, (start, tile) in enumerate(pieces):
            torch.save(tile, archive := io.BytesIO())
            with (folder / (file := f"__{rank}_0.distcp")).open("ab") as data:
                place = _StorageInfo(file, data.tell(), data.write(archive.getbuffer()))
            places[meta.MetadataIndex(name, start, rank)] = place
            chunks.append(meta.ChunkStorageMetadata(torch.Size(start), tile.shape))
        size = torch.Size(at + n for at, n in zip(start, tile.shape, strict=True))
        described[name] = meta.TensorStorageMetadata(
            meta.TensorProperties(tile.dtype), size, chunks
        )
    paths = {name: (name,) for name in described}
    (folder / ".metadata").write_bytes(pickle.dumps(meta.Metadata(described, paths, places)))
    return folder
