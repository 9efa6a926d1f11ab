"""Lays out the ranks' data files of a DCP checkpoint: one `torch.save` archive after another."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptcore.containers import torchzip
from ckptcore.containers.chunks import FEWEST, as_chunks, box_table
from ckptcore.containers.copies import Copies
from ckptcore.containers.dcp_item import ArchivedValue
from ckptcore.containers.layout import (
    FileLayout,
    Role,
    Section,
    SmallTensors,
    TensorBytes,
    TensorFrame,
)
from ckptcore.job.sharding import Shard
from ckptcore.tensors.boxes import Box, Region, Shape, range_boxes
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Node
from ckptcore.tensors.scratch import Array

# While copies are collected, a target is an offset in a file, plus the file's rank times this.
_FILE_STEP = 2**45
_MOST_COPIES = 8  # in the plan, for each chunk that is read or written


class Place(NamedTuple):
    rank: int
    offset: int
    length: int


class Cut:
    """The chunks to store of a tensor with these shards. Many tensors are cut alike."""

    def __init__(self, dtype: DType, shards: list[Shard]) -> None:
        holders: dict[Box, list[int]] = {}
        for shard in shards:
            for box in _boxes(shard.region):
                holders.setdefault(box, []).append(shard.rank)
        # DCP identifies a chunk by its offset, so an empty chunk at a taken offset is left out.
        first: dict[Shape, Box] = {}
        for box in sorted(holders, key=lambda box: not box.numel):
            first.setdefault(box.start, box)
        self.boxes = [box for box in holders if first[box.start] == box]
        self.holders = [holders[box] for box in self.boxes]
        self.frames = [torchzip.frame(dtype, box.shape) for box in self.boxes]
        self.lengths = [frame.length for frame in self.frames]
        self.starts = [box.start if any(box.start) else () for box in self.boxes]
        self.small = [n for n, frame in enumerate(self.frames) if SmallTensors.can_hold(frame)]

    @cached_property
    def small_boxes(self) -> Array:
        return box_table([self.boxes[number] for number in self.small])


@dataclass
class _File:
    size: int = 0
    sections: list[Section] = field(default_factory=list)
    runs: list[tuple[int, SmallTensors]] = field(default_factory=list)  # each with its offset

    def open_run(self) -> SmallTensors:
        if not self.sections or not isinstance(self.sections[-1], SmallTensors):
            self.runs.append((self.size, SmallTensors()))
            self.sections.append(self.runs[-1][1])
        return self.runs[-1][1]


class DataFiles:
    def __init__(self, ranks: int) -> None:
        self.names = [f"__{rank}_0.distcp" for rank in range(ranks)]
        self._files = [_File() for _ in range(ranks)]
        self._copies: list[Copies] = []

    def add_value(self, name: str, value: Any) -> Place:
        if isinstance(value, ArchivedValue):
            value.check()
            sections: list[Section] = [TensorBytes.copy(name, value.extent)]
        else:
            sections = torchzip.save(value)
        file = self._files[0]
        place = Place(0, file.size, sum(section.nbytes for section in sections))
        file.sections += sections
        file.size += place.length
        return place

    def add_tensor(self, name: str, node: Node, cut: Cut) -> list[Place]:
        """Store each chunk once, in the file of the holder that has the least to write so far."""
        table = as_chunks(node) if len(cut.small) >= FEWEST else None
        crop = node.crop
        if table and table.most_copies(cut.small_boxes) > _MOST_COPIES * (
            len(cut.small) + len(table.rows)
        ):
            # Rows are cut into columns. The writer then works the copies out, a slab at a time.
            crop, table = table.window, None
        small, files, places = set(cut.small), self._files, []
        for number, (box, holders) in enumerate(zip(cut.boxes, cut.holders, strict=True)):
            rank = holders[0] if len(holders) == 1 else min(holders, key=lambda r: files[r].size)
            file, frame = files[rank], cut.frames[number]
            if number in small:
                file.open_run().add(name, cut.starts[number], frame, None if table else crop(box))
            else:
                file.sections += frame.around(TensorBytes(name, crop(box), Region(box)))
            places.append(Place(rank, file.size, cut.lengths[number]))
            file.size += cut.lengths[number]
        if table:
            targets = [_target(places[number], cut.frames[number]) for number in cut.small]
            self._copies.append(table.copies(name, cut.small_boxes, targets))
        return places

    def finish(self) -> list[FileLayout]:
        copies, self._copies = Copies.joined(self._copies), []
        order = copies.rows["target"].argsort()
        targets = copies.rows["target"][order]
        for rank, file in enumerate(self._files):
            for offset, run in file.runs if len(targets) else ():
                start = rank * _FILE_STEP + offset
                first, last = targets.searchsorted((start, start + run.nbytes))
                rows = copies.rows.take(order[first:last])
                rows["target"] -= start
                run.copies = copies._replace(rows=rows).trimmed()
        pairs = zip(self.names, self._files, strict=True)
        return [FileLayout(name, Role.WEIGHTS, file.sections) for name, file in pairs]


def _target(place: Place, frame: TensorFrame) -> int:
    return place.rank * _FILE_STEP + place.offset + len(frame.head)


def _boxes(region: Region) -> list[Box]:
    """DCP has only boxes, so a flat piece becomes the few boxes that make it up."""
    if region.flat is None or not region.box.numel:
        return [region.box]
    return [box.moved(region.box.start) for box in range_boxes(region.box.shape, *region.flat)]
