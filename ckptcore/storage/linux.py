"""System calls and flags that Python lacks. Each is only a gain, so elsewhere it does nothing."""

import ctypes
import errno
import os
import sys
from collections.abc import Callable
from ctypes import c_int64

_LIBC = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE, _SYNC_FILE_RANGE_WRITE = -100, 2, 2
_RWF_DONTCACHE = 0x80 if sys.platform == "linux" else 0


def uncached(call: Callable[..., int], descriptor: int, buffer: memoryview, offset: int) -> int:
    """`os.preadv` or `os.pwritev`, taking no new page of the cache for longer than the IO lasts."""
    try:
        return call(descriptor, [buffer], offset, _RWF_DONTCACHE)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # before Linux 6.14, and on NFS
            raise
    except NotImplementedError:
        pass
    return call(descriptor, [buffer], offset)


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
    """Have the disk start on a range now, so that the closing fsync finds little to do."""
    if hasattr(_LIBC, "sync_file_range"):
        _LIBC.sync_file_range(descriptor, c_int64(offset), c_int64(size), _SYNC_FILE_RANGE_WRITE)


def exchange(first: str, second: str) -> bool:
    """Swap two folders in one step. False if the system cannot."""
    return hasattr(_LIBC, "renameat2") and not _LIBC.renameat2(
        _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    )
