"""Lays out the ranks' data files of a DCP checkpoint: one `torch.save` archive after another."""

from collections.abc import Iterable
from functools import cached_property
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np

from ckptcore.containers import torchzip
from ckptcore.containers.chunks import FEWEST, Chunks, as_chunks, box_table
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


class Places(NamedTuple):
    """The file and the offset of each chunk of a `Cut`."""

    ranks: list[int]
    offsets: list[int]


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
        self.is_small = list(map(SmallTensors.can_hold, self.frames))

    @cached_property
    def small_boxes(self) -> Array:
        return box_table(list(compress(self.boxes, self.is_small)))

    @cached_property
    def _heads(self) -> Array:
        return np.array([len(frame.head) for frame in self.frames])

    def small_targets(self, places: Places) -> Array:
        """Where the elements of each small chunk go."""
        targets: Array = np.array(places.ranks) * _FILE_STEP + places.offsets + self._heads
        return targets.compress(self.is_small)


# A chunk's name, start and frame, and its node unless a table of copies fills the chunk.
_SmallChunk = tuple[str, Shape, TensorFrame, Node | None]


class DataFiles:
    def __init__(self, ranks: int) -> None:
        self.names = [f"__{rank}_0.distcp" for rank in range(ranks)]
        self._sizes = [0] * ranks
        self._contents: list[list[Section | _SmallChunk]] = [[] for _ in range(ranks)]
        self._copies: list[Copies] = []

    def add_value(self, name: str, value: Any) -> Place:
        if isinstance(value, ArchivedValue):
            value.check()
            sections: list[Section] = [TensorBytes.copy(name, value.extent)]
        else:
            sections = torchzip.save(value)
        place = Place(0, self._sizes[0], sum(section.nbytes for section in sections))
        self._contents[0] += sections
        self._sizes[0] += place.length
        return place

    def add_tensor(self, name: str, node: Node, cut: Cut) -> Places:
        places, small_count = self._place(cut), sum(cut.is_small)
        table, crop = as_chunks(node) if small_count >= FEWEST else None, node.crop
        if table and _needs_too_many_copies(table, cut.small_boxes):
            # Rows are cut into columns. The writer then works the copies out, a slab at a time.
            crop, table = table.window, None
        chunks = zip(places.ranks, cut.boxes, cut.starts, cut.frames, cut.is_small, strict=True)
        for rank, box, start, frame, is_small in chunks:
            if is_small:
                self._contents[rank].append((name, start, frame, None if table else crop(box)))
            else:
                self._contents[rank] += frame.around(TensorBytes(name, crop(box), Region(box)))
        if table:
            self._copies.append(table.copies(name, cut.small_boxes, cut.small_targets(places)))
        return places

    def _place(self, cut: Cut) -> Places:
        """Store each chunk once, in the file of the holder that has the least to write so far."""
        sizes, ranks, offsets = self._sizes, [], []
        for holders, length in zip(cut.holders, cut.lengths, strict=True):
            rank = holders[0] if len(holders) == 1 else min(holders, key=sizes.__getitem__)
            ranks.append(rank)
            offsets.append(sizes[rank])
            sizes[rank] += length
        return Places(ranks, offsets)

    def finish(self) -> list[FileLayout]:
        copies, self._copies = Copies.joined(self._copies), []
        order = copies.rows["target"].argsort()
        targets = copies.rows["target"][order]

        def copies_into(start: int, size: int) -> Copies:
            first, last = targets.searchsorted((start, start + size))
            rows = copies.rows.take(order[first:last])
            rows["target"] -= start
            return copies._replace(rows=rows).trimmed()

        layouts = []
        for rank, name in enumerate(self.names):
            sections, start = _sections(self._contents[rank]), rank * _FILE_STEP
            for section in sections:
                if isinstance(section, SmallTensors) and len(targets):
                    section.copies = copies_into(start, section.nbytes)
                start += section.nbytes
            self._contents[rank].clear()
            layouts.append(FileLayout(name, Role.WEIGHTS, sections))
        return layouts


def _needs_too_many_copies(table: Chunks, boxes: Array) -> bool:
    limit = _MOST_COPIES * (len(boxes) + len(table.rows))
    return table.count_copies(boxes, most=limit + 1) > limit


def _sections(contents: list[Section | _SmallChunk]) -> list[Section]:
    """Turn each run of small chunks into one section."""
    sections: list[Section] = []
    for is_section, items in groupby(contents, lambda item: isinstance(item, Section)):
        run: list[Any] = list(items)
        sections += run if is_section else [_run_of(run)]
    return sections


def _run_of(chunks: Iterable[_SmallChunk]) -> SmallTensors:
    names, starts, frames, nodes = zip(*chunks, strict=True)
    keys = [frame[:2] for frame in frames]  # the dtype and shape decide the rest
    distinct = dict(zip(keys, frames, strict=True))
    numbers = {key: number for number, key in enumerate(distinct)}
    return SmallTensors(
        frames=tuple(distinct.values()),
        frame_numbers=[numbers[key] for key in keys],
        names=names,
        starts=starts,
        copies=Copies(),
        nodes={number: node for number, node in enumerate(nodes) if node},
    )


def _boxes(region: Region) -> list[Box]:
    """DCP has only boxes, so a flat piece becomes the few boxes that make it up."""
    if region.flat is None or not region.box.numel:
        return [region.box]
    return [box.moved(region.box.start) for box in range_boxes(region.box.shape, *region.flat)]
