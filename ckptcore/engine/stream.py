"""The one loop that moves bytes: fill a slab, hash it, write it.

Writing a file, checking a stored one and comparing replicas are all this loop; the last two have
no sink. Memory is one slab and some scratch per thread, whatever the size of file or tensor.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np

from ckptcore.containers.layout import Part, Payload
from ckptcore.containers.manifest import FileRecord
from ckptcore.engine.hashing import Digest, Tally
from ckptcore.engine.pool import Crew
from ckptcore.engine.slabs import BLOCK, Segment, Slab, cut_slabs
from ckptcore.errors import Stopped, concerning
from ckptcore.storage import store
from ckptcore.storage.base import Sink
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.checksums import Unsettled, check_rest, pooled
from ckptcore.tensors.cutting import flat_range, reshape
from ckptcore.tensors.reader import Array, Reader, scratch
from ckptcore.tensors.stored import leaves
from ckptcore.util.sizes import KiB

_CRUMB = 8 * KiB
_crumbs = threading.Lock()

Look = Callable[[Payload, Array], None]


class Streamed(NamedTuple):
    record: FileRecord
    unsettled: list[Unsettled]  # the source's CRCs that `settle` still has to check


def stream(
    parts: Iterable[Part],
    crew: Crew,
    sink: Sink | None = None,
    look: Look | None = None,
    once: bool = True,
) -> Streamed:
    """Send `parts` to `sink`, on all threads. `look` sees the elements of every payload.

    `once` says that nobody will read the same bytes again soon, so they need not be cached.
    """
    size = max(crew.slab, sink.least_write if sink else 0)
    reader, tally, turns = Reader(crew.slab, crew.stop, once=once), Tally(), _Turns()

    def move(slab: Slab) -> None:
        with turns.failing_together(), scratch((size + BLOCK,), np.uint8) as buffer:
            with _prefetch(slab, reader) if crew.remote else _alone_if_crumbs(slab):
                digests = [_fill(segment, buffer, reader, look) for segment in slab.segments]
            data = buffer[: slab.size].data
            with turns.take(slab.number):
                tally.add(slab, digests, data)
                if sink and sink.in_order:
                    sink.write(slab.number, slab.offset, data)
            if sink and not sink.in_order and slab.size:
                sink.write(slab.number, slab.offset, data)
        crew.advance(slab.size)

    crew.each(move, cut_slabs(parts, size))
    return Streamed(tally.record(), reader.ledger.unsettled())


def settle(accounts: Iterable[Unsettled], crew: Crew) -> None:
    """Finish checking the CRCs of blobs that no single reader saw whole."""

    def check(account: Unsettled) -> None:
        with concerning(f"Tensor {account.tensor}, or one that shares its storage"):
            check_rest(store(account.blob.url).open(account.blob.url), account, crew.pulse)

    crew.each(check, pooled(accounts))


def _elements(segment: Segment, payload: Payload) -> tuple[int, int]:
    size = payload.node.dtype.size
    return segment.start // size, segment.stop // size


def _fill(segment: Segment, buffer: Array, reader: Reader, look: Look | None) -> Digest | None:
    payload = segment.part
    if not isinstance(payload, Payload):
        return None
    node, target = payload.node, buffer[segment.position : segment.position + segment.size]
    if segment.size:
        reader.tensor, out = payload.name, target.view(node.dtype.carrier)
        with concerning(f"Tensor {payload.name}" if payload.region else payload.name):
            if out.size == node.numel:
                node.read(Box.whole(node.shape), out.reshape(node.shape), reader)
            else:
                flat = reshape(node, (node.numel,))
                flat.read(Box.span(*_elements(segment, payload)), out, reader)
        if look:
            look(payload, out)
    return Digest.of(target.data)


def _alone_if_crumbs(slab: Slab) -> AbstractContextManager[object]:
    """Threads that read tiny pieces side by side only hand each other the interpreter's lock."""
    payloads = (
        s.part for s in slab.segments if isinstance(s.part, Payload) and s.size == s.part.nbytes
    )
    nodes = (node for payload in payloads for node in payload.node.walk())
    is_crumbs = next(islice(nodes, slab.size // _CRUMB, None), None) is not None
    return _crumbs if is_crumbs else nullcontext()


def _prefetch(slab: Slab, reader: Reader) -> AbstractContextManager[None]:
    return reader.prefetched(
        leaf.extent
        for segment in slab.segments
        if isinstance(segment.part, Payload) and segment.size
        for leaf in leaves(flat_range(segment.part.node, *_elements(segment, segment.part)))
    )


class _Turns:
    """Lets slabs through one at a time, in order.

    Slabs are begun in order, so whoever is waited for is already at work: there is no deadlock.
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
