"""The hidden folder beside a destination, in which its export is built.

How that export becomes visible depends on the storage: see `DiskStaging` and `StoreStaging`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, StorageError, concerning, some
from ckptcore.storage import lock, store, urls
from ckptcore.storage.base import Entry
from ckptcore.workspace.plan_store import Plan, Workspace

SUFFIX = ".ckptflow"

_WORKSPACE = re.compile(r"[0-9a-f]{32}-[0-9]+\.[0-9][\w.+]*")  # a fingerprint and a version
_DRAFT = re.compile(r"\.[0-9a-f]{16}\.part")
_IN_WORKSPACE = {"plan", "receipts", "drafts", "export", "placed", "running"}


class Staging(ABC):
    """Anybody can make a folder of this name, so only what has our names in it is ever removed."""

    records: ClassVar[tuple[str, ...]]  # what publishing keeps beside the workspaces

    def __init__(self, dest: str) -> None:
        self.dest, self.store = urls.real(dest), store(dest)
        if self._is_root():
            raise OptionError(
                f"{dest} is the root of a disk or bucket, which cannot appear all at once. "
                "Give a folder inside it."
            )
        self.url = urls.join(urls.parent(self.dest), f".{urls.name(self.dest)}{SUFFIX}")

    @abstractmethod
    def _is_root(self) -> bool: ...

    @abstractmethod
    def contents(self) -> dict[str, Entry]:
        """The files at the destination by relative name, but for those of an unfinished export."""

    @abstractmethod
    def prepare(self, workspace: Workspace, plan: Plan, staged: int) -> Workspace:
        """Decide where the files are written. `staged` bytes of them are there already."""

    @abstractmethod
    def publish(
        self, workspace: Workspace, plan: Plan, old: dict[str, Entry], pool: WorkerPool
    ) -> None:
        """Put the verified export in place of the `old` contents, and see that it has arrived."""

    @abstractmethod
    def recover(self, pool: WorkerPool) -> bool:
        """Mend what a run left that died while publishing. True if its export is now published."""

    @abstractmethod
    def only_copy(self) -> str | None:
        """The folder in here that has the only copy of a model, since publishing broke off."""

    def refuse_unreadable(self) -> None:  # noqa: B027
        """Raise if the staging folder holds work that only another version can finish."""

    def claim(self) -> lock.Lock:
        """Lock the destination for this run."""
        self.refuse_unreadable()
        with concerning(f"{self.dest} is taken"):
            self.held = lock.acquire(self.url)
        return self.held

    def release(self, held: lock.Lock) -> None:
        held.release()

    def check_able(self) -> None:  # noqa: B027
        """Raise if this storage cannot publish, before anything is written."""

    def workspaces(self) -> list[str]:
        return [e.url for e in self.store.entries(self.url).values() if self._is_workspace(e)]

    def _is_workspace(self, entry: Entry) -> bool:
        if not entry.is_folder or not _WORKSPACE.fullmatch(urls.name(entry.url)):
            return False
        return all(n in _IN_WORKSPACE or _DRAFT.fullmatch(n) for n in self.store.entries(entry.url))

    def ours(self) -> list[str]:
        """What may be removed, in a safe order. Without a workspace, a record is not ours."""
        entries, workspaces = self.store.entries(self.url), self.workspaces()
        records = [entries[name].url for name in self.records if workspaces and name in entries]
        return [*records, *workspaces, *(e.url for n, e in entries.items() if _DRAFT.fullmatch(n))]

    def foreign(self) -> Iterator[str]:
        ours = self.ours()
        for name, entry in self.store.entries(self.url).items():
            if entry.url not in ours and not lock.is_lock(entry):
                yield name

    def refuse_namesakes(self) -> None:
        """Once this run has a workspace here, they would pass for ours."""
        if found := [name for name in self.foreign() if name in self.records]:
            raise StorageError(
                f"{self.url} holds {some(found)}, which ckptflow did not put there. Move it away."
            )

    def clear(self, keep: str | None = None) -> None:
        """Remove all that is ours, but for the lock and the workspace `keep`."""
        for url in self.ours():
            if url != keep:
                self.store.remove(url)

    @abstractmethod
    def keep_only(self, folder: str, wanted: set[str]) -> int:
        """Remove from a workspace's `folder` all but the `wanted` files, and add up their sizes."""
