"""The layout of an export's files. Each file is a sequence of literal bytes and tensors."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ckptcore.containers.copies import Copies
from ckptcore.containers.manifest import BLOCK
from ckptcore.tensors.boxes import Box, Region, Shape
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import U8
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import Stored, count_by_file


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


class TensorFrame(NamedTuple):
    """What a file has before and after a tensor. The tail's `crcs` are all of that tensor."""

    dtype: str
    shape: Shape
    nbytes: int  # of the tensor
    head: bytes
    tail: RawBytes

    @property
    def length(self) -> int:
        return len(self.head) + self.nbytes + self.tail.nbytes

    def around(self, tensor: TensorBytes) -> list["Section"]:
        return [RawBytes(self.head), tensor, self.tail]


@dataclass
class SmallTensors:
    """A run of small tensors, each in a frame, as columns rather than as a section for each.

    Attributes:
        frames: The distinct frames, into which `frame_numbers` point.
        starts: Where each tensor begins in the whole tensor of its name; empty for the origin.
        copies: What fills the tensors, with sorted targets that count from the run's start.
        nodes: The tensors that `copies` does not fill, by their number.
    """

    frames: tuple[TensorFrame, ...]
    frame_numbers: Sequence[int]
    names: Sequence[str]
    starts: Sequence[Shape]
    copies: Copies
    nodes: dict[int, Node]

    @staticmethod
    def can_hold(frame: TensorFrame) -> bool:
        return frame.length <= BLOCK

    @cached_property
    def bounds(self) -> list[int]:
        """Where each frame begins in the run, and where the last one ends."""
        lengths = [frame.length for frame in self.frames]
        return list(accumulate(map(lengths.__getitem__, self.frame_numbers), initial=0))

    def between(self, start: int, stop: int) -> range:
        """The numbers of the tensors between two bounds."""
        return range(bisect_left(self.bounds, start), bisect_left(self.bounds, stop))

    def offset_of(self, number: int) -> int:
        """Where a tensor's elements begin in the run."""
        return self.bounds[number] + len(self.frames[self.frame_numbers[number]].head)

    @property
    def nbytes(self) -> int:
        return self.bounds[-1]


Section = RawBytes | TensorBytes | SmallTensors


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

    def tensors(self) -> list[tuple[str, str]]:
        """The name and dtype of each tensor, or shard of a tensor, in the file's order."""
        found: list[tuple[str, str]] = []
        for section in self.sections:
            if isinstance(section, SmallTensors):
                dtypes = [section.frames[number].dtype for number in section.frame_numbers]
                found += zip(section.names, dtypes, strict=True)
            elif isinstance(section, TensorBytes) and section.region:
                found.append((section.name, section.node.dtype.name))
        return found

    def bytes_by_source(self) -> dict[str, int]:
        """Roughly how many bytes each file of the source gives: a node's pieces count as equal."""
        sizes: dict[str, int] = {}
        nodes: list[Node] = []
        for section in self.sections:
            if isinstance(section, SmallTensors):
                nodes += section.nodes.values()
                for url, size in section.copies.bytes_by_file().items():
                    sizes[url] = sizes.get(url, 0) + size
            elif isinstance(section, TensorBytes) and section.region:
                nodes.append(section.node)
        for node in nodes:
            counts = count_by_file(node)
            share = node.nbytes // max(sum(counts.values()), 1)
            for url, count in counts.items():
                sizes[url] = sizes.get(url, 0) + share * count
        return sizes
