"""Linux system calls and flags that Python lacks. Callers work without them on other systems."""

import ctypes
import errno
import os
import sys
import time
from array import array
from collections.abc import Callable
from ctypes import c_int64, c_long, c_size_t, c_void_p

_LIBC = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SYNC_FILE_RANGE_WAIT_BEFORE, _SYNC_FILE_RANGE_WRITE = 1, 2
_IOV_MAX = 1024
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP, errno.EPERM)
_RWF_DONTCACHE = 0x80 if sys.platform == "linux" else 0


def uncached(call: Callable[..., int], descriptor: int, buffer: memoryview, offset: int) -> int:
    """Call `os.preadv` or `os.pwritev` so that the data does not stay in the page cache."""
    try:
        return call(descriptor, [buffer], offset, _RWF_DONTCACHE)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # before Linux 6.14, and on NFS
            raise
    except NotImplementedError:
        pass
    return call(descriptor, [buffer], offset)


def read_spaced(descriptor: int, offset: int, memory: memoryview, length: int, pitch: int) -> bool:
    """Do `File.read_spaced` in a few system calls. Return whether all bytes were read.

    `os.preadv` needs a Python object per stretch, and that many objects start the garbage
    collector.
    """
    if not hasattr(_LIBC, "preadv"):
        return False
    base = _address(memory)
    addresses = range(base, base + len(memory) - length + 1, pitch)
    for first in range(0, len(addresses), _IOV_MAX):
        batch = addresses[first : first + _IOV_MAX]
        vectors = array("L", [length]) * (2 * len(batch))  # pairs of address and length
        vectors[::2] = array("L", batch)
        address, at = c_void_p(vectors.buffer_info()[0]), c_int64(offset + first * length)
        if _LIBC.preadv(descriptor, address, len(batch), at) != len(batch) * length:
            return False
    return True


def holds(descriptor: int, offset: int, data: memoryview, spare: memoryview) -> bool:
    """Whether a file has `data` at `offset`. Both buffers must be writable, and not empty.

    Python's `==` would hold the GIL while it compares.
    """
    expected, found = _address(data), c_void_p(_address(spare))
    for at in range(0, len(data), len(spare)):
        size = min(len(spare), len(data) - at)
        if os.preadv(descriptor, [spare[:size]], offset + at) != size:
            return False
        if _LIBC.memcmp(found, c_void_p(expected + at), c_size_t(size)):
            return False
    return True


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def thread_time() -> float:
    """Like `time.thread_time`, which may lose its core in the system call while it has the GIL."""
    spent = (c_long * 2)()
    _LIBC.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID, spent)
    return float(spent[0] + spent[1] / 1e9)


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's blocks at once, which halves the cost of writing them.

    `os.posix_fallocate` would write every block where the file system cannot do this.
    """
    failed = hasattr(_LIBC, "fallocate") and _LIBC.fallocate(
        descriptor, 0, c_int64(0), c_int64(size)
    )
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(code, os.strerror(code))


def start_flush(descriptor: int, offset: int, size: int) -> None:
    """Start writing a range to the disk, so that the closing fsync has little left to do."""
    _sync_range(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


def await_flush(descriptor: int, offset: int, size: int) -> None:
    _sync_range(descriptor, offset, size, _SYNC_FILE_RANGE_WAIT_BEFORE)


def _sync_range(descriptor: int, offset: int, size: int, flags: int) -> None:
    """Flush a range, and raise if a write failed. fsync would not report that failure again."""
    failed = hasattr(_LIBC, "sync_file_range") and _LIBC.sync_file_range(
        descriptor, c_int64(offset), c_int64(size), flags
    )
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code))


def exchange(first: str, second: str) -> bool:
    """Swap two folders in one step. Return False if the system cannot do that."""
    return hasattr(_LIBC, "renameat2") and not _LIBC.renameat2(
        _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    )
