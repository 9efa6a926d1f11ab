"""The threads of a run, their memory budget, and the flag that stops them."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, Self, TypeVar

from ckptcore.engine.loops import Loops
from ckptcore.engine.readahead import Buffers, ReadAhead, Reads
from ckptcore.errors import Stopped
from ckptcore.job.options import DEFAULT_MEMORY
from ckptcore.storage import background, store, urls
from ckptcore.storage.base import Sink
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.transposing import Budget
from ckptcore.util.sizes import MiB

T = TypeVar("T")

# Each slab costs time under the GIL, but a larger one would leave the CPU's cache between passes.
_LARGEST_SLAB = 8 * MiB
_SLABS_PER_WORKER = 3  # one output buffer, and two for scratch
WORKER_MEMORY = _LARGEST_SLAB * _SLABS_PER_WORKER
_MOST_HELD = 64 * MiB  # of transposed blocks; one expert's matrix mostly fits


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _slab_size(workers: int, memory: int, remote: bool) -> int:
    """On a store the slabs are smaller, since fetching early gains more from the memory."""
    room, largest = (
        (memory // 2, _LARGEST_SLAB // 2) if remote else (memory * 3 // 4, _LARGEST_SLAB)
    )
    return min(max(room // (workers * _SLABS_PER_WORKER) // MiB * MiB, MiB), largest)


class WorkerPool:
    """The threads that all files of a run share. A single file can use every thread.

    These threads compute, and do not wait for a network. With `remote`, other threads fetch the
    inputs early and upload the outputs later, in the memory that the slabs leave free.
    """

    def __init__(
        self,
        workers: int | None = None,
        memory: int = DEFAULT_MEMORY,
        remote: bool = False,
        staging: str | None = None,
    ) -> None:
        wanted = workers or min(cores(), 16)
        self.slab = _slab_size(wanted, memory, remote)
        self.workers = max(1, min(wanted, memory // (self.slab * _SLABS_PER_WORKER)))
        self.remote = remote
        spare = max(0, memory - self.workers * self.slab * _SLABS_PER_WORKER)
        # Temporary files go beside the export if they can: the system's folder may be in memory.
        local = staging if staging and urls.is_local(staging) else None
        uploads = spare // 4 if staging and not local else 0
        self._buffers = Buffers(spare * 7 // 8 - uploads)
        self._uploads = background.Allowance(uploads)
        self._budget = Budget(min(spare // 8 if remote else spare, _MOST_HELD), local)
        self.stop = threading.Event()
        self.done = 0  # bytes, for progress
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(self.workers, "ckptcore")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the threads, and return once no thread writes any more."""
        self.stop.set()
        self._executor.shutdown()

    def reader(self, **settings: Any) -> Reader:
        return Reader(self.slab, self.stop, budget=self._budget, **settings)

    def create(self, url: str, size: int, scratch: str) -> Sink:
        return store(url).create(url, size, scratch, self._uploads)

    def raise_if_stopped(self) -> None:
        if self.stop.is_set():
            raise Stopped("Stopped.")

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count

    def each(
        self, work: Callable[[T], None], items: Iterable[T], reads: Reads[T] | None = None
    ) -> None:
        """Call `work` on every item, in order. The first error ends all work, and is raised.

        `reads` tells what the work on an item will read through a `Reader`.
        """
        if reads and self.remote:
            with closing(ReadAhead(items, reads, self._buffers)) as ahead:
                self._each(partial(ahead.run, work), ahead)
        else:
            self._each(work, items)

    def each_waiting(self, work: Callable[[T], None], items: Iterable[T]) -> None:
        """Like `each`, for work that makes a few requests and computes nothing."""
        if not self.remote:
            self._each(work, items)
            return
        with background.stopping_on(self.stop):
            background.each(work, items)

    def _each(self, work: Callable[[T], None], items: Iterable[T]) -> None:
        # On a store, the threads stay together, since one file at a time has the buffers.
        queued = self.workers if self.remote else 1
        Loops(self._executor, self.workers, self.stop, work, items).run(queued)
