"""Writes DCP's `.metadata`.

Nearly all of it describes chunks. Those objects are written straight as the opcodes that Python's
pickler would give, which `flat_objects.py` also reads fastest.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from ckptcore.containers.pickle import pickling
from ckptcore.containers.pickle.pickling import Opcodes, integer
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
_KEYS = ("offsets", "sizes", "fqn", "index", "offset", "relative_path", "length")
_ZSTD_KEY = "transform_descriptors"
_NEW, _BUILD = b")\x81\x94}\x94(", b"ub"  # before and after an object's fields
_NONE = b"N"


class MetadataWriter:
    def __init__(self, files: list[str], names: Iterable[str]) -> None:
        constants: list[str | Global] = [_SIZE, _CHUNK, _INDEX, _INFO, *_KEYS, _ZSTD_KEY, ZSTD]
        self._declared = list(dict.fromkeys([*constants, *files, *names]))
        self._get = get = {name: pickling.fetch(at) for at, name in enumerate(self._declared)}
        start = get[_INFO] + _NEW + get["relative_path"]
        self._in_file = [start + get[file] + get["offset"] for file in files]
        self._described: dict[str, Record] = {}
        self._places: list[bytes] = []
        self._of_cut = cache(self._pickle_cut)

    def add_value(self, name: str, place: Place, zstd: bool) -> None:
        self._described[name] = _instance("BytesStorageMetadata", None)
        transforms = self._get[_ZSTD_KEY] + b"]" + self._get[ZSTD] + b"a" if zstd else b""
        self._places += self._index(name), _NONE, _BUILD, self._info(place), transforms, _BUILD

    def add_tensor(self, name: str, node: Node, cut: Cut, places: list[Place]) -> None:
        chunks, index_ends = self._of_cut(cut)
        layout = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
        contiguous = Record(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
        properties = (Global("torch", node.dtype.name), layout, False, contiguous, False)
        fields = {
            "properties": _instance("TensorProperties", properties),
            "size": torch_size(node.shape),
            "chunks": chunks,
        }
        self._described[name] = _instance("TensorStorageMetadata", fields)
        index, pairs = self._index(name), zip(index_ends, map(self._info, places), strict=True)
        self._places.append(b"".join([index + end + info + _BUILD for end, info in pairs]))

    def finish(self, paths: Mapping[str, Any]) -> bytes:
        places, self._places = Opcodes(b"".join((b"}(", *self._places, b"u"))), []
        metadata = {
            "state_dict_metadata": self._described,
            "planner_data": {name: paths[name] for name in self._described},
            "storage_data": places,
            "storage_meta": None,
            "version": "1.0.0",
        }
        return pickling.dumps(_instance("Metadata", metadata), declared=self._declared)

    def _index(self, name: str) -> bytes:
        """A `MetadataIndex`, up to the value of its `index`."""
        return self._get[_INDEX] + _NEW + self._get["fqn"] + self._get[name] + self._get["index"]

    def _info(self, place: Place) -> bytes:
        """A `_StorageInfo`, up to its end."""
        rank, offset, length = place
        return self._in_file[rank] + integer(offset) + self._get["length"] + integer(length)

    def _pickle_cut(self, cut: Cut) -> tuple[Opcodes, list[bytes]]:
        """The list of a cut's chunks, and the rest of each chunk's `MetadataIndex`."""
        get, chunks, index_ends = self._get, [], []
        for number, box in enumerate(cut.boxes):
            start, size = self._size(box.start), self._size(box.shape)
            chunks.append(
                get[_CHUNK] + _NEW + get["offsets"] + start + get["sizes"] + size + _BUILD
            )
            index_ends.append(integer(number) + get["offset"] + start + _BUILD)
        return Opcodes(b"".join((b"](", *chunks, b"e"))), index_ends

    def _size(self, shape: Shape) -> bytes:
        numbers = b"".join(map(integer, shape))
        short = 0 < len(shape) < 4
        as_tuple = numbers + bytes([0x84 + len(shape)]) if short else b"(" + numbers + b"t"
        return self._get[_SIZE] + as_tuple + b"\x94\x85\x94R\x94"


def _instance(name: str, state: Any) -> Record:
    return Record(Global(_MODULE, name), state=state, called=False)
