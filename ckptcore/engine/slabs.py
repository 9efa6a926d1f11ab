"""Cuts a file into slabs: the stretches that one thread fills and writes at a time. No IO."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptcore.containers.layout import Part
from ckptcore.util.sizes import MiB

# Tensors are hashed in blocks of this size, so that a hash does not depend on who wrote what.
# It is part of the manifest's format.
BLOCK = MiB


class Segment(NamedTuple):
    """Bytes `start` to `stop` of a part, which go to `position` in the slab."""

    part: Part
    start: int
    stop: int
    position: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Slab(NamedTuple):
    number: int
    offset: int
    size: int
    segments: list[Segment]


def cut_slabs(parts: Iterable[Part], size: int) -> Iterator[Slab]:
    """All but the last have from `size` to `size + BLOCK` bytes. Parts are cut only at blocks."""
    number = offset = filled = 0
    segments: list[Segment] = []
    for part in parts:
        start, total = 0, part.nbytes
        while True:
            stop = min(total, start + -(-(size - filled) // BLOCK) * BLOCK)
            segments.append(Segment(part, start, stop, filled))
            filled += stop - start
            if filled >= size:
                yield Slab(number, offset, filled, segments)
                number, offset, filled, segments = number + 1, offset + filled, 0, []
            if stop == total:
                break
            start = stop
    if segments:
        yield Slab(number, offset, filled, segments)
