"""Nodes that turn codes and their scales into numbers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ckptcore.tensors import floats, kernels
from ckptcore.tensors.boxes import Box, Shape, blocks_of, slab_boxes, with_item
from ckptcore.tensors.dtypes import E8M0, U8, DType
from ckptcore.tensors.node import Cast, Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, contiguous, scratch

Codes = Literal["float8_e4m3fn", "float8_e5m2", "int4", "float4"]

_FLOAT4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@immutable
class Nibbles(Node):
    """The 4-bit fields of the integers `words` as bytes: along `axis`, the lowest first."""

    words: Node
    axis: int

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.words,)

    @property
    def _block(self) -> Shape:
        return with_item((1,) * len(self.shape), self.axis, 2 * self.words.dtype.size)

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        held = blocks_of(box, self._block)
        with scratch(held.shape, self.words.dtype.carrier) as words:
            self.words.read(held, words, reader)
            pairs = np.ascontiguousarray(words.swapaxes(self.axis, -1)).view(np.uint8).astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        within = box.seen_from(_elements_of(held, self._block, self.shape).start)
        out[...] = pairs.view(np.uint8).swapaxes(self.axis, -1)[within.slices]

    def extents(self, box: Box) -> Iterator[Extent]:
        return self.words.extents(blocks_of(box, self._block))

    def _crop(self, box: Box) -> Node:
        held = blocks_of(box, self._block)
        kept = _elements_of(held, self._block, self.shape)
        inner = replace(self, shape=kept.shape, words=self.words.crop(held))
        return inner.window(box.seen_from(kept.start))

    def _fields(self) -> tuple[Any, ...]:
        return self.words.encode(), self.axis

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        return decode(fields[0]), fields[1]


def nibbles(words: Node, axis: int, length: int) -> Node:
    return Nibbles(U8, with_item(words.shape, axis, length), words, axis)


@immutable
class Scaled(Node):
    """Dequantized numbers: each byte of `values`, read as `codes`, times its block's scale.

    The product is rounded once. The last `block` of a dim may be short. A scale of one byte is an
    exponent. `zeros` has the code that means 0 in each block, if the scheme is asymmetric.
    """

    codes: Codes
    block: Shape
    values: Node
    scales: Node
    zeros: Node | None = None

    @property
    def children(self) -> tuple[Node, ...]:
        return self.values, self.scales, *filter(None, [self.zeros])

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        # However small the blocks, their scales in fp32 are no larger than a slab.
        per_block = int(np.minimum(self.block, box.shape).prod())
        for part in slab_boxes(box.shape, reader.slab * min(per_block, 4) // 4):
            with contiguous(out[part.slices]) as target:
                self._read_part(part.moved(box.start), target, reader)

    def _read_part(self, box: Box, out: Array, reader: Reader) -> None:
        held = blocks_of(box, self.block)
        self.scales.read(held, raw := np.empty(held.shape, self.scales.dtype.carrier), reader)
        scales = floats.to_float32(raw, E8M0 if raw.itemsize == 1 else self.scales.dtype)
        meanings, zeros = _meanings(self.codes), None
        if self.zeros:
            self.zeros.read(held, zero_codes := np.empty(held.shape, np.uint8), reader)
            zeros = meanings[zero_codes]
        with scratch(box.shape, np.uint8) as codes:
            self.values.read(box, codes, reader)
            kernels.dequantize(box, self.block, codes, meanings, scales, zeros, self.dtype, out)

    def extents(self, box: Box) -> Iterator[Extent]:
        yield from self.values.extents(box)
        for child in self.children[1:]:
            yield from child.extents(blocks_of(box, self.block))

    def _crop(self, box: Box) -> Node:
        blocks = blocks_of(box, self.block)
        # Nothing after the box is needed, since a last block may be short.
        start = _elements_of(blocks, self.block, self.shape).start
        kept = Box(start, box.seen_from(start).stop)
        parts = self.values.crop(kept), *(child.crop(blocks) for child in self.children[1:])
        inner = Scaled(self.dtype, kept.shape, self.codes, self.block, *parts)
        return inner.window(box.seen_from(start))

    def recast(self, dtype: DType, cast: Cast) -> Node:
        return replace(self, dtype=dtype)

    def _fields(self) -> tuple[Any, ...]:
        return self.codes, self.block, *(child.encode() for child in self.children)

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        codes, block, *children = fields
        return codes, tuple(block), *map(decode, children)


def is_dequantized(node: Node) -> bool:
    return any(isinstance(each, Scaled) for each in node.walk())


def block_counts(shape: Shape, block: Shape) -> Shape:
    return blocks_of(Box.whole(shape), block).shape


def _meanings(codes: Codes) -> Array:
    if codes == "int4":
        return np.arange(-8, 8, dtype=np.float32)
    if codes == "float4":
        return np.outer([1.0, -1.0], _FLOAT4).astype(np.float32).reshape(-1)
    # The kernel works E4M3 out, which is faster than a table.
    return np.empty(0, np.float32) if codes == "float8_e4m3fn" else floats.float8_table(codes)


def _elements_of(blocks: Box, block: Shape, shape: Shape) -> Box:
    first = tuple(at * size for at, size in zip(blocks.start, block, strict=True))
    stop = (min(at * size, end) for at, size, end in zip(blocks.stop, block, shape, strict=True))
    return Box(first, tuple(b - a for a, b in zip(first, stop, strict=True)))
