"""Arrays that are needed for a moment, and views of their memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ckptcore.tensors.boxes import Shape
from ckptcore.util.heap import return_free_memory

Array: TypeAlias = NDArray[Any]


class _Spare:
    """The memory that one thread has used before."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []


_of_all_threads: WeakSet[_Spare] = WeakSet()
_listing = threading.Lock()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.spare = _Spare()
        with _listing:
            _of_all_threads.add(self.spare)


_thread = _PerThread()


@contextmanager
def scratch(shape: Shape, dtype: Any) -> Iterator[Array]:
    """Lend an uninitialised array from this thread's spare memory, since fresh pages are slow."""
    size = prod(shape) * np.dtype(dtype).itemsize
    spare = _thread.spare.arrays
    memory = spare.pop() if spare else None
    if memory is None or len(memory) < size:
        memory = np.empty(size, np.uint8)
    yield memory[:size].view(dtype).reshape(shape)
    # After an error the memory is not reused, since an abandoned request may still write to it.
    spare.append(memory)


def drop_spare_memory() -> None:
    """Free the spare memory of all threads. An array that is lent out stays valid."""
    with _listing:
        for spare in _of_all_threads:
            spare.arrays = []
    return_free_memory()


@contextmanager
def contiguous(out: Array) -> Iterator[Array]:
    """Lend a contiguous array to fill in place of `out`, which gets its contents afterwards."""
    if out.flags.c_contiguous:
        yield out
        return
    with scratch(out.shape, out.dtype) as target:
        yield target
        out[...] = target


def bytes_of(array: Array) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def span_of(matrix: Array) -> memoryview:
    """The memory from the first to the last of a matrix's rows, which are contiguous."""
    size = (len(matrix) - 1) * matrix.strides[0] + matrix[0].nbytes
    return as_strided(matrix[0].view(np.uint8), (size,), (1,)).data
