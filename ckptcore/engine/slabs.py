"""Cuts a file into slabs: the stretches that one thread fills and writes at a time. No IO."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptcore.containers.layout import Section
from ckptcore.util.sizes import MiB

# Tensors are hashed in blocks of this size, so that a hash does not depend on who wrote what.
# The block size is part of the manifest's format.
BLOCK = MiB


class Segment(NamedTuple):
    """Bytes `start` to `stop` of a section, which go to `position` in the slab."""

    section: Section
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


def cut_slabs(sections: Iterable[Section], size: int) -> Iterator[Slab]:
    """Cut `sections` at block boundaries into slabs of `size` to `size + BLOCK` bytes.

    The last slab may be smaller.
    """
    number = offset = filled = 0
    segments: list[Segment] = []
    for section in sections:
        start, total = 0, section.nbytes
        while True:
            stop = min(total, start + -(-(size - filled) // BLOCK) * BLOCK)
            segments.append(Segment(section, start, stop, filled))
            filled += stop - start
            if filled >= size:
                yield Slab(number, offset, filled, segments)
                number, offset, filled, segments = number + 1, offset + filled, 0, []
            if stop == total:
                break
            start = stop
    if segments:
        yield Slab(number, offset, filled, segments)
