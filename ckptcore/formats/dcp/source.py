"""Reads a PyTorch Distributed Checkpoint, whose `.metadata` says where each chunk is stored."""

import posixpath
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import prod
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.nesting import flat_name
from ckptcore.containers import safetensors, torch_objects
from ckptcore.containers.dcp_item import Archived, ArchivedValue
from ckptcore.containers.pickle.records import Fields, Record
from ckptcore.errors import IncompleteError, SourceError, concerning, expect, parsing
from ckptcore.formats.dcp import metadata as dcp_metadata
from ckptcore.formats.dcp.metadata import ZSTD, is_optimizer_slot
from ckptcore.formats.dcp.mixed_saves import refuse_mixed_saves
from ckptcore.formats.dcp.tables import Tables
from ckptcore.formats.olmo_core import settings as olmo_core_settings
from ckptcore.formats.olmo_core import step_folder as olmo_core_step
from ckptcore.formats.source import Source, has_file
from ckptcore.formats.torchtitan.settings import TorchtitanRun, is_torchtitan_run
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import assemble
from ckptcore.tensors.boxes import Shape, as_shape
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.deferred import Deferred
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Fill, Node
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.views import Tile
from ckptcore.util.gc_pause import without_gc
from ckptcore.util.sizes import MiB

NAME = "dcp"
MAX_CHUNKS = (
    64_000_000  # counting only those that are used: 16,384 ranks with four thousand tensors each
)

_DATA = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")
_RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")
_SMALL = 4 * MiB  # metadata up to this size is read in one pass


def describe(folder: Folder) -> Checkpoint:
    """If the metadata is large, the optimizer's part is read only when a tensor of it is used."""
    entries = [folder.file(name) for name in _metadata_files(folder)]
    lock = threading.Lock()

    def scan_without(is_unwanted: Callable[[Any], bool] | None) -> _Scan:
        scan = _Scan(folder, Checkpoint(folder.url, format=NAME), is_unwanted, look_up)
        for entry in entries:
            with parsing(entry.url):
                scan.add(dcp_metadata.load(entry, is_unwanted), is_whole=len(entries) == 1)
        return scan

    @cache
    def optimizer_slots() -> dict[str, Node]:
        with without_gc():
            return scan_without(lambda name: not is_optimizer_slot(name)).finish().tensors

    def look_up(name: str) -> Node:
        with lock:
            return optimizer_slots()[name]

    is_large = sum(entry.size for entry in entries) > _SMALL
    scan = scan_without(is_optimizer_slot if is_large else None)
    checkpoint = scan.finish()
    for match in folder.matches(_DATA) if is_large else ():  # a file may hold only slots
        checkpoint.ranks[folder.file(match[0]).url] = int(match[1])
    files = [entry for entry in folder.entries.values() if entry.url in checkpoint.ranks]
    metadata = folder.entries.get(".metadata")
    refuse_mixed_saves(files, metadata, scan.counters, scan.saved_at, checkpoint.report)
    if is_torchtitan_run(checkpoint):
        checkpoint.settings = TorchtitanRun()
    return checkpoint


def _metadata_files(folder: Folder) -> list[str]:
    if ".metadata" in folder.names:
        return [".metadata"]
    by_rank = {int(match[1]): match[0] for match in folder.matches(_RANK_METADATA)}
    if not by_rank:
        raise IncompleteError(
            f"{folder.url} has no .metadata, which is written last: the save has not finished, "
            "or the copy left hidden files out.",
            "Let the save finish, or copy the folder again with its hidden files.",
        )
    writers = [int(match[1]) for match in folder.matches(_DATA)]
    folder.require_ranks(by_rank, max(*by_rank, *writers, 0) + 1, "__{}.metadata")
    return [by_rank[rank] for rank in sorted(by_rank)]


@dataclass
class _Tensor:
    dtype: DType
    shape: Shape
    pieces: list[Tile] = field(default_factory=list)


class _Scan:
    """Gathers the metadata of one save, which is one file or one per rank.

    Attributes:
        counters: The optimizer's step counters, by their file's URL and then by name.
        saved_at: The path that the trainer saved to, if the metadata records it.
    """

    def __init__(
        self,
        folder: Folder,
        checkpoint: Checkpoint,
        is_unwanted: Callable[[Any], bool] | None,
        look_up: Callable[[str], Node],
    ) -> None:
        self._folder, self._checkpoint, self._look_up = folder, checkpoint, look_up
        self._is_unwanted = is_unwanted or (lambda name: False)
        self._tensors: dict[str, _Tensor] = {}
        self.counters: dict[str, dict[str, Node]] = {}
        self.saved_at = ""
        self._chunks = 0
        self._file = cache(self._open)
        self._blob_header = cache(safetensors.load)

    def add(self, metadata: dict[str, Any], is_whole: bool) -> None:
        places = expect(metadata["storage_data"], dict)
        tables = Tables(places, self._file) if is_whole else None
        items = metadata["state_dict_metadata"]
        wanted = (item for name, item in items.items() if not self._is_unwanted(name))
        self._chunks += sum(len(item.fields.get("chunks", ())) for item in wanted)
        if self._chunks > MAX_CHUNKS:
            raise SourceError(f"{self._folder.url} is past the limit of {MAX_CHUNKS:,} chunks.")
        for name in list(items):
            item = items.pop(name)  # freed as we go
            with concerning(f"Tensor {name}"):
                if item.kind == "BytesStorageMetadata":
                    self._add_value(expect(name, str), places)
                else:
                    self._add_tensor(expect(name, str), item.fields, places, tables)
        if isinstance(about := metadata.get("storage_meta"), Record):
            self.saved_at = _path_text(about.fields.get("checkpoint_id"))
        if isinstance(paths := metadata.get("planner_data"), dict):
            for name, path in paths.items():
                if _is_key_path(path) and flat_name(path) == name:
                    self._checkpoint.paths[name] = path

    def finish(self) -> Checkpoint:
        for name in list(self._tensors):
            tensor = self._tensors.pop(name)
            with concerning(f"Tensor {name} in {self._folder.url}"):
                if 0 in tensor.shape:
                    node: Node = Fill(tensor.dtype, tensor.shape)
                elif self._is_unwanted(name):
                    node = Deferred(tensor.dtype, tensor.shape, name, self._look_up)
                else:
                    node = assemble(tensor.shape, tensor.pieces)
            self._checkpoint.tensors[name] = node
        return self._checkpoint

    def _add_value(self, name: str, places: dict[Any, Any]) -> None:
        if (name, None) not in places:
            raise SourceError("the metadata does not say where it is stored.")
        entry, offset, length, zstd = self._place(places[name, None])
        value = ArchivedValue(Blob(entry.url, offset, length), zstd)
        self._checkpoint.values.setdefault(name, value)

    def _add_tensor(
        self, name: str, fields: dict[str, Any], places: dict[Any, Any], tables: Tables | None
    ) -> None:
        state = fields["properties"].state
        dtype = torch_objects.dtype_of(state["dtype"] if isinstance(state, dict) else state[0])
        tensor = self._tensors.setdefault(name, _Tensor(dtype, as_shape(fields["size"])))
        if (tensor.dtype, tensor.shape) != (dtype, fields["size"]):
            raise SourceError("the ranks' metadata disagree on its shape or dtype.")
        if self._is_unwanted(name):
            return
        if not set(map(type, chunks := tuple(fields["chunks"]))) <= {Fields}:
            raise TypeError("a chunk is no ChunkStorageMetadata")
        if tables and (table := tables.describe(name, dtype, tensor.shape, chunks)):
            tensor.pieces.append(((0,) * len(tensor.shape), table))
            return
        for start, shape, numel in _boxes(chunks):
            if (place := places.get((name, start))) is None:
                raise SourceError(f"the metadata does not say where its chunk {list(start)} is.")
            entry, offset, length, zstd = self._place(place)
            if zstd or length != numel * dtype.size:
                piece: Node = Archived(dtype, shape, entry.url, offset, length, zstd)
            else:
                piece = self._bare_piece(name, dtype, shape, entry, offset)
            tensor.pieces.append((start, piece))
            if not tensor.shape and dcp_metadata.is_step_counter(name):
                self.counters.setdefault(entry.url, {})[name] = piece

    def _bare_piece(self, name: str, dtype: DType, shape: Shape, entry: Entry, offset: int) -> Node:
        """A chunk with no room for a zip around it, which is the only sign of safetensors."""
        stored: Stored | None = self._blob_header(entry, offset).tensors.get(name)
        if stored is None or (stored.dtype, stored.shape) != (dtype, shape):
            raise SourceError(f"{entry.url} does not hold it as the metadata says.")
        return stored

    def _place(self, place: tuple[Any, ...]) -> tuple[Entry, int, int, bool]:
        name, offset, length, transforms = place
        entry = self._file(expect(name, str))
        if transforms and list(transforms) != [ZSTD]:
            raise SourceError(f"it was saved through {transforms}; only {ZSTD} is supported.")
        if type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
            raise ValueError("its offset and length must be whole numbers from 0")
        if offset + length > entry.size:
            raise IncompleteError(
                f"{entry.url} is cut short: it has {entry.size} bytes of at least "
                f"{offset + length}.",
                "Let the save finish, or copy the file again.",
            )
        return entry, offset, length, bool(transforms)

    def _open(self, name: str) -> Entry:
        entry = self._folder.file(name)
        if match := _DATA.fullmatch(name):
            self._checkpoint.ranks[entry.url] = int(match[1])
        return entry


@lru_cache(32)  # a model's layers are all cut alike
def _boxes(chunks: tuple[Fields, ...]) -> list[tuple[Shape, Shape, int]]:
    """The start, shape and size of the chunks that are not empty."""
    boxes = ((as_shape(start), as_shape(shape)) for start, shape in chunks)
    return [(start, shape, prod(shape)) for start, shape in boxes if 0 not in shape]


def _path_text(path: Any) -> str:
    """A string, or the record of a pickled `pathlib.Path`, as text."""
    parts = path.args if isinstance(path, Record) else (path,)
    return posixpath.join("", *(part for part in parts if isinstance(part, str)))


def _is_key_path(path: Any) -> bool:
    return isinstance(path, tuple) and bool(path) and all(type(key) in (str, int) for key in path)


SOURCE = Source(
    NAME,
    has_file(re.compile(rf"\.metadata|.*\.distcp|{_RANK_METADATA.pattern}")),
    describe,
    weight_files=re.compile(r".*\.distcp"),
    # Accelerate's folder, and OLMo-core's.
    inner_folders=re.compile(rf"pytorch_model_fsdp(_[0-9]+)?|{olmo_core_step.WEIGHTS}"),
    holds_no_model=olmo_core_step.is_train_state,
    find_settings=olmo_core_settings.find_settings,
)
