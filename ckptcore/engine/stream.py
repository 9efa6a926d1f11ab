"""The one loop that moves bytes: fill a slab, hash it, write it.

This loop writes a file, checks a stored file and compares replicas. Only writing has a sink.
Each thread needs one slab and some scratch memory, whatever the size of the file or tensor.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np

from ckptcore.containers.layout import Section, TensorBytes
from ckptcore.containers.manifest import FileRecord
from ckptcore.engine.hashing import Digest, FileHasher
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.slabs import BLOCK, Segment, Slab, cut_slabs
from ckptcore.errors import Stopped, concerning
from ckptcore.storage import store
from ckptcore.storage.base import Sink
from ckptcore.tensors.boxes import Box, range_boxes
from ckptcore.tensors.checksums import Unsettled, check_rest, merge_accounts
from ckptcore.tensors.fp8 import Squares
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, scratch
from ckptcore.tensors.views import reshape
from ckptcore.util.sizes import KiB

_SMALL_PIECE = 8 * KiB
_reading_small_pieces = threading.Lock()

Look = Callable[[TensorBytes, Array], None]


class Streamed(NamedTuple):
    record: FileRecord
    unsettled: list[Unsettled]  # the source's CRCs that `settle` still has to check
    squares: dict[str, Squares]  # of each tensor that was quantized


def stream(
    sections: Iterable[Section],
    pool: WorkerPool,
    sink: Sink | None = None,
    look: Look | None = None,
    once: bool = True,
) -> Streamed:
    """Send `sections` to `sink`, on all threads. `look` sees the elements of every tensor.

    `once` says that the same bytes are not read again soon, so the bytes need not be cached.
    """
    reader, hasher, turns = pool.reader(once=once), FileHasher(), _Turns()

    def move(slab: Slab) -> None:
        with turns.failing_together(), scratch((pool.slab + BLOCK,), np.uint8) as buffer:
            with nullcontext() if pool.remote else _lock_if_pieces_are_small(slab):
                digests = [_fill(segment, buffer, reader, look) for segment in slab.segments]
            data = buffer[: slab.size].data
            with turns.take(slab.number):
                hasher.add(slab, digests, data)
                if sink and sink.in_order:
                    sink.write(slab.offset, data)
            if sink and not sink.in_order and slab.size:
                sink.write(slab.offset, data)
        pool.advance(slab.size)

    pool.each(move, cut_slabs(sections, pool.slab), _extents)
    return Streamed(hasher.record(), reader.crc_tracker.unsettled(), reader.squares)


def settle(accounts: Iterable[Unsettled], pool: WorkerPool) -> None:
    """Finish checking the CRCs of blobs that no single reader saw whole."""

    def check(account: Unsettled) -> None:
        with concerning(f"Tensor {account.tensor}, or one that shares its storage"):
            check_rest(
                store(account.blob.url).open(account.blob.url), account, pool.raise_if_stopped
            )

    pool.each_waiting(check, merge_accounts(accounts))


def _elements(segment: Segment, tensor: TensorBytes) -> tuple[int, int]:
    size = tensor.node.dtype.size
    return segment.start // size, segment.stop // size


def _fill(segment: Segment, buffer: Array, reader: Reader, look: Look | None) -> Digest | None:
    tensor = segment.section
    if not isinstance(tensor, TensorBytes):
        return None
    node, target = tensor.node, buffer[segment.position : segment.position + segment.size]
    if segment.size:
        reader.tensor, out = tensor.name, target.view(node.dtype.carrier)
        with concerning(f"Tensor {tensor.name}" if tensor.region else tensor.name):
            if out.size == node.numel:
                node.read(Box.whole(node.shape), out.reshape(node.shape), reader)
            else:
                flat = reshape(node, (node.numel,))
                flat.read(Box.span(*_elements(segment, tensor)), out, reader)
        if look:
            look(tensor, out)
    return Digest.of(target.data)


def _lock_if_pieces_are_small(slab: Slab) -> AbstractContextManager[object]:
    """Let one thread at a time read a slab of small pieces. More would only compete for the GIL."""
    tensors = (
        s.section
        for s in slab.segments
        if isinstance(s.section, TensorBytes) and s.size == s.section.nbytes
    )
    nodes = (node for tensor in tensors for node in tensor.node.walk())
    has_small_pieces = next(islice(nodes, slab.size // _SMALL_PIECE, None), None) is not None
    return _reading_small_pieces if has_small_pieces else nullcontext()


def _extents(slab: Slab) -> Iterator[Extent]:
    for segment in slab.segments:
        if isinstance(tensor := segment.section, TensorBytes):
            for box in range_boxes(tensor.node.shape, *_elements(segment, tensor)):
                yield from tensor.node.extents(box)


class _Turns:
    """Lets slabs through one at a time, in order.

    Slabs are begun in order, so a thread only waits for a thread that is already at work.
    """

    def __init__(self) -> None:
        self._next, self._failed = 0, False
        self._changed = threading.Condition()

    @contextmanager
    def take(self, number: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._next == number or self._failed)
            if self._failed:
                raise Stopped("Another part of this file failed.")
            yield
            self._next += 1
            self._changed.notify_all()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with self._changed:
                self._failed = True
                self._changed.notify_all()
            raise
