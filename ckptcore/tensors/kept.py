"""What the threads of one reader keep for each other while they quantize."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from ckptcore.tensors.scratch import Array


class KeptArrays:
    """Arrays that will be wanted again, as far as `limit` bytes allow. The oldest go first."""

    def __init__(self, limit: int) -> None:
        self._room, self._lock = limit, threading.Lock()
        self._arrays: dict[Hashable, Array] = {}

    def get(self, key: Hashable) -> Array | None:
        return self._arrays.get(key)

    def put(self, key: Hashable, array: Array) -> None:
        with self._lock:
            if key not in self._arrays:
                self._arrays[key] = array
                self._room -= array.nbytes
            while self._room < 0:
                self._room += self._arrays.pop(next(iter(self._arrays))).nbytes

    def drop(self, key: Hashable) -> None:
        with self._lock:
            if key in self._arrays:
                self._room += self._arrays.pop(key).nbytes


@dataclass
class _Result:
    value: float | None = None
    working: threading.Lock = field(default_factory=threading.Lock)


class SharedResults:
    """Numbers that several threads need at once, so each thread works out some of them."""

    def __init__(self) -> None:
        self._results: dict[Hashable, list[_Result]] = {}

    def get(self, key: Hashable, jobs: Sequence[Callable[[], float]]) -> list[float]:
        results = self._results.setdefault(key, [_Result() for _ in jobs])
        for wait in (False, True):
            for job, result in zip(jobs, results, strict=True):
                if result.value is None and result.working.acquire(wait):
                    try:
                        result.value = job() if result.value is None else result.value
                    finally:
                        result.working.release()
        return [result.value for result in results if result.value is not None]
