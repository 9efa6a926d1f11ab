"""Cuts a file into slabs: the stretches that one thread fills and writes at a time. No IO."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ckptcore.containers.layout import Section, SmallTensors
from ckptcore.containers.manifest import BLOCK
from ckptcore.tensors.scratch import Array

Span = tuple[str, str, int, int]  # a tensor's name and dtype, and a start and size in a slab
Look = Callable[[Array, Sequence[Span]], None]  # sees the bytes of a slab, and its tensors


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
    """Cut `sections` at blocks and frames into slabs of `size` to `size + BLOCK` bytes.

    The last slab may be smaller.
    """
    number = offset = filled = 0
    segments: list[Segment] = []
    for section in sections:
        start, total = 0, section.nbytes
        while True:
            stop = min(total, _next_cut(section, start + size - filled))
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


def _next_cut(section: Section, least: int) -> int:
    if isinstance(section, SmallTensors):
        return section.bounds[bisect_left(section.bounds, min(least, section.nbytes))]
    return -(-least // BLOCK) * BLOCK
