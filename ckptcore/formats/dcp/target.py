"""Writes a PyTorch Distributed Checkpoint for any number of ranks, as `dcp.save` would."""

from collections.abc import Mapping
from dataclasses import replace

from ckptcore.containers.dcp_item import ArchivedValue
from ckptcore.containers.layout import FileLayout, RawBytes, Role
from ckptcore.errors import concerning
from ckptcore.formats.dcp.data_files import Cut, DataFiles
from ckptcore.formats.dcp.metadata_writer import MetadataWriter
from ckptcore.formats.export import Export
from ckptcore.formats.placement import place
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.job.sharding import ChunkSpec, Shard
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.dtypes import DType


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
    files = DataFiles(ranks)
    metadata = MetadataWriter(files.names)
    for name, value in export.values.items():
        with concerning(f"The value {name}"):
            is_zstd = isinstance(value, ArchivedValue) and value.zstd
            metadata.add_value(name, files.add_value(name, value), is_zstd)
    cuts: dict[tuple[DType, int], Cut] = {}  # tensors that are cut alike share their list of shards
    for name, node in export.tensors.items():
        if (cut := cuts.get(key := (node.dtype, id(shards[name])))) is None:
            cut = cuts[key] = Cut(node.dtype, shards[name])
        metadata.add_tensor(name, node, cut, files.add_tensor(name, node, cut))
    layouts = files.finish()
    pickle = metadata.finish({name: export.path(name) for name in export.names})
    return [*layouts, FileLayout(".metadata", Role.MARKER, [RawBytes(pickle)])]


TARGET = Target(lay_out)
