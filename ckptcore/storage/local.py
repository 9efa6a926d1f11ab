"""The local file system, through positioned reads and writes."""

import errno
import os
import shutil
import stat
import threading
import time
from contextlib import suppress

from ckptcore.storage import linux, mounts, urls
from ckptcore.storage.background import Allowance
from ckptcore.storage.base import Entry, File, Sink, Store
from ckptcore.storage.paging import Paging
from ckptcore.util.sizes import KiB, MiB

_LEAST_UNCACHED = 256 * KiB  # a smaller read would drop pages that its neighbours need
_UNFLUSHED = 64 * MiB  # per file: enough to keep a disk busy, and no signal waits long for fsync
_OWN_DISKS = {"btrfs", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_SMALLEST_CHECKED_FILE = MiB  # a smaller file costs nothing to read back when it is finished
_TICK_NS = 20_000_000


class LocalFile(File):
    """An open local file. It closes with its last reference, so a cache may drop it mid-read."""

    def __init__(self, url: str, descriptor: int, once: bool = False) -> None:
        self.url, self._descriptor, self._once = url, descriptor, once

    def __del__(self) -> None:
        os.close(self._descriptor)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            try:
                if self._once and len(buffer) >= _LEAST_UNCACHED:
                    count = linux.uncached(
                        os.preadv, self._descriptor, buffer[done:], offset + done
                    )
                else:
                    count = os.preadv(self._descriptor, [buffer[done:]], offset + done)
            except OSError as error:
                error.filename = self.url
                raise
            if not count:
                raise self.cut_short(offset + len(buffer))
            done += count

    def read_spaced(self, offset: int, memory: memoryview, length: int, pitch: int) -> None:
        if not linux.read_spaced(self._descriptor, offset, memory, length, pitch):
            super().read_spaced(offset, memory, length, pitch)  # the slow way raises the cause

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        return data if len(data) == size else super().read(offset, size)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.read_back = memoryview(bytearray(MiB))


_thread = _PerThread()


class LocalSink(Sink):
    """Writes a draft, and renames it when it is whole.

    On this machine's own disks a later read would be served by the same page cache. So each
    stretch is read back at once, while it is in the CPU's cache and other threads are writing.
    """

    _paging = Paging()  # shared by all files, as the page cache is

    def __init__(self, url: str, size: int, scratch: str) -> None:
        # The draft has a random name, since a cluster may run one task twice at the same time.
        self._url, self._draft = url, draft_in(scratch)
        kind = mounts.kind_of(scratch)
        self._reads_back = kind in _OWN_DISKS and size >= _SMALLEST_CHECKED_FILE
        self._is_in_memory = kind == "tmpfs"
        access = os.O_RDWR if self._reads_back else os.O_WRONLY
        self._descriptor = os.open(self._draft, access | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if not self._is_in_memory:  # on tmpfs it allocates all pages, while every thread waits
                linux.reserve(self._descriptor, size)
        except OSError:
            self.discard()
            raise

    def write(self, offset: int, data: memoryview) -> None:
        if self._is_in_memory:  # so nothing is flushed, and no page can be recycled
            self._put(offset, data, recycling=False)
            self._read_back(offset, data)
            return
        recycling = self._paging.recycles()
        started, cpu_started = time.monotonic(), linux.thread_time()
        self._put(offset, data, recycling)
        cpu_seconds = linux.thread_time() - cpu_started
        self._read_back(offset, data)
        linux.start_flush(self._descriptor, offset, len(data))
        if offset >= _UNFLUSHED:
            linux.await_flush(self._descriptor, offset - _UNFLUSHED, len(data))
        self._paging.note(recycling, len(data), time.monotonic() - started, cpu_seconds)

    def _put(self, offset: int, data: memoryview, recycling: bool) -> None:
        done = 0
        while done < len(data):
            if recycling:
                done += linux.uncached(os.pwritev, self._descriptor, data[done:], offset + done)
            else:
                done += os.pwrite(self._descriptor, data[done:], offset + done)

    def _read_back(self, offset: int, data: memoryview) -> None:
        if self._reads_back and not linux.holds(self._descriptor, offset, data, _thread.read_back):
            self._reads_back = False  # the verify stage will find the fault, and name the tensor

    def commit(self) -> None:
        if self._reads_back:
            # Backdate mtime by a tick of the clock, so that any later write changes the stamp.
            status = os.fstat(self._descriptor)
            os.utime(self._descriptor, ns=(status.st_atime_ns, status.st_mtime_ns - _TICK_NS))
        os.fsync(self._descriptor)
        self._close()
        os.rename(self._draft, self._url)
        if self._reads_back:
            self.verified_stamp = _stamp(os.stat(self._url))

    def discard(self) -> None:
        self._close()
        with suppress(OSError):
            os.unlink(self._draft)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class LocalStore(Store):
    def stat(self, url: str) -> Entry | None:
        try:
            status = os.stat(url)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                return None
            raise
        is_folder = stat.S_ISDIR(status.st_mode)
        if not is_folder and not stat.S_ISREG(status.st_mode):
            return None  # opening a pipe would block for ever
        return Entry(url, status.st_size, _stamp(status), status.st_mtime, is_folder)

    def entries(self, url: str) -> dict[str, Entry]:
        try:
            names = sorted(os.listdir(url))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {name: entry for name in names if (entry := self.stat(urls.join(url, name)))}

    def open(self, url: str, once: bool = False) -> File:
        return LocalFile(url, os.open(url, os.O_RDONLY), once)

    def create(self, url: str, size: int, scratch: str, allowance: Allowance) -> Sink:
        return LocalSink(url, size, scratch)

    def write_bytes(self, url: str, data: bytes) -> None:
        draft = draft_in(urls.parent(url))
        _write_exclusively(draft, data)
        os.rename(draft, url)

    def write_new(self, url: str, data: bytes) -> bool:
        """Write a draft and hard-link it, where links exist, so that the file is never empty."""
        draft = draft_in(urls.parent(url))
        try:
            _write_exclusively(draft, data)
            try:
                os.link(draft, url)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                _write_exclusively(url, data)
        except FileExistsError:
            return False
        finally:
            self.remove(draft)
        return True

    def make_folder(self, url: str) -> None:
        os.makedirs(url, exist_ok=True)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(url).st_mode):
                shutil.rmtree(url)
            else:
                os.unlink(url)


def _stamp(status: os.stat_result) -> str:
    """The stamp includes ctime, because tools that restore mtime cannot restore ctime."""
    return f"{status.st_mtime_ns}:{status.st_ctime_ns}"


def _write_exclusively(path: str, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)


def draft_in(folder: str) -> str:
    """Make a random name in `folder` for a file that is not finished yet."""
    return urls.join(folder, f".{os.urandom(8).hex()}.part")


def flush_folder(path: str) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have no such call
            raise
    finally:
        os.close(descriptor)
