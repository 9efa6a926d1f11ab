"""Locks a folder for one run at a time. The lock of a dead run frees itself."""

import errno
import fcntl
import json
import os
import re
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

from ckptcore.errors import BusyError, Stopped
from ckptcore.storage import read_bytes, store, urls
from ckptcore.storage.background import stopping_on
from ckptcore.storage.base import Entry
from ckptcore.util.periodic import every

LEASE_SECONDS = 60  # six renewals may fail before another machine takes the holder for dead
PREFIX = "lock"
_LEASE = re.compile(rf"{PREFIX}\.([0-9]+)")
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # Lustre and some NFS mounts
_TRIES, _PAUSE_SECONDS = 5, 0.02  # outlasts `is_held`, and a holder that is just leaving
_LEASE_BYTES = 512  # fixed, since a renewal may come between a reader's stat and its read

_WAIT = "Wait for that run."

_tokens: set[str] = set()  # of the leases that this process holds


class Lock(Protocol):
    def check(self) -> None:
        """Raise unless this run still holds the lock."""

    def release(self) -> None: ...


def acquire(folder: str) -> Lock:
    """Lock `folder`, creating it if need be, or raise `BusyError`.

    A disk gets a lease too: on Lustre and NFS, `flock` may succeed on every node at once.
    """
    if not urls.is_local(folder):
        return _Lease(folder)
    try:
        kernel = _KernelLock(folder)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # A run on another machine may have flock but no lease yet. That run finds its lock gone.
        _refuse_live_lease(folder)
        store(folder).remove(urls.join(folder, PREFIX))
        return _Lease(folder)
    try:
        return _Both(kernel, _Lease(folder))
    except BaseException:
        kernel.release(is_ours=False)
        raise


def is_lock(entry: Entry) -> bool:
    name = urls.name(entry.url)
    return not entry.is_folder and (
        bool(_LEASE.fullmatch(name)) or (name, entry.size) == (PREFIX, 0)
    )


def is_held(folder: str) -> bool:
    """Whether a live run has the lock. Changes nothing."""
    try:
        _refuse_live_lease(folder)
        if urls.is_local(folder):
            with open(urls.join(folder, PREFIX), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BusyError, BlockingIOError):
        return True
    except OSError as error:
        if error.errno not in (errno.ENOENT, *_NO_FLOCK):
            raise
    return False


def this_machine() -> str:
    """Identify this host and its namespace of process ids. Containers may share a host name."""
    try:
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()


def is_dead(machine: str, pid: int) -> bool:
    """Whether the process is known to have ended. Nothing is known of another machine's."""
    if machine != this_machine():
        return False
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat", "rb") as status:  # in a container, nobody may reap it
            return status.read().rpartition(b")")[2].split()[0] == b"Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


class _KernelLock:
    def __init__(self, folder: str) -> None:
        self._path = urls.join(folder, PREFIX)
        for _ in range(_TRIES - 1):
            with suppress(FileNotFoundError, BusyError):
                self._take(folder)
                return
            time.sleep(_PAUSE_SECONDS)
        self._take(folder)

    def _take(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._is_current():  # the last holder may have removed it meanwhile
                    return
            raise BusyError("another run is writing it.", _WAIT)
        except BaseException:
            os.close(self._descriptor)
            raise

    def _is_current(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if not self._is_current():
            raise BusyError(
                f"{self._path} was removed during this run.", "Run the same command again."
            )

    def release(self, is_ours: bool = True) -> None:
        """Unlock. Without `is_ours` the lock file stays, since it belongs to the lease's holder."""
        with suppress(OSError):
            if is_ours and self._is_current():
                os.unlink(self._path)
        os.close(self._descriptor)


class _Both(NamedTuple):
    kernel: _KernelLock
    lease: "_Lease"

    def check(self) -> None:
        self.kernel.check()
        self.lease.check()

    def release(self) -> None:
        try:
            self.lease.release()
        finally:
            self.kernel.release()


def _lease_url(folder: str, generation: int) -> str:
    return urls.join(folder, f"{PREFIX}.{generation}")


def _generations(folder: str) -> list[int]:
    return [
        int(found[1]) for found in map(_LEASE.fullmatch, store(folder).entries(folder)) if found
    ]


def _refuse_live_lease(folder: str) -> list[int]:
    """Raise if a live run has a lease on `folder`. Return the generations of the stale leases."""
    found = _generations(folder)
    url = _lease_url(folder, max(found, default=0))
    if not found or (entry := store(url).stat(url)) is None:
        return found
    try:
        token, machine, pid, renewed = json.loads(read_bytes(url) or b"")
    except ValueError:  # still being written, or its writer died doing so
        token, machine, pid, renewed = "", "unknown", 0, entry.modified
    left = renewed + LEASE_SECONDS - time.time()
    is_let_go = (machine, pid) == (this_machine(), os.getpid()) and token not in _tokens
    if left > 0 and not is_let_go and not is_dead(machine, pid):
        raise BusyError(
            f"another run is writing it (process {pid} on {machine}). "
            f"If that run has died, its lock ends in {left:.0f} s.",
            _WAIT,
        )
    return found


class _Lease:
    """A file `lock.N` that its holder renews. Whoever creates `lock.N+1` takes over a stale one."""

    def __init__(self, folder: str) -> None:
        self._folder, self._store = folder, store(folder)
        self._token = os.urandom(8).hex()
        self._ended, self._renewing = threading.Event(), ExitStack()
        self._store.make_folder(folder)
        stale = _refuse_live_lease(folder)
        self._url = _lease_url(folder, max(stale, default=0) + 1)
        _tokens.add(self._token)
        try:
            if not self._store.write_new(self._url, self._content()):
                raise BusyError("another run has just begun to write it.", _WAIT)
            for generation in stale:
                self._store.remove(_lease_url(folder, generation))
        except BaseException:
            _tokens.remove(self._token)
            raise
        self._renewing.enter_context(every(LEASE_SECONDS / 6, self._renew))

    def _content(self) -> bytes:
        fields = [self._token, this_machine(), os.getpid(), time.time()]
        return json.dumps(fields).encode().ljust(_LEASE_BYTES)

    def _renew(self) -> None:
        with suppress(OSError, BusyError, Stopped), stopping_on(self._ended):
            self.check()
            self._store.write_bytes(self._url, self._content())

    def check(self) -> None:
        newest = _lease_url(self._folder, max(_generations(self._folder), default=0))
        if self._token.encode() not in (read_bytes(newest) or b""):
            raise BusyError(f"Another run took over {self._folder} while this one was silent.")

    def release(self) -> None:
        self._ended.set()
        self._renewing.close()
        _tokens.discard(self._token)
        with suppress(OSError, BusyError, Stopped):
            self.check()
            self._store.remove(self._url)
