"""The one loop that moves bytes: fill a slab, hash it, write it.

This loop writes a file, and compares replicas. Only writing has a sink.
Each thread needs one slab and some scratch memory, whatever the size of the file or tensor.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ckptcore.containers.layout import Section
from ckptcore.containers.manifest import BLOCK, FileRecord
from ckptcore.engine.filling import extents, fill
from ckptcore.engine.hashing import FileHasher, digest
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.slabs import Look, Slab, cut_slabs
from ckptcore.errors import Stopped, concerning
from ckptcore.storage import store
from ckptcore.storage.base import Sink
from ckptcore.tensors.checksums import check_rest
from ckptcore.tensors.kernels import Sums
from ckptcore.tensors.scratch import scratch
from ckptcore.tensors.stretches import Account, Stretches


class Streamed(NamedTuple):
    record: FileRecord
    unsettled: Stretches  # the source's CRCs that `settle` still has to check
    sums: dict[str, Sums]  # of each tensor that was quantized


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
            fill(slab, buffer, reader, pool.remote)
            digests = [digest(segment, buffer, slab.offset) for segment in slab.segments]
            if look:
                look(buffer, [span for each in digests for span in each.spans])
            data = buffer[: slab.size].data
            with turns.take(slab.number):
                hasher.add(slab, digests, data)
                if sink and sink.in_order:
                    sink.write(slab.offset, data)
            if sink and not sink.in_order and slab.size:
                sink.write(slab.offset, data)
        pool.advance(slab.size)

    pool.each(move, cut_slabs(sections, pool.slab), extents)
    return Streamed(hasher.record(), reader.crc_tracker.unsettled(), reader.sums)


def settle(unsettled: Stretches, pool: WorkerPool) -> None:
    """Finish checking the CRCs of blobs that were not read whole."""

    def check(account: Account) -> None:
        with concerning(account.subject):
            file = store(account.blob.url).open(account.blob.url)
            check_rest(file, account.blob, account.stretches, pool.raise_if_stopped)

    pool.each_waiting(check, unsettled.accounts())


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
