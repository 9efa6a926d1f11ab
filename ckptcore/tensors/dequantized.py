"""Nodes that turn codes and their scales into numbers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ckptcore.tensors import floats, kernels
from ckptcore.tensors.boxes import Box, Shape, blocks_of, elements_of, slab_boxes
from ckptcore.tensors.dtypes import E8M0, U8, DType
from ckptcore.tensors.node import Cast, Decode, Node, immutable
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, contiguous, scratch

# A kind of codes, or the value of each code. An integer is stored with half of its range added.
Codes = Literal["float8_e4m3fn", "float8_e5m2", "int4", "int8", "float4"] | tuple[float, ...]

_FLOAT4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@immutable
class Scaled(Node):
    """Dequantized numbers: each byte of `values`, read as `codes`, times its block's scale.

    The product is rounded once. The last `block` of a dim may be short. `zeros` has
    the code that means 0 in each block, if the scheme is asymmetric.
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
        scales = read_scales(self.scales, held, reader)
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
        start = elements_of(blocks, self.block, self.shape).start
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
        return (
            tuple(codes) if isinstance(codes, list) else codes,
            tuple(block),
            *map(decode, children),
        )


@immutable
class TwoLevel(Node):
    """Scales in fp32: the `inner` scales times the one number `outer`, or over it if `divides`."""

    inner: Node
    outer: Node
    divides: bool

    @property
    def children(self) -> tuple[Node, ...]:
        return self.inner, self.outer

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        inner, outer = read_scales(self.inner, box, reader), read_number(self.outer, reader)
        with np.errstate(all="ignore"):
            out.view(np.float32)[...] = inner / outer if self.divides else inner * outer

    def extents(self, box: Box) -> Iterator[Extent]:
        yield from self.inner.extents(box)
        yield from self.outer.extents(Box.whole(self.outer.shape))

    def _fields(self) -> tuple[Any, ...]:
        return self.inner.encode(), self.outer.encode(), self.divides

    @staticmethod
    def decode_fields(fields: list[Any], decode: Decode) -> tuple[Any, ...]:
        return decode(fields[0]), decode(fields[1]), fields[2]


def read_scales(scales: Node, box: Box, reader: Reader) -> Array:
    """Read a box of scales as fp32. An unsigned byte is the exponent of a power of two."""
    scales.read(box, raw := np.empty(box.shape, scales.dtype.carrier), reader)
    return floats.to_float32(raw, E8M0 if scales.dtype is U8 else scales.dtype)


def read_number(node: Node, reader: Reader) -> np.float32:
    return np.float32(read_scales(node, Box.whole(node.shape), reader).item())


def is_dequantized(node: Node) -> bool:
    return any(isinstance(each, Scaled) for each in node.walk())


def block_counts(shape: Shape, block: Shape) -> Shape:
    return blocks_of(Box.whole(shape), block).shape


def _meanings(codes: Codes) -> Array:
    if isinstance(codes, tuple):
        return np.array(codes, np.float32)
    if codes in ("int4", "int8"):
        half = 8 if codes == "int4" else 128
        return np.arange(-half, half, dtype=np.float32)
    if codes == "float4":
        return np.outer([1.0, -1.0], _FLOAT4).astype(np.float32).reshape(-1)
    # The kernel works E4M3 out, which is faster than a table.
    return np.empty(0, np.float32) if codes == "float8_e4m3fn" else floats.float8_table(codes)
