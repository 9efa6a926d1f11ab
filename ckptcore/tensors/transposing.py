"""Reads a tensor whose dims are in another order than its source's, taking each byte only once.

Any stretch of such a tensor crosses all rows of the source. So the source is read in blocks, in its
own order. Each block is transposed, and is held until all of its elements have been asked for.
Blocks are held in memory while the budget lasts, and beyond the budget in a temporary file.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from ckptcore.storage.local import LocalFile
from ckptcore.tensors.boxes import Box, Shape, covering_range, row_major_strides
from ckptcore.tensors.scratch import Array, bytes_of, scratch

_TENSORS = 16  # tensors held at a time; a tensor that is only partly used stays until evicted
_STRIP = 128  # rows that are transposed at a time, so that both sides stay in the CPU's cache

ReadSource = Callable[[Box, Array], None]


class Budget:
    """The bytes of memory that all held blocks share, and the folder for further blocks."""

    def __init__(self, memory: int = 0, folder: str | None = None) -> None:
        self.folder, self._left = folder, memory
        self._lock = threading.RLock()  # an array may be freed while this thread holds it

    def allocate(self, size: int) -> Array | None:
        with self._lock:
            if size > self._left:
                return None
            self._left -= size
        memory = np.empty(size, np.uint8)
        weakref.finalize(memory, self._give_back, size)
        return memory

    def _give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


@dataclass
class _Block:
    unread: int
    place: Array | int | None = None  # its memory, or its offset in the temporary file
    loading: threading.Lock = field(default_factory=threading.Lock)


class _Held:
    """The blocks of one exported tensor, which may be made of many transposed pieces."""

    def __init__(self, budget: Budget) -> None:
        self.pieces: dict[Hashable, dict[Shape, _Block]] = {}
        self._budget, self._lock = budget, threading.Lock()
        self._file: LocalFile | None = None
        self._descriptor = self._end = 0
        self.readers = 0

    @property
    def is_spent(self) -> bool:
        return not self.readers and not any(self.pieces.values())

    def store(self, source: Array) -> Array | int:
        memory = self._budget.allocate(source.nbytes)
        if memory is not None:
            _copy_in_strips(source, memory.view(source.dtype).reshape(source.shape))
            return memory
        with self._lock:
            if self._file is None:
                with tempfile.TemporaryFile(dir=self._budget.folder) as file:
                    self._descriptor = os.dup(file.fileno())
                self._file = LocalFile("a temporary file", self._descriptor)
            offset, self._end = self._end, self._end + source.nbytes
        with scratch(source.shape, source.dtype) as ordered:
            _copy_in_strips(source, ordered)
            data, done = bytes_of(ordered), 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], offset + done)
        return offset

    def load(self, place: Array | int, shape: Shape, box: Box, out: Array) -> None:
        if not isinstance(place, int):
            out[...] = place.view(out.dtype).reshape(shape)[box.slices]
            return
        assert self._file is not None
        start, stop = covering_range(shape, box)
        with scratch((stop - start,), out.dtype) as flat:
            self._file.read_into(place + start * out.itemsize, bytes_of(flat))
            strides = [step * out.itemsize for step in row_major_strides(shape)]
            out[...] = np.ndarray(box.shape, out.dtype, flat, 0, strides)


class Transposer:
    """Shared by the threads of one reader. `block` is the most bytes that are read at a time."""

    def __init__(self, block: int, budget: Budget) -> None:
        self._block, self._budget = block, budget
        self._held: dict[str, _Held] = {}
        self._lock = threading.Lock()

    def read(
        self,
        key: tuple[str, Hashable],
        read_source: ReadSource,
        shape: Shape,
        order: Shape,
        box: Box,
        out: Array,
    ) -> None:
        """Fill `out` with `box` of the tensor of `shape` whose dim `i` is the source's `order[i]`.

        `key` is the name of the tensor being read, and what identifies this piece of it.
        """
        back = inverse(order)
        wanted = box.permuted(back)
        blocks = _blocks(tuple(shape[a] for a in back), wanted, self._block // out.itemsize)
        held, piece = self._enter(*key)
        waiting = []
        for in_source in blocks:
            whole = in_source.permuted(order)
            common = whole.overlap(box)
            assert common is not None
            target = out[common.seen_from(box.start).slices]
            if common == whole:
                read_source(in_source, target.transpose(back))
                continue
            with self._lock:
                block = piece.setdefault(whole.start, _Block(whole.numel))
                block.unread -= common.numel
                if block.unread <= 0:
                    del piece[whole.start]
            waiting.append((block, in_source, common.seen_from(whole.start), target))
        # First load the blocks that no other thread is loading, so that the threads share the work.
        for wait in (False, True):
            for block, in_source, _, _ in waiting:
                if block.place is None and block.loading.acquire(wait):
                    try:
                        _load(block, held, read_source, in_source, order, out)
                    finally:
                        block.loading.release()
        for block, in_source, part, target in waiting:
            assert block.place is not None
            held.load(block.place, in_source.permuted(order).shape, part, target)
        self._leave(key[0], held)

    def _enter(self, tensor: str, piece: Hashable) -> tuple[_Held, dict[Shape, _Block]]:
        with self._lock:
            held = self._held.pop(tensor) if tensor in self._held else _Held(self._budget)
            self._held[tensor] = held
            if len(self._held) > _TENSORS:
                del self._held[next(iter(self._held))]
            held.readers += 1
            return held, held.pieces.setdefault(piece, {})

    def _leave(self, tensor: str, held: _Held) -> None:
        """Close the temporary file once nothing in it is wanted."""
        with self._lock:
            held.readers -= 1
            if self._held.get(tensor) is held and held.is_spent:
                del self._held[tensor]


def first_loaded(shape: Shape, order: Shape, box: Box) -> Box | None:
    """Roughly the box of the source that reading `box` loads, if boxes are read in their order.

    The first row of a transposed matrix loads all of it, and the other rows nothing.
    """
    kept = next((axis for axis, other in enumerate(order) if axis != other), len(order))
    if any(box.start[kept:]):
        return None
    return Box(box.start, (*box.shape[:kept], *shape[kept:])).permuted(inverse(order))


def inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _load(
    block: _Block, held: _Held, read_source: ReadSource, box: Box, order: Shape, like: Array
) -> None:
    if block.place is None:
        with scratch(box.shape, like.dtype) as source:
            read_source(box, source)
            block.place = held.store(source.transpose(order))


def _blocks(shape: Shape, box: Box, limit: int) -> Iterator[Box]:
    """Cut `shape` into row-major runs of at most `limit` elements. Yield the runs in `box`."""
    strides = row_major_strides(shape)
    axis = next(a for a, stride in enumerate(strides) if stride <= max(limit, 1))
    count = max(limit, 1) // strides[axis]
    outer = map(range, box.start[:axis], box.stop[:axis])
    firsts = range(box.start[axis] // count * count, box.stop[axis], count)
    rest = shape[axis + 1 :]
    for *index, first in product(*outer, firsts):
        size = (*(1,) * axis, min(count, shape[axis] - first), *rest)
        yield Box((*index, first, *(0,) * len(rest)), size)


def _copy_in_strips(source: Array, out: Array) -> None:
    for start in range(0, source.shape[-1], _STRIP):
        out[..., start : start + _STRIP] = source[..., start : start + _STRIP]
