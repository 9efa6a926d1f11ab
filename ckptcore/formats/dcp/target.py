"""Writes a PyTorch Distributed Checkpoint for any number of ranks, as `dcp.save` would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptcore.containers import torchzip
from ckptcore.containers.dcp_item import ArchivedValue
from ckptcore.containers.layout import FileLayout, RawBytes, Role, Section, TensorBytes
from ckptcore.containers.pickle import pickling
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.containers.torchzip import torch_size
from ckptcore.errors import concerning
from ckptcore.formats.export import Export
from ckptcore.formats.placement import place
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.job.sharding import ChunkSpec, Shard
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.boxes import Box, Region, Shape, range_boxes
from ckptcore.tensors.node import Node

_METADATA = "torch.distributed.checkpoint.metadata"


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    rows = ChunkSpec(dim=0)  # FSDP's cut
    ranks, shards = place(export, options, inputs, natural=lambda name: rows)
    if not export.subfolders:
        return lay_out_folder(export, ranks, shards)
    layouts = []
    for folder in dict.fromkeys(export.subfolders.values()):
        names = export.names
        own = export.renamed({n: n for n in names if export.subfolder_of(n) == folder})
        inside = lay_out_folder(own, ranks, shards) if own.tensors or own.values else []
        layouts += [replace(file, name=f"{folder}/{file.name}") for file in inside]
    return layouts


def lay_out_folder(
    export: Export, ranks: int, shards: Mapping[str, list[Shard]]
) -> list[FileLayout]:
    files = _Files(ranks)
    described: dict[str, Record] = {}
    for name, value in export.values.items():
        with concerning(f"The value {name}"):
            files.add_value(name, value)
        described[name] = _instance("BytesStorageMetadata", None)
    for name, node in export.tensors.items():
        boxes: list[Box] = []
        for box, holders in _chunks(shards[name]).items():
            files.add_chunk(name, node.crop(box), box, len(boxes), holders)
            boxes.append(box)
        described[name] = _tensor_metadata(node, boxes)
    metadata = {
        "state_dict_metadata": described,
        "planner_data": {name: export.path(name) for name in described},
        "storage_data": files.places,
        "storage_meta": None,
        "version": "1.0.0",
    }
    pickle = RawBytes(pickling.dumps(_instance("Metadata", metadata), is_tree=True))
    return [*files.layouts, FileLayout(".metadata", Role.MARKER, [pickle])]


class _Files:
    def __init__(self, ranks: int) -> None:
        self.layouts = [FileLayout(f"__{rank}_0.distcp", Role.WEIGHTS, []) for rank in range(ranks)]
        self.places: dict[Record, Record] = {}
        self._sizes = [0] * ranks

    def add_value(self, name: str, value: Any) -> None:
        index = {"fqn": name, "index": None}
        if not isinstance(value, ArchivedValue):
            self._add(0, index, torchzip.save(value))
            return
        value.check()
        extra = {"transform_descriptors": ["stream.zstd/1"]} if value.zstd else {}
        self._add(0, index, [TensorBytes.copy(name, value.extent)], **extra)

    def add_chunk(self, name: str, node: Node, box: Box, number: int, holders: list[int]) -> None:
        """Store the chunk once, in the file of the holder that has the least to write so far."""
        index = {"fqn": name, "index": number, "offset": torch_size(box.start)}
        sections = torchzip.save_tensor(TensorBytes(name, node, Region(box)))
        self._add(min(holders, key=self._sizes.__getitem__), index, sections)

    def _add(self, rank: int, index: dict[str, Any], sections: list[Section], **extra: Any) -> None:
        file, length = self.layouts[rank], sum(section.nbytes for section in sections)
        info = {"relative_path": file.name, "offset": self._sizes[rank], "length": length, **extra}
        module = "torch.distributed.checkpoint.filesystem"
        self.places[_instance("MetadataIndex", index)] = _instance("_StorageInfo", info, module)
        file.sections.extend(sections)
        self._sizes[rank] += length


def _chunks(shards: list[Shard]) -> dict[Box, list[int]]:
    """Each box to store, and the ranks that hold it."""
    holders: dict[Box, list[int]] = {}
    for shard in shards:
        for box in _boxes(shard.region):
            holders.setdefault(box, []).append(shard.rank)
    # DCP identifies a chunk by its offset, so an empty chunk at a taken offset is left out.
    first: dict[Shape, Box] = {}
    for box in sorted(holders, key=lambda box: not box.numel):
        first.setdefault(box.start, box)
    return {box: ranks for box, ranks in holders.items() if first[box.start] == box}


def _boxes(region: Region) -> Iterator[Box]:
    """DCP has only boxes, so a flat piece becomes the few boxes that make it up."""
    if region.flat is None or not region.box.numel:
        yield region.box
    else:
        yield from (b.moved(region.box.start) for b in range_boxes(region.box.shape, *region.flat))


def _tensor_metadata(node: Node, boxes: list[Box]) -> Record:
    layout = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Record(Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Global("torch", node.dtype.name), layout, False, contiguous, False)
    chunks = [{"offsets": torch_size(b.start), "sizes": torch_size(b.shape)} for b in boxes]
    fields = {
        "properties": _instance("TensorProperties", properties),
        "size": torch_size(node.shape),
        "chunks": [_instance("ChunkStorageMetadata", chunk) for chunk in chunks],
    }
    return _instance("TensorStorageMetadata", fields)


def _instance(name: str, state: Any, module: str = _METADATA) -> Record:
    return Record(Global(module, name), state=state, called=False)


TARGET = Target(lay_out)
