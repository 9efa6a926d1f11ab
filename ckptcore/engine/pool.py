"""The threads of a run, their memory budget, and the flag that stops them."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, Self, TypeVar

from ckptcore.errors import Stopped
from ckptcore.storage import urls
from ckptcore.storage.retry import give_up_on
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.transposing import Budget
from ckptcore.util.sizes import MiB

T = TypeVar("T")

_LOCAL_SLAB = 4 * MiB  # stays in the CPU's cache between reading, hashing and writing
_REMOTE_SLAB = 8 * MiB  # above S3's smallest part
_SLABS_PER_WORKER = 3  # its output buffer, and scratch or the network's copies
_MOST_HELD = 64 * MiB  # of transposed blocks; one expert's matrix mostly fits


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool:
    """All files of a run share these threads, so one file uses them all and many use no more."""

    def __init__(
        self,
        workers: int | None = None,
        memory: int = 128_000_000,
        remote: bool = False,
        staging: str | None = None,
    ) -> None:
        wanted = workers or (16 if remote else min(cores(), 16))
        share = memory // (wanted * _SLABS_PER_WORKER) // MiB * MiB
        self.slab = _REMOTE_SLAB if remote else min(max(share, MiB), _LOCAL_SLAB)
        self.workers = max(1, min(wanted, memory // (self.slab * _SLABS_PER_WORKER)))
        self.remote = remote
        spare = memory - self.workers * self.slab * _SLABS_PER_WORKER
        # Temporary files go beside the export if they can: the system's folder may be in memory.
        local = staging if staging and not urls.protocol(staging) else None
        self._budget = Budget(min(spare, _MOST_HELD), local)
        self.stop = threading.Event()
        self.done = 0  # bytes, for progress
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(self.workers, "ckptcore", give_up_on, (self.stop,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop, and return once no thread writes any more."""
        self.stop.set()
        self._executor.shutdown()

    def reader(self, **settings: Any) -> Reader:
        return Reader(self.slab, self.stop, budget=self._budget, **settings)

    def raise_if_stopped(self) -> None:
        if self.stop.is_set():
            raise Stopped("Stopped.")

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count

    def each(self, work: Callable[[T], None], items: Iterable[T]) -> None:
        """`work` on every item, begun in their order. The first error ends it, and is raised."""
        pending, lock = iter(items), threading.Lock()
        errors: list[BaseException] = []

        def loop() -> None:
            try:
                while not errors:
                    self.raise_if_stopped()
                    with lock:
                        taken = list(islice(pending, 1))
                    if not taken:
                        return
                    work(taken[0])
            except BaseException as error:
                errors.append(error)

        futures = []
        try:
            for _ in range(self.workers):
                futures.append(self._executor.submit(loop))
            wait(futures)
        except BaseException as error:  # Ctrl-C, or a pool that has been shut down
            errors.append(Stopped("Stopped.") if self.stop.is_set() else error)
            wait(futures)
        if errors:
            raise next((e for e in errors if not isinstance(e, Stopped)), errors[0])
