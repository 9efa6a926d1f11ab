"""The hidden folder beside a destination, in which its export is built.

How that export becomes visible depends on the storage: see `DiskStaging`, `StoreStaging` and
`HubStaging`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import ClassVar

from ckptcore.containers.manifest import Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, StorageError, concerning, some
from ckptcore.report import Message
from ckptcore.storage import lock, store, urls
from ckptcore.storage.base import Entry
from ckptcore.workspace.plan_store import Plan, Workspace

SUFFIX = ".ckptflow"

_WORKSPACE = re.compile(r"[0-9a-f]{32}-[0-9]+\.[0-9][\w.+]*")  # a fingerprint and a version
_DRAFT = re.compile(r"\.[0-9a-f]{16}\.part")
_IN_WORKSPACE = {"plan", "receipts", "drafts", "export", "placed", "running"}


class Staging(ABC):
    """The staging folder of one destination.

    Anybody can make a folder of this name, so only entries with ckptflow's own names are removed.
    """

    records: ClassVar[tuple[str, ...]]  # what publishing keeps beside the workspaces
    keeps_other_files = False  # whether `contents` has only the model, and all else stays

    def __init__(self, dest: str) -> None:
        self.dest, self.store = urls.real(dest), store(dest)
        if self._is_root():
            raise OptionError(
                f"{dest} is the root of a disk or bucket, which cannot appear all at once.",
                "Give a folder inside it.",
            )
        self.url = urls.join(urls.parent(self.dest), f".{urls.name(self.dest)}{SUFFIX}")

    @abstractmethod
    def _is_root(self) -> bool: ...

    @abstractmethod
    def contents(self) -> dict[str, Entry]:
        """List the destination's files by relative name, without an unfinished export's files."""

    @abstractmethod
    def prepare(self, workspace: Workspace, plan: Plan, staged: int) -> Workspace:
        """Decide where the files are written. `staged` bytes of the files are written already."""

    @abstractmethod
    def publish(
        self,
        workspace: Workspace,
        plan: Plan,
        staged: Manifest,
        old: dict[str, Entry],
        pool: WorkerPool,
    ) -> None:
        """Replace the `old` contents by the verified export, and check that it has arrived."""

    @abstractmethod
    def recover(self, pool: WorkerPool) -> bool:
        """Recover from a run that died while publishing. Return whether its export is now live."""

    @abstractmethod
    def only_copy(self) -> str | None:
        """The staged folder that holds the only copy of a model, if publishing broke off."""

    def warnings(self, old: Collection[str], new: Collection[str]) -> Iterator[Message]:
        """Say what a user may not expect when the files `new` replace the files `old`."""
        return iter(())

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
        """List what may be removed, in a safe order. A record without a workspace is foreign."""
        entries, workspaces = self.store.entries(self.url), self.workspaces()
        records = [entries[name].url for name in self.records if workspaces and name in entries]
        return [*records, *workspaces, *(e.url for n, e in entries.items() if _DRAFT.fullmatch(n))]

    def foreign(self) -> Iterator[str]:
        ours = self.ours()
        for name, entry in self.store.entries(self.url).items():
            if entry.url not in ours and not lock.is_lock(entry):
                yield name

    def refuse_namesakes(self) -> None:
        """Refuse foreign entries with a record's name. Beside a workspace they would be removed."""
        if found := [name for name in self.foreign() if name in self.records]:
            raise StorageError(
                f"{self.url} holds {some(found)}, which ckptflow did not put there.",
                "Move it away.",
            )

    def clear(self, keep: str | None = None) -> None:
        """Remove all that ckptflow has put here, except the lock and the workspace `keep`."""
        for url in self.ours():
            if url != keep:
                self.store.remove(url)

    @abstractmethod
    def keep_only(self, folder: str, wanted: set[str]) -> int:
        """Remove from a workspace's `folder` all but the `wanted` files, and add up their sizes."""
