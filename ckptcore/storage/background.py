"""Runs requests to remote stores on their own threads, so that no request delays a stop.

A request that hangs cannot be ended, so its thread is abandoned. The threads must therefore be
daemons, which the threads of `ThreadPoolExecutor` are not.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

from ckptcore.errors import Stopped

T = TypeVar("T")
R = TypeVar("R")

CONNECTIONS = 32  # at 30 ms and a MiB for each request, enough for 1 GB/s
PULSE_SECONDS = 0.1  # how soon a waiting thread sees that it should stop


class _PerThread(threading.local):
    stop: threading.Event | None = None
    is_background = False


_thread = _PerThread()


@contextmanager
def stopping_on(stop: threading.Event) -> Iterator[None]:
    """In the block, this thread's waits for a store end in `Stopped` once `stop` is set."""
    before, _thread.stop = _thread.stop, stop
    try:
        yield
    finally:
        _thread.stop = before


@contextmanager
def stopping_after(seconds: float) -> Iterator[None]:
    """Give the block's requests `seconds` in all. This bounds tidying up on a store that hangs."""
    late = threading.Event()
    timer = threading.Timer(seconds, late.set)
    timer.start()
    try:
        with stopping_on(late):
            yield
    finally:
        timer.cancel()


def raise_if_stopped() -> None:
    if _thread.stop and _thread.stop.is_set():
        raise Stopped("Stopped.")


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, PULSE_SECONDS))


def wait_for(future: "Future[T]") -> T:
    """Return the result of `future`. Raise `Stopped` if this thread is told to stop meanwhile."""
    while not future.done() and not wait([future], PULSE_SECONDS).done:
        raise_if_stopped()
    return future.result()


def run_stoppably(call: Callable[[], T]) -> T:
    """Return `call()`. Stop waiting for the call when this thread is told to stop."""
    raise_if_stopped()
    if _thread.stop is None or _thread.is_background:
        return call()  # a signal reaches the main thread by itself
    with Requests() as requests:
        return wait_for(requests.start(call))


def each(call: Callable[[T], R], items: Iterable[T], at_once: int = CONNECTIONS) -> list[R]:
    """Map `call` over `items` on many threads, for work that mostly waits. Any error ends all."""
    results: list[R] = []
    begun: deque[Future[R]] = deque()
    with Requests(at_once) as requests:
        for item in items:
            begun.append(requests.start(partial(call, item)))
            if len(begun) > 2 * at_once:
                results.append(wait_for(begun.popleft()))
        return results + [wait_for(future) for future in begun]


class Requests:
    """Runs calls in their order, up to `at_once` at a time. After `close`, no call begins."""

    def __init__(self, at_once: int = CONNECTIONS) -> None:
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._spare_threads, self._lock = at_once, threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()

    def start(self, call: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((call, future))
            if self._spare_threads:
                self._spare_threads -= 1
                threading.Thread(target=self._serve, name="ckptcore-io", daemon=True).start()
        return future

    def _serve(self) -> None:
        _thread.stop, _thread.is_background = self._closed, True
        while True:
            with self._lock:
                if not self._queue:
                    self._spare_threads += 1
                    return
                call, future = self._queue.popleft()
            try:
                raise_if_stopped()
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class Allowance:
    """Limits the bytes that are in flight. A request that is larger than the limit runs alone."""

    def __init__(self, size: int) -> None:
        self.size, self._taken = size, 0
        self._returned = threading.Condition()

    def take(self, size: int) -> None:
        with self._returned:
            while self._taken and self._taken + size > self.size:
                raise_if_stopped()
                self._returned.wait(PULSE_SECONDS)
            self._taken += size

    def give(self, size: int) -> None:
        with self._returned:
            self._taken -= size
            self._returned.notify_all()
