"""The codes of a matrix and their scales: nodes that share one pass over the weights.

A strip is 128 whole rows, and a band is as many strips as fit a slab. Both nodes work in bands. The
reader keeps each strip's factors, so scales that are read soon after their codes need no IO. In any
other order the scales are the same, but slower. `outer` is always NVFP4's global scale.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from ckptcore.tensors import kernels
from ckptcore.tensors.boxes import Box, Shape, blocks_of, slab_boxes
from ckptcore.tensors.compute import cast
from ckptcore.tensors.dequantized import Scaled, TwoLevel, block_counts, read_number, read_scales
from ckptcore.tensors.dtypes import BY_NAME, E4M3, F32, U8, DType
from ckptcore.tensors.encoding import LARGEST, REACH, Encoding, global_scale, rounded, store
from ckptcore.tensors.kernels import Sums, Weights
from ckptcore.tensors.node import Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, contiguous, scratch

STRIP = 128  # rows; the height of every block divides it


@immutable
class GlobalScale(Node):
    """NVFP4's one scale for all of `weights`. The base's scale `earlier` is kept while it fits.

    `math_dtype` names the dtype in which the scale is worked out.
    """

    weights: tuple[Node, ...]
    math_dtype: str
    earlier: Node | None

    @property
    def children(self) -> tuple[Node, ...]:
        return *self.weights, *filter(None, [self.earlier])

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        maximum = max(_find_maximum(weight, reader) for weight in self.weights)
        scale = global_scale(maximum, BY_NAME[self.math_dtype])
        if self.earlier:
            kept = read_number(self.earlier, reader)
            scale = (
                kept if 0 < maximum * kept <= LARGEST["float8_e4m3fn"] * REACH["float4"] else scale
            )
        out.view(np.float32)[...] = scale

    def extents(self, box: Box) -> Iterator[Extent]:
        for child in self.children:
            yield from child.extents(Box.whole(child.shape))

    def _fields(self) -> tuple[Any, ...]:
        return [weight.encode() for weight in self.weights], self.math_dtype, _encode(self.earlier)

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        weights, math_dtype, earlier = fields
        return tuple(map(decode, weights)), math_dtype, earlier and decode(earlier)


def _find_maximum(weight: Node, reader: Reader) -> float:
    def maximum_in(box: Box) -> float:
        with scratch(box.shape, weight.dtype.carrier) as raw:
            weight.read(box, raw, reader)
            return float(
                kernels.find_maxima(Box.whole(box.shape), box.shape, raw, weight.dtype)[0, 0]
            )

    boxes = slab_boxes(weight.shape, reader.slab // weight.dtype.size)
    return max(reader.maxima.get(weight, [partial(maximum_in, box) for box in boxes]))


@immutable
class _OfWeight(Node):
    """What the codes and the scales of `weight` both depend on.

    Attributes:
        math_dtype: Names the dtype in which scales are worked out. `weight` may be more exact.
        outer: The global scale, if the encoding has one.
        seed: If there is one, rounding is stochastic.
        base: The weight before it was fine-tuned, in fp32. Its scales are kept where they fit.
    """

    weight: Node
    math_dtype: str
    encoding: Encoding
    outer: Node | None
    seed: int | None
    base: Scaled | None

    @property
    def children(self) -> tuple[Node, ...]:
        return self.weight, *filter(None, [self.outer, self.base])

    @property
    def _block(self) -> Shape:
        return self.encoding.block_in(self.weight.shape)

    def _bands(self, top: int, bottom: int, slab: int) -> Iterator[Box]:
        """Cover rows with runs of whole strips, each as long as fits a slab."""
        height, width = self.weight.shape
        size = F32.size if self.base else self.weight.dtype.size
        step, stop = max(1, slab // (STRIP * width * size)) * STRIP, -(-bottom // STRIP) * STRIP
        for first in range(top - top % STRIP, min(height, stop), step):
            yield Box((first, 0), (min(step, height - first, stop - first), width))

    def _strip_keys(self, band: Box, reader: Reader) -> list[tuple[int, int]]:
        number = reader.number_of((self.weight, self.encoding, self.outer, self.seed, self.base))
        return [(number, top) for top in range(band.start[0], band.stop[0], STRIP)]

    def _kept_factors(self, band: Box, reader: Reader) -> Array | None:
        kept = list(map(reader.factors.get, self._strip_keys(band, reader)))
        found = [strip for strip in kept if strip is not None]
        return np.concatenate(found) if len(found) == len(kept) else None

    def _find_factors(self, band: Box, raw: Array, reader: Reader) -> Array:
        """Read a band into `raw`, and return its blocks' factors. With a seed, those are scales."""
        outer, dtype = self._read_outer(reader), BY_NAME[self.math_dtype]
        self.weight.read(band, raw, reader)
        maxima = kernels.find_maxima(band, self._block, raw, self.weight.dtype)
        factors = self.encoding.factors(maxima, dtype, outer)
        if self.seed is None:
            return factors
        scales = self.encoding.scales(factors)
        if not self.base or not self._has_outer_of(self.base, outer, reader):
            return scales
        earlier = read_scales(self.base.scales, blocks_of(band, self._block), reader)
        if not self.outer:
            earlier = rounded(earlier, self.encoding.stored_dtype(dtype))
        fits = (maxima <= earlier * np.float32(REACH[self.encoding.codes])) & (earlier > 0)
        return np.where(fits, earlier, scales)

    def _read_outer(self, reader: Reader) -> np.float32:
        return read_number(self.outer, reader) if self.outer else np.float32(1)

    @staticmethod
    def _has_outer_of(base: Scaled, outer: np.float32, reader: Reader) -> bool:
        scales = base.scales
        return not isinstance(scales, TwoLevel) or bool(read_number(scales.outer, reader) == outer)

    def _fields(self) -> tuple[Any, ...]:
        outer, base = _encode(self.outer), _encode(self.base)
        return self.weight.encode(), self.math_dtype, self.encoding, outer, self.seed, base

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        weight, math_dtype, (codes, block, *rest), outer, seed, base = fields
        encoding = Encoding(codes, tuple(block), *rest)
        outer, base = outer and decode(outer), base and decode(base)
        return decode(weight), math_dtype, encoding, outer, seed, base


@immutable
class Quantized(_OfWeight):
    """The codes of `weight`. The reader adds up the errors.

    Codes of 4 bits are packed along the rows, the first in the lowest bits of a word.
    """

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        wanted = self._weights_of(box)
        with contiguous(out) as target:
            codes = target.view(np.uint8).reshape(wanted.shape[0], -1)
            slab = reader.slab if self.seed is None else 0  # each strip has its own random bits
            for band in self._bands(wanted.start[0], wanted.stop[0], slab):
                part = band.overlap(wanted)
                assert part
                rows = part.seen_from(wanted.start).slices[0]
                reader.add_sums(self._read_band(band, part, codes[rows], reader))

    def _weights_of(self, box: Box) -> Box:
        per_word = self.weight.shape[1] // self.shape[1]
        return box.along(1, box.start[1] * per_word, box.shape[1] * per_word)

    def _read_band(self, band: Box, part: Box, out: Array, reader: Reader) -> Sums:
        in_band, kind = part.seen_from(band.start), self.encoding.codes
        with scratch(band.shape, self.weight.dtype.carrier) as raw:
            factors = self._kept_factors(band, reader) if self.seed is None else None
            if factors is None:
                factors, rows = self._find_factors(band, raw, reader), STRIP // self._block[0]
                for number, key in enumerate(self._strip_keys(band, reader)):
                    reader.factors.put(key, factors[number * rows : (number + 1) * rows].copy())
            else:
                self.weight.read(part, raw[in_band.slices], reader)
            own = factors[blocks_of(in_band, self._block).slices]
            weights = Weights(part, self._block, raw[in_band.slices], self.weight.dtype, own)
            if self.seed is None:
                return kernels.quantize(weights, kind, self.encoding.operation, out)
            return self._round_stochastically(weights, _seed_of(raw, self.seed), out, reader)

    def _round_stochastically(
        self, weights: Weights, seed: int, out: Array, reader: Reader
    ) -> Sums:
        kind, width = self.encoding.codes, self.weight.shape[1]
        if not self.base:
            return kernels.quantize_stochastically(weights, kind, None, seed, width, out)
        with scratch(weights.box.shape, F32.carrier) as before:
            self.base.read(weights.box, before, reader)
            return kernels.quantize_stochastically(weights, kind, before, seed, width, out)

    def extents(self, box: Box) -> Iterator[Extent]:
        for strip in self._bands(box.start[0], box.stop[0], slab=0):
            for node in filter(None, (self.weight, self.base)):
                yield from node.extents(strip)


def _seed_of(strip: Array, seed: int) -> int:
    """Mixes the upper 16 bits of a strip's weights into a seed.

    With the same random bits, a second job would round the same weights up as the first did.
    """
    halves = strip.itemsize // 2
    return crc32(np.ascontiguousarray(strip.view(np.uint16)[:, halves - 1 :: halves]).data, seed)


@immutable
class Scales(_OfWeight):
    """The scales of the codes of `weight`: one number for each block."""

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        rows = self._block[0]
        for band in self._bands(box.start[0] * rows, box.stop[0] * rows, reader.slab):
            if (factors := self._kept_factors(band, reader)) is None:
                with scratch(band.shape, self.weight.dtype.carrier) as raw:
                    factors = self._find_factors(band, raw, reader)
            own = blocks_of(band, self._block)
            part = own.overlap(box)
            assert part
            for key in self._strip_keys(band, reader) if part == own else ():
                reader.factors.drop(key)
            scales = factors if self.seed is not None else self.encoding.scales(factors)
            numbers = scales[part.seen_from(own.start).slices] * self._read_outer(reader)
            store(numbers, self.dtype, out[part.seen_from(box.start).slices])

    def extents(self, box: Box) -> Iterator[Extent]:
        return iter(())


class Matrix(NamedTuple):
    """A matrix to quantize.

    Attributes:
        fused: The matrices that an engine fuses into one, with this one. They share a global scale.
        seed: If there is one, rounding is stochastic.
        base: The dequantized weight of which this one is a fine-tune, on the same grid.
    """

    weight: Node
    fused: tuple[Node, ...] = ()
    seed: int | None = None
    base: Scaled | None = None


class Parts(NamedTuple):
    codes: Node
    scales: Node
    global_scale: Node | None


def quantize(matrix: Matrix, encoding: Encoding, words: DType = U8) -> Parts:
    """Make the nodes of a quantized matrix. Codes of 4 bits are packed into `words`."""
    weight, fused, seed, base = matrix
    (height, width), dtype, outer = weight.shape, weight.dtype, None
    # A merge is not rounded to 16 bits first, which would lose a part of its change.
    weight, *fused_nodes = (
        n if seed is None else n.recast(F32, cast) or n for n in (weight, *fused)
    )
    if encoding.rule == "two-level":
        earlier = base.scales.outer if base and isinstance(base.scales, TwoLevel) else None
        outer = GlobalScale(F32, (1,), tuple(fused_nodes) or (weight,), dtype.name, earlier)
    shared = weight, dtype.name, encoding, outer, seed, base and replace(base, dtype=F32)
    if encoding.codes == "float8_e4m3fn":
        codes = Quantized(E4M3, weight.shape, *shared)
    else:
        codes = Quantized(words, (height, width // (2 * words.size)), *shared)
    counts = block_counts(weight.shape, encoding.block_in(weight.shape))
    return Parts(codes, Scales(encoding.stored_dtype(dtype), counts, *shared), outer)


def _encode(node: Node | None) -> list[Any] | None:
    return node.encode() if node else None
