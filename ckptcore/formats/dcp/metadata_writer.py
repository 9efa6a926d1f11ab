"""Writes DCP's `.metadata`.

Nearly all of it describes chunks. Records would be too slow for those, so they are written straight
as the opcodes that `pickling.py` would give.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from ckptcore.containers.pickle import pickling
from ckptcore.containers.pickle.pickling import Names, Opcodes, integer
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.containers.torchzip import torch_size
from ckptcore.formats.dcp.data_files import Cut, Place, Places
from ckptcore.formats.dcp.metadata import ZSTD
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.node import Node

_MODULE = "torch.distributed.checkpoint.metadata"
_SIZE = Global("torch", "Size")
_CHUNK, _INDEX = Global(_MODULE, "ChunkStorageMetadata"), Global(_MODULE, "MetadataIndex")
_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_NEW, _END = b"(t\x81}(", b"ub"  # before and after an object's fields
_START, _SHAPE = attrgetter("start"), attrgetter("shape")
_Column = bytes | Iterable[bytes]
_integer = lru_cache(2**16)(integer)


class MetadataWriter:
    def __init__(self, files: list[str]) -> None:
        self._files = files
        self._described: dict[str, Record] = {}
        self._values: list[tuple[str, Place, bool]] = []
        self._tensors: list[tuple[str, Cut, Places]] = []

    def add_value(self, name: str, place: Place, is_zstd: bool) -> None:
        self._described[name] = _instance("BytesStorageMetadata", None)
        self._values.append((name, place, is_zstd))

    def add_tensor(self, name: str, node: Node, cut: Cut, places: Places) -> None:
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
            yield _index(name, names) + b"N" + _END
            yield _rows(*self._infos([place.rank], [place.offset], [place.length], names))
            if is_zstd:
                yield names["transform_descriptors"] + b"](" + names[ZSTD] + b"e"
            yield _END
        for name, cut, (ranks, offsets) in self._tensors:
            for part in _first_and_rest(cut):
                yield _rows(
                    _index(name, names),
                    map(_integer, range(len(cut.boxes))[part]),
                    names["offset"] + names[_SIZE],
                    map(_arguments, map(_START, cut.boxes[part])),
                    _END,
                    *self._infos(ranks[part], offsets[part], cut.lengths[part], names),
                    _END,
                )
        yield b"u"

    def _infos(
        self, ranks: list[int], offsets: list[int], lengths: list[int], names: Names
    ) -> list[_Column]:
        """The columns of some `_StorageInfo`s, without their ends."""
        return [
            names[_INFO] + _NEW + names["relative_path"],
            [names[self._files[rank]] for rank in ranks],
            names["offset"],
            map(_integer, offsets),
            names["length"],
            map(_integer, lengths),
        ]


def _first_and_rest(cut: Cut) -> list[slice]:
    """Split a cut into its first chunk and the rest.

    The first use of a name also defines the name, so only the rest can share their opcodes.
    """
    return [slice(1), slice(1, None)][: len(cut.boxes)]


def _rows(*columns: _Column) -> bytes:
    """Join the columns row by row. Plain bytes are the same in every row."""
    rows = zip(*(repeat(c) if isinstance(c, bytes) else c for c in columns), strict=False)
    return b"".join(chain.from_iterable(rows))


def _index(name: str, names: Names) -> bytes:
    """A `MetadataIndex`, up to the value of its `index`."""
    return b"".join((names[_INDEX], _NEW, names["fqn"], names[name], names["index"]))


def _chunk_list(cut: Cut, names: Names) -> Iterator[bytes]:
    yield b"]("
    for part in _first_and_rest(cut):
        yield _rows(
            names[_CHUNK] + _NEW + names["offsets"] + names[_SIZE],
            map(_arguments, map(_START, cut.boxes[part])),
            names["sizes"] + names[_SIZE],
            map(_arguments, map(_SHAPE, cut.boxes[part])),
            _END,
        )
    yield b"e"


@lru_cache(2**16)
def _arguments(shape: Shape) -> bytes:
    return b"((" + b"".join(map(integer, shape)) + b"ttR"


def _instance(name: str, state: Any) -> Record:
    return Record(Global(_MODULE, name), state=state, called=False)
