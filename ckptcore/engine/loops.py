"""Works through one list of items on the threads that several lists share."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from itertools import islice
from typing import Generic, TypeVar

from ckptcore.errors import Stopped
from ckptcore.storage import background

T = TypeVar("T")


class Loops(Generic[T]):
    """Up to `most` loops, each of which takes the next item until none is left.

    A loop that starts queues one more, behind the loops of other files. So a single file gets all
    threads, and several files share them. Linux lets only one thread at a time write to a file.
    """

    def __init__(
        self,
        executor: Executor,
        most: int,
        stop: threading.Event,
        work: Callable[[T], None],
        items: Iterable[T],
    ) -> None:
        self._executor, self._unqueued = executor, threading.Semaphore(most)
        self._work, self._items, self._taking = work, iter(items), threading.Lock()
        self._stop, self._ended = stop, _Ended(stop)
        self._futures: list[Future[None]] = []
        self._errors: list[BaseException] = []

    def run(self, queued: int) -> None:
        """Queue that many loops at first. Return or raise only once no loop is at work."""
        try:
            for _ in range(queued):
                self._queue_loop()
            wait(list(self._futures), return_when=FIRST_COMPLETED)
            self._finish()
        except BaseException as error:  # Ctrl-C, or a pool that has been shut down
            self._fail(error)
            self._finish()
        if self._errors:
            raise next((e for e in self._errors if not isinstance(e, Stopped)), self._errors[0])

    def _queue_loop(self) -> None:
        if self._unqueued.acquire(blocking=False):
            self._futures.append(self._executor.submit(self._loop))

    def _loop(self) -> None:
        try:
            self._queue_loop()
            with background.stopping_on(self._ended):
                while True:
                    background.raise_if_stopped()
                    with self._taking:
                        taken = list(islice(self._items, 1))
                    if not taken:
                        return
                    self._work(taken[0])
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        is_shut_down = isinstance(error, RuntimeError) and self._stop.is_set()
        self._errors.append(Stopped("Stopped.") if is_shut_down else error)
        self._ended.set()

    def _finish(self) -> None:
        """Cancel the queued loops, and wait for the running ones, which may lengthen the list."""
        for future in self._futures:
            if not future.cancel():
                wait([future])


class _Ended(threading.Event):
    """An event that is set when one of the loops fails, or when the pool is stopped."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__()
        self._stop = stop

    def is_set(self) -> bool:
        return super().is_set() or self._stop.is_set()
