"""Fills a slab with its tensors. The pieces of all tables are copied together, in file order."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, islice

import numpy as np

from ckptcore.containers import copying
from ckptcore.containers.chunks import Chunks, box_table
from ckptcore.containers.copies import Copies
from ckptcore.containers.layout import SmallTensors, TensorBytes
from ckptcore.engine.slabs import Segment, Slab
from ckptcore.errors import concerning
from ckptcore.tensors.boxes import Box, range_boxes
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array
from ckptcore.tensors.views import without_reshape
from ckptcore.util.sizes import KiB

_SMALL_PIECE = 8 * KiB
_reading_small_pieces = threading.Lock()


def fill(slab: Slab, buffer: Array, reader: Reader, is_remote: bool) -> None:
    segments = list(_node_segments(slab))
    with nullcontext() if is_remote else _lock_if_pieces_are_small(segments, slab.size):
        for segment, tensor in segments:
            _read(segment, tensor, buffer, reader)
    if tables := list(_tables(slab)):
        reader.crc_tracker.defer(copying.copy(Copies.joined(tables), buffer, reader))


def extents(slab: Slab) -> Iterator[Extent]:
    """Predict what `fill` will read."""
    for segment, tensor in _node_segments(slab):
        for box in _boxes(segment, tensor.node):
            yield from tensor.node.extents(box)
    yield from copying.extents(Copies.joined(list(_tables(slab))))


def _node_segments(slab: Slab) -> Iterator[tuple[Segment, TensorBytes]]:
    """The segments that are read through their nodes."""
    for segment in slab.segments:
        match segment.section:
            case TensorBytes(node=node) if segment.size and not isinstance(node, Chunks):
                yield segment, segment.section
            case SmallTensors(nodes=nodes) if nodes:
                yield from _small_nodes(segment, segment.section)


def _small_nodes(segment: Segment, run: SmallTensors) -> Iterator[tuple[Segment, TensorBytes]]:
    for number in run.between(segment.start, segment.stop):
        if (node := run.nodes.get(number)) and node.numel:
            tensor = TensorBytes.whole(run.names[number], node)
            position = segment.position + run.offset_of(number) - segment.start
            yield Segment(tensor, 0, tensor.nbytes, position), tensor


def _tables(slab: Slab) -> Iterator[Copies]:
    for segment in slab.segments:
        match segment.section:
            case TensorBytes(name=name, node=Chunks() as node) if segment.size:
                boxes = _boxes(segment, node)
                sizes = (box.numel * node.dtype.size for box in boxes[:-1])
                targets = list(accumulate(sizes, initial=segment.position))
                yield node.copies(name, box_table(boxes), targets)
            case SmallTensors(copies=copies):
                yield copies.between(segment.start, segment.stop, segment.position)


def _boxes(segment: Segment, node: Node) -> list[Box]:
    size = node.dtype.size
    return list(range_boxes(node.shape, segment.start // size, segment.stop // size))


def _read(segment: Segment, tensor: TensorBytes, buffer: Array, reader: Reader) -> None:
    node, at = without_reshape(tensor.node), segment.position
    reader.tensor = tensor.name
    with concerning(f"Tensor {tensor.name}" if tensor.region else tensor.name):
        for box in _boxes(segment, node):
            out = np.ndarray(box.shape, node.dtype.carrier, buffer, at)
            node.read(box, out, reader)
            at += out.nbytes


def _lock_if_pieces_are_small(
    segments: list[tuple[Segment, TensorBytes]], size: int
) -> AbstractContextManager[object]:
    """Let one thread at a time read many small nodes. More would only compete for the GIL."""
    whole = [tensor for segment, tensor in segments if segment.size == tensor.nbytes]
    nodes = (node for tensor in whole for node in tensor.node.walk())
    has_small_pieces = next(islice(nodes, size // _SMALL_PIECE, None), None) is not None
    return _reading_small_pieces if has_small_pieces else nullcontext()
