"""A matrix in fp8, and its scales: two nodes that share one pass over the weights.

Both nodes work in strips of whole rows. The reader keeps each strip's maxima, so scales that are
read after their weight need no IO. In any other order the scales are the same, but slower.
"""

from collections.abc import Iterator
from typing import Any

from ckptcore.tensors import floats, fp8
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.dtypes import E4M3, F32
from ckptcore.tensors.node import Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, scratch


@immutable
class _OfWeight(Node):
    weight: Node
    scheme: fp8.Scheme

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.weight,)

    def _strips(self, top: int, bottom: int) -> Iterator[Box]:
        height, width = self.weight.shape
        for first in range(top - top % fp8.BLOCK, bottom, fp8.BLOCK):
            yield Box((first, 0), (min(fp8.BLOCK, height - first), width))

    def _maxima(self, strip: Box, raw: Array, reader: Reader) -> Array:
        """Read a strip into `raw`, and return the strip's largest magnitudes."""
        self.weight.read(strip, raw, reader)
        return fp8.largest(raw, self.weight.dtype, self.scheme)

    def _fields(self) -> tuple[Any, ...]:
        return self.weight.encode(), self.scheme

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        return decode(fields[0]), fields[1]


@immutable
class Quantized(_OfWeight):
    """The fp8 codes of `weight`. The reader adds up the rounding error."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        known, dtype = reader.maxima.setdefault((self.weight, self.scheme), {}), self.weight.dtype
        for strip in self._strips(box.start[0], box.stop[0]):
            part = strip.overlap(box)
            assert part
            in_strip = part.seen_from(strip.start).slices
            with scratch(strip.shape, dtype.carrier) as raw:
                if (maxima := known.get(strip.start[0])) is None:
                    maxima = known[strip.start[0]] = self._maxima(strip, raw, reader)
                else:
                    self.weight.read(part, raw[in_strip], reader)
                own = maxima if self.scheme == "block" else maxima[in_strip[0]]
                codes = out[part.seen_from(box.start).slices]
                squares = fp8.quantize(raw[in_strip], dtype, self.scheme, own, part.start[1], codes)
            reader.add_squares(squares)

    def extents(self, box: Box) -> Iterator[Extent]:
        for strip in self._strips(box.start[0], box.stop[0]):
            yield from self.weight.extents(strip)


@immutable
class Scales(_OfWeight):
    """The scales of the fp8 codes of `weight`: one number per block, or per row."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        known, dtype = reader.maxima.get((self.weight, self.scheme), {}), self.weight.dtype
        rows = fp8.BLOCK if self.scheme == "block" else 1
        for strip in self._strips(box.start[0] * rows, box.stop[0] * rows):
            if (maxima := known.get(strip.start[0])) is None:
                with scratch(strip.shape, dtype.carrier) as raw:
                    maxima = self._maxima(strip, raw, reader)
            own = Box((strip.start[0] // rows, 0), maxima.shape)
            part = own.overlap(box)
            assert part
            numbers = fp8.scales(maxima, dtype, self.scheme)[part.seen_from(own.start).slices]
            floats.narrow(numbers, self.dtype, out[part.seen_from(box.start).slices])

    def extents(self, box: Box) -> Iterator[Extent]:
        return iter(())


def quantize(weight: Node, scheme: fp8.Scheme) -> tuple[Node, Node]:
    """Make the codes and the scales. For `block`, the matrix must be a whole number of blocks."""
    height, width = weight.shape
    if scheme == "block":
        scales = Scales(F32, (height // fp8.BLOCK, width // fp8.BLOCK), weight, scheme)
    else:
        scales = Scales(weight.dtype, (height, 1), weight, scheme)
    return Quantized(E4M3, weight.shape, weight, scheme), scales
