"""The layout of an export's files. Each file is a sequence of literal bytes and tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from ckptcore.tensors.boxes import Box, Region
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import U8
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import Stored


@dataclass(frozen=True, slots=True)
class RawBytes:
    """Bytes that are known in advance, except for the CRC-32s of earlier tensors.

    The writer fills in the `crcs`. Each is a position in `data`, and says how many tensors back
    its tensor lies, counted from 1.
    """

    data: bytes
    crcs: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def joined(neighbors: Iterable["RawBytes"]) -> "RawBytes":
        data = b""
        crcs: list[tuple[int, int]] = []
        for each in neighbors:
            crcs += ((len(data) + position, back) for position, back in each.crcs)
            data += each.data
        return RawBytes(data, tuple(crcs))

    @property
    def nbytes(self) -> int:
        return len(self.data)


@dataclass(frozen=True, slots=True)
class TensorBytes:
    """The row-major bytes of `node`, which is `region` of the tensor `name`.

    Without a region, the bytes are no tensor, but are copied from another file.
    """

    name: str
    node: Node
    region: Region | None

    @staticmethod
    def whole(name: str, node: Node) -> "TensorBytes":
        return TensorBytes(name, node, Region(Box.whole(node.shape)))

    @staticmethod
    def copy(name: str, blob: Blob) -> "TensorBytes":
        return TensorBytes(name, Stored.dense(U8, (blob.size,), blob), None)

    @property
    def nbytes(self) -> int:
        return self.node.nbytes


Section = RawBytes | TensorBytes


class Role(IntEnum):
    """What a file is for. Where files appear one by one, the roles appear in this order."""

    SIDE = 0
    WEIGHTS = 1
    MARKER = 2  # makes the folder loadable


@dataclass(frozen=True)
class FileLayout:
    name: str
    role: Role
    sections: list[Section]

    @property
    def nbytes(self) -> int:
        return sum(section.nbytes for section in self.sections)
