"""Writes DCP's `.metadata`.

Nearly all of it describes chunks. Records would be too slow for those, so they are written straight
as the opcodes that `pickling.py` would give.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

from ckptcore.containers.pickle import pickling
from ckptcore.containers.pickle.pickling import Names, Opcodes, integer
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.containers.torchzip import torch_size
from ckptcore.formats.dcp.data_files import Cut, Place
from ckptcore.formats.dcp.metadata import ZSTD
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.node import Node

_MODULE = "torch.distributed.checkpoint.metadata"
_SIZE = Global("torch", "Size")
_CHUNK, _INDEX = Global(_MODULE, "ChunkStorageMetadata"), Global(_MODULE, "MetadataIndex")
_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_NEW, _END = b"(t\x81}(", b"ub"  # before and after an object's fields


class MetadataWriter:
    def __init__(self, files: list[str]) -> None:
        self._files = files
        self._described: dict[str, Record] = {}
        self._values: list[tuple[str, Place, bool]] = []
        self._tensors: list[tuple[str, Cut, list[Place]]] = []

    def add_value(self, name: str, place: Place, is_zstd: bool) -> None:
        self._described[name] = _instance("BytesStorageMetadata", None)
        self._values.append((name, place, is_zstd))

    def add_tensor(self, name: str, node: Node, cut: Cut, places: list[Place]) -> None:
        layout = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
        contiguous = Record(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
        properties = (Global("torch", node.dtype.name), layout, False, contiguous, False)
        fields = {
            "properties": _instance("TensorProperties", properties),
            "size": torch_size(node.shape),
            "chunks": Opcodes(partial(_chunk_list, cut)),
        }
        self._described[name] = _instance("TensorStorageMetadata", fields)
        self._tensors.append((name, cut, places))

    def finish(self, paths: Mapping[str, Any]) -> bytes:
        metadata = {
            "state_dict_metadata": self._described,
            "planner_data": {name: paths[name] for name in self._described},
            "storage_data": Opcodes(self._storage_data),
            "storage_meta": None,
            "version": "1.0.0",
        }
        return pickling.dumps(_instance("Metadata", metadata), is_tree=True)

    def _storage_data(self, names: Names) -> Iterator[bytes]:
        yield b"}("
        for name, place, is_zstd in self._values:
            yield _index(name, names) + b"N" + _END + self._info(place, names)
            if is_zstd:
                yield names["transform_descriptors"] + b"](" + names[ZSTD] + b"e"
            yield _END
        for name, cut, places in self._tensors:
            for number, (box, place) in enumerate(zip(cut.boxes, places, strict=True)):
                index = _index(name, names) + integer(number) + names["offset"]
                yield index + _size(box.start, names) + _END + self._info(place, names) + _END
        yield b"u"

    def _info(self, place: Place, names: Names) -> bytes:
        """A `_StorageInfo`, without its end."""
        file = names[_INFO], _NEW, names["relative_path"], names[self._files[place.rank]]
        extent = names["offset"], integer(place.offset), names["length"], integer(place.length)
        return b"".join(file + extent)


def _index(name: str, names: Names) -> bytes:
    """A `MetadataIndex`, up to the value of its `index`."""
    return b"".join((names[_INDEX], _NEW, names["fqn"], names[name], names["index"]))


def _chunk_list(cut: Cut, names: Names) -> Iterator[bytes]:
    yield b"]("
    for start, shape in cut.boxes:
        offsets = names[_CHUNK] + _NEW + names["offsets"] + _size(start, names)
        yield offsets + names["sizes"] + _size(shape, names) + _END
    yield b"e"


def _size(shape: Shape, names: Names) -> bytes:
    return names[_SIZE] + _arguments(shape)


@lru_cache(2**16)
def _arguments(shape: Shape) -> bytes:
    return b"((" + b"".join(map(integer, shape)) + b"ttR"


def _instance(name: str, state: Any) -> Record:
    return Record(Global(_MODULE, name), state=state, called=False)
