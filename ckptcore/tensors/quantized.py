"""A matrix in fp8, and its scales: two nodes that share one pass over the weights.

Both nodes work in strips of whole rows. The reader keeps each strip's maxima, so scales that are
read after their weight need no IO. In any other order the scales are the same, but slower.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptcore.tensors import floats, fp8, kernels
from ckptcore.tensors.boxes import Box, Shape, blocks_of
from ckptcore.tensors.dtypes import E4M3, F32
from ckptcore.tensors.node import Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, scratch

_STRIP = fp8.BLOCK  # rows


@immutable
class _OfWeight(Node):
    weight: Node
    scheme: fp8.Scheme

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.weight,)

    @property
    def _block(self) -> Shape:
        return fp8.block_of(self.scheme, self.weight.shape)

    def _bands(self, top: int, bottom: int, slab: int) -> Iterator[Box]:
        """Cover rows with runs of whole strips, each as long as fits a slab."""
        height, width = self.weight.shape
        step = max(1, slab // (_STRIP * width * self.weight.dtype.size)) * _STRIP
        stop = min(height, -(-bottom // _STRIP) * _STRIP)
        for first in range(top - top % _STRIP, stop, step):
            yield Box((first, 0), (min(step, stop - first), width))

    def _known_maxima(self, band: Box, reader: Reader) -> Array | None:
        known = reader.maxima.get((self.weight, self.scheme), {})
        tops = range(band.start[0], band.stop[0], _STRIP)
        if not all(top in known for top in tops):
            return None
        return np.concatenate([known[top] for top in tops])

    def _find_maxima(self, band: Box, raw: Array, reader: Reader) -> Array:
        """Read a band into `raw`, and return the largest magnitudes of its blocks."""
        self.weight.read(band, raw, reader)
        maxima = kernels.find_maxima(band, self._block, raw, self.weight.dtype)
        known, rows = reader.maxima.setdefault((self.weight, self.scheme), {}), self._block[0]
        for top in range(0, band.shape[0], _STRIP):
            known[band.start[0] + top] = maxima[top // rows : (top + _STRIP) // rows]
        return maxima

    def _fields(self) -> tuple[Any, ...]:
        return self.weight.encode(), self.scheme

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        return decode(fields[0]), fields[1]


@immutable
class Quantized(_OfWeight):
    """The fp8 codes of `weight`. The reader adds up the rounding error."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        for band in self._bands(box.start[0], box.stop[0], reader.slab):
            part = band.overlap(box)
            assert part
            with scratch(band.shape, self.weight.dtype.carrier) as raw:
                wanted = raw[part.seen_from(band.start).slices]
                if (maxima := self._known_maxima(band, reader)) is None:
                    maxima = self._find_maxima(band, raw, reader)
                else:
                    self.weight.read(part, wanted, reader)
                own = maxima[blocks_of(part.seen_from(band.start), self._block).slices]
                codes, dtype = out[part.seen_from(box.start).slices], self.weight.dtype
                squares = fp8.quantize(part, self._block, wanted, dtype, self.scheme, own, codes)
            reader.add_squares(squares)

    def extents(self, box: Box) -> Iterator[Extent]:
        for strip in self._bands(box.start[0], box.stop[0], slab=0):
            yield from self.weight.extents(strip)


@immutable
class Scales(_OfWeight):
    """The scales of the fp8 codes of `weight`: one number per block, or per row."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        dtype, rows = self.weight.dtype, self._block[0]
        for band in self._bands(box.start[0] * rows, box.stop[0] * rows, reader.slab):
            if (maxima := self._known_maxima(band, reader)) is None:
                with scratch(band.shape, dtype.carrier) as raw:
                    maxima = self._find_maxima(band, raw, reader)
            own = blocks_of(band, self._block)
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
