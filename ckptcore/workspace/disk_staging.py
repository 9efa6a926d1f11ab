"""Staging on a file system, where one rename publishes."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ckptcore.containers import manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import StorageError, some
from ckptcore.storage import linux, lock, mounts, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.local import LocalStore, draft_in, flush_folder
from ckptcore.util.sizes import format_size
from ckptcore.workspace.plan_store import Plan, Workspace
from ckptcore.workspace.staging import Staging

# gcsfuse says EMFILE, and Mountpoint EPERM or ENOSYS.
_NO_RENAME = (errno.EMFILE, errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL)
# The user is not in the group, a rootless container has no id for it, or the disk has no owners.
_NO_OWNERS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


class DiskStaging(Staging):
    records = ("previous",)

    @property
    def previous(self) -> str:
        """Where the old export lies between the two renames that replace it."""
        return urls.join(self.url, "previous")

    def _is_root(self) -> bool:
        return os.path.ismount(self.dest)

    def contents(self) -> dict[str, Entry]:
        """List the destination's files. Symlinks and empty folders count as files."""
        if os.path.lexists(self.dest) and not os.path.isdir(self.dest):
            raise StorageError(f"{self.dest} is a file.", "Give the name of a folder to create.")
        paths = _leaves(self.dest) if os.path.isdir(self.dest) else ()
        return {os.path.relpath(path, self.dest): Entry(path, 0, "", 0) for path in paths}

    def claim(self) -> lock.Lock:
        self._refuse_link()
        return super().claim()

    def _refuse_link(self) -> None:
        if os.path.islink(self.url):
            raise StorageError(
                f"{self.url} is a symlink, where ckptflow stages exports.", "Remove it."
            )

    def release(self, held: lock.Lock) -> None:
        held.release()
        with suppress(OSError):  # the folder stays if it holds work to resume, or a new run's lock
            os.rmdir(self.url)

    def check_able(self) -> None:
        self._refuse_link()
        first, second = draft_in(self.url), draft_in(self.url)
        try:
            with suppress(FileNotFoundError):  # another run has removed the staging folder
                os.makedirs(first)
                open(urls.join(first, "file"), "xb").close()
                self._try_rename(first, second)
        finally:
            self.store.remove(first)
            self.store.remove(second)
            with suppress(OSError):
                os.rmdir(self.url)

    def _try_rename(self, folder: str, name: str) -> None:
        try:
            os.rename(folder, name)
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            raise StorageError(
                f"The file system of {self.dest} cannot rename a folder, which publishing needs.",
                f"If it is a mounted bucket, write to its URL: {mounts.url_of(self.dest)}",
            ) from error

    def prepare(self, workspace: Workspace, plan: Plan, staged: int) -> Workspace:
        needed, free = plan.summary.size - staged, shutil.disk_usage(self.url).free
        if needed > free:
            raise StorageError(
                f"Not enough space: the export needs {format_size(needed)} more, and the disk of "
                f"{urls.parent(self.url)} has {format_size(free)} free. Nothing was written.",
                "Free some space, or choose another destination.",
            )
        return workspace

    def keep_only(self, folder: str, wanted: set[str]) -> int:
        """Remove all but the `wanted` regular files, without following a symlink.

        A run that died after publishing left the old export here, and its links may lead anywhere.
        """
        size = 0
        for path in list(_leaves(folder)):
            if path in wanted and stat.S_ISREG((status := os.lstat(path)).st_mode):
                size += status.st_size
            else:
                self.store.remove(path)
                with suppress(OSError):  # the folders that this has emptied
                    os.removedirs(urls.parent(path))
        return size

    def publish(
        self,
        workspace: Workspace,
        plan: Plan,
        staged: manifest.Manifest,
        old: dict[str, Entry],
        pool: WorkerPool,
    ) -> None:
        export = workspace.export
        self._check_sizes(export, staged)
        if os.path.isdir(self.dest):
            _inherit_access(self.dest, export)
        for folder, _, _ in os.walk(export):
            flush_folder(folder)
        if not old:
            os.rename(export, self.dest)
        elif not linux.exchange(export, self.dest):
            os.rename(self.dest, self.previous)
            try:
                os.rename(export, self.dest)
            finally:
                self.recover(pool)
        flush_folder(urls.parent(self.dest))
        self._check_sizes(self.dest, staged)

    def _check_sizes(self, folder: str, found: manifest.Manifest) -> None:
        sizes = {urls.join(folder, name): each["size"] for name, each in found["files"].items()}
        present = self.store.stat_all(sizes)
        if wrong := [u for u, size in sizes.items() if u not in present or present[u].size != size]:
            raise StorageError(
                f"{some(wrong)} changed or vanished after it was verified. Something else is "
                "writing there."
            )

    def recover(self, pool: WorkerPool) -> bool:
        if self.only_copy() and not self.contents():
            os.rename(self.previous, self.dest)
        return False

    def only_copy(self) -> str | None:
        is_replaced = not any(os.path.isdir(urls.join(w, "export")) for w in self.workspaces())
        return self.previous if os.path.isdir(self.previous) and not is_replaced else None


class TemporaryStaging(DiskStaging):
    """Staging in a temporary folder, to verify an export again at a read-only destination."""

    def __init__(self, dest: str, refusal: Exception) -> None:
        self.dest, self._refusal = dest, refusal
        self.url = tempfile.mkdtemp(prefix="ckptflow-")
        self.store = LocalStore()

    def prepare(self, workspace: Workspace, plan: Plan, staged: int) -> Workspace:
        raise self._refusal


def _leaves(folder: str) -> Iterator[str]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        inner = list(_leaves(entry.path)) if entry.is_dir(follow_symlinks=False) else []
        yield from inner or [entry.path]


def _inherit_access(old: str, new: str) -> None:
    """Give `new` the group and mode of `old`, plus the owner's rights that a rename needs."""
    status = os.stat(old)
    for change in (
        partial(os.chown, new, -1, status.st_gid),
        partial(os.chmod, new, stat.S_IMODE(status.st_mode) | stat.S_IRWXU),
    ):
        try:
            change()
        except OSError as error:
            if error.errno not in _NO_OWNERS:
                raise
