"""One run at a time per folder. A dead holder's lock frees itself."""

import errno
import fcntl
import json
import os
import socket
import time
from contextlib import ExitStack, suppress
from typing import Protocol

from ckptcore.errors import BusyError
from ckptcore.storage import read_bytes, store, urls
from ckptcore.ticking import every

LEASE_SECONDS = 60  # six renewals may fail before another machine takes the holder for dead
PREFIX = "lock"


class Lock(Protocol):
    def check(self) -> None:
        """Raise unless the lock is still ours."""

    def release(self) -> None: ...


def acquire(folder: str) -> Lock:
    """Lock `folder`, creating it if need be, or raise `BusyError`."""
    if store(folder).is_local:
        try:
            return _KernelLock(folder)
        except OSError as error:
            # Lustre and some NFS mounts come without locks.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
    return _Lease(folder)


def this_machine() -> str:
    """Names the space in which process ids mean something: containers may share a host name."""
    try:
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()


def is_dead(machine: str, pid: int) -> bool:
    """True only if the process is known to be gone."""
    if machine != this_machine():
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class _KernelLock:
    def __init__(self, folder: str) -> None:
        self._path = urls.join(folder, PREFIX)
        while not self._take(folder):
            pass

    def _take(self, folder: str) -> bool:
        """False if the last holder removed the file between our opening and locking it."""
        try:
            os.makedirs(folder, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if os.path.isdir(urls.parent(folder)) and not os.path.islink(self._path):
                return False
            raise
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_current():
                return True
        except OSError as error:
            os.close(self._descriptor)
            if isinstance(error, BlockingIOError):
                raise BusyError("another run is writing it. Wait for that run.") from None
            raise
        os.close(self._descriptor)
        return False

    def _is_current(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if not self._is_current():
            raise BusyError(f"{self._path} was removed during this run. Run it again.")

    def release(self) -> None:
        with suppress(OSError):
            if self._is_current():
                os.unlink(self._path)
        os.close(self._descriptor)


class _Lease:
    """A file `lock.N` that its holder renews. Whoever creates `lock.N+1` takes over a stale one."""

    def __init__(self, folder: str) -> None:
        self._folder, self._store = folder, store(folder)
        self._token = os.urandom(8).hex()
        self._store.make_folder(folder)
        stale = self._generations()
        if stale:
            self._refuse_if_held(self._url(max(stale)))
        self._generation = max(stale, default=0) + 1
        if not self._store.write_new(self._url(self._generation), self._content()):
            raise BusyError("another run has just begun to write it. Wait for that run.")
        for generation in stale:
            self._store.remove(self._url(generation))
        self._renewing = ExitStack()
        self._renewing.enter_context(every(LEASE_SECONDS / 6, self._renew))

    def _url(self, generation: int) -> str:
        return urls.join(self._folder, f"{PREFIX}.{generation}")

    def _generations(self) -> list[int]:
        parts = (name.partition(".") for name in self._store.entries(self._folder))
        return [int(number) for stem, _, number in parts if stem == PREFIX and number.isdigit()]

    def _content(self) -> bytes:
        return json.dumps([self._token, this_machine(), os.getpid(), time.time()]).encode()

    def _refuse_if_held(self, url: str) -> None:
        entry = self._store.stat(url)
        if entry is None:
            return
        try:
            _, machine, pid, renewed = json.loads(read_bytes(url) or b"")
        except ValueError:  # still being written, or its writer died doing so
            machine, pid, renewed = "unknown", 0, entry.modified
        left = renewed + LEASE_SECONDS - time.time()
        if left > 0 and not is_dead(machine, pid):
            raise BusyError(
                f"another run is writing it (process {pid} on {machine}). Wait for that run; "
                f"if it has died, its lock ends in {left:.0f} s."
            )

    def _renew(self) -> None:
        with suppress(OSError, BusyError):
            self.check()
            self._store.write_bytes(self._url(self._generation), self._content())

    def check(self) -> None:
        newest = max(self._generations(), default=0)
        if self._token.encode() not in (read_bytes(self._url(newest)) or b""):
            raise BusyError(f"Another run took over {self._folder} while this one was silent.")

    def release(self) -> None:
        self._renewing.close()
        with suppress(OSError, BusyError):
            self.check()
            self._store.remove(self._url(self._generation))
