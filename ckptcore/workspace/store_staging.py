"""Staging on an object store, which cannot rename.

For an empty destination, the weights go straight to their final names. Nothing loads them there
until the remaining files are copied. For an overwrite, all files are staged and then copied.
Once the journal is written, publishing is never undone: any later run finishes it.
"""

import logging
from contextlib import suppress
from functools import partial

from zlib_ng.zlib_ng import crc32

from ckptcore.containers import manifest
from ckptcore.containers.layout import Role
from ckptcore.containers.manifest import FileRecord, Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.readback import matches_record
from ckptcore.errors import StorageError, redact, some
from ckptcore.formats import detection
from ckptcore.report import Message
from ckptcore.storage import background, read_bytes, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.remote import ObjectStore, RemoteStore
from ckptcore.workspace import journal
from ckptcore.workspace.journal import Journal
from ckptcore.workspace.placed import PlacedFiles, identity
from ckptcore.workspace.plan_store import Plan, Workspace
from ckptcore.workspace.receipts import is_verified, read_findings
from ckptcore.workspace.staging import Staging

log = logging.getLogger(__name__)

PROBE = ".ckptflow-probe"
_COPIES_AT_ONCE = 4  # files; a large one is itself copied in several parts at once


class _Blocked(StorageError):
    """Somebody else's files are in the way."""


class _Lost(StorageError):
    """A file of the verified export is gone."""


class StoreStaging(Staging):
    records = (journal.NAME,)
    store: RemoteStore

    def _is_root(self) -> bool:
        return self.dest == urls.origin(self.dest)

    def refuse_unreadable(self) -> None:
        journal.refuse_unreadable(self.url, self.dest)

    def contents(self) -> dict[str, Entry]:
        # Some stores show an empty folder as an empty object.
        if (entry := self.store.stat(self.dest)) and not entry.is_folder and entry.size:
            raise StorageError(f"{self.dest} is a file.", "Give the name of a folder to create.")
        present = self._list_destination() if entry else {}
        if present and manifest.NAME not in present:
            for workspace in self.workspaces():
                for name in PlacedFiles(workspace, self.dest).files():
                    present.pop(name, None)
        return present

    def _list_destination(self) -> dict[str, Entry]:
        named = ((e.url.removeprefix(f"{self.dest}/"), e) for e in self.store.walk(self.dest))
        return {name: entry for name, entry in named if name != PROBE}

    def prepare(self, workspace: Workspace, plan: Plan, staged: int) -> Workspace:
        files = plan.summary.files
        if self.contents():
            self._probe(workspace)
            return workspace
        if plan.job.gate:
            return workspace  # the gate needs the whole export in one folder
        if not isinstance(self.store, ObjectStore):
            return workspace  # a stream may show under its name before it is whole
        if not any(file.role is Role.MARKER for file in files):
            return workspace  # a lone weights file loads as soon as it is there
        held_back = tuple(file.name for file in files if file.role is not Role.WEIGHTS)
        return workspace.model_copy(
            update={"held_back": (*held_back, manifest.NAME, manifest.CARD)}
        )

    def _probe(self, workspace: Workspace) -> None:
        """Prove that the credentials may copy to the destination and delete there."""
        staged, url = urls.join(workspace.drafts, PROBE), urls.join(self.dest, PROBE)
        self.store.write_bytes(staged, b"?")
        self.store.copy(Entry(staged, 1, "", 0), url, lambda upload: None)
        self.store.remove_files([url])

    def keep_only(self, folder: str, wanted: set[str]) -> int:
        present = list(self.store.walk(folder))
        self.store.remove_files([entry.url for entry in present if entry.url not in wanted])
        return sum(entry.size for entry in present if entry.url in wanted)

    def publish(
        self,
        workspace: Workspace,
        plan: Plan,
        staged: Manifest,
        old: dict[str, Entry],
        pool: WorkerPool,
    ) -> None:
        if old:
            self._probe(workspace)  # again, since rights and tokens may have run out
        held_back = (file for file in plan.summary.files if not workspace.is_in_place(file.name))
        begun = Journal(
            urls.name(workspace.folder),
            journal.steps_for(held_back),
            {name: identity(entry) for name, entry in old.items()},
        )
        begun.write(self.url)
        self._finish(begun, pool)

    def _journal(self) -> Journal | None:
        workspaces = self.workspaces()
        return journal.read(self.url, workspaces) if workspaces else None

    def only_copy(self) -> str | None:
        found = self._journal()
        return found and urls.join(self.url, found.workspace, "export")

    def recover(self, pool: WorkerPool) -> bool:
        if (found := self._journal()) is None:
            return False
        try:
            self._finish(found, pool)
        except (_Blocked, _Lost) as error:
            cause = f"An earlier run's publishing cannot be finished. {error.cause}"
            log.warning(Message(cause, error.remedy))
            return False
        log.warning(f"Finished publishing {redact(self.dest)}, which an earlier run had begun.")
        return True

    def _finish(self, begun: Journal, pool: WorkerPool) -> None:
        workspace = urls.join(self.url, begun.workspace)
        export, placed = urls.join(workspace, "export"), PlacedFiles(workspace, self.dest)
        try:
            records, present = _records(export), self._list_destination()
            old = [n for n, entry in present.items() if begun.old.get(n) == identity(entry)]
            verified = placed.files() - {name for step in begun.steps for name in step}
            arrived = self._find_arrived(records, present.keys() - old, verified, pool)
            if manifest.NAME not in arrived:
                staged = self._require_staged(
                    export, {n: records[n] for n in records.keys() - arrived}
                )
                self._refuse_foreign_files(present.keys() - old - arrived, records, export, begun)
                self.held.check()
                self._remove(old)
                for step in filter(None, begun.steps):
                    self.held.check()
                    wanted = {name: staged[name] for name in step if name not in arrived}
                    self._copy(wanted, records, placed, pool)
        except _Lost:
            self._close_journal()
            raise
        self.store.remove(placed.folder)
        self._close_journal()

    def _find_arrived(
        self, records: dict[str, FileRecord], names: set[str], verified: set[str], pool: WorkerPool
    ) -> set[str]:
        """Keep the `names` that have the export's content. The `verified` are not read again."""
        own = verified & names
        others = (names - own) & records.keys()
        return own | {
            n for n in others if matches_record(urls.join(self.dest, n), records[n], pool)
        }

    def _require_staged(self, export: str, records: dict[str, FileRecord]) -> dict[str, Entry]:
        present = {e.url.removeprefix(f"{export}/"): e for e in self.store.walk(export)}
        sizes = {name: entry.size for name, entry in present.items()}
        if lost := [name for name, record in records.items() if sizes.get(name) != record["size"]]:
            raise _Lost(f"{some(sorted(lost))} of {self.dest} was removed or replaced.")
        return present

    def _refuse_foreign_files(
        self, names: set[str], records: dict[str, FileRecord], export: str, begun: Journal
    ) -> None:
        """Refuse foreign files that a loader could read with the export. A README may stay."""
        if found := [n for n in sorted(names) if n in records or _is_loaded(n)]:
            is_whole = sum(map(len, begun.steps)) == len(records)
            where = f"is whole in {export}" if is_whole else f"waits in {self.url}"
            raise _Blocked(
                f"{self.dest} has files that are not ours: {some(found)}. The verified export "
                f"{where}.",
                f"Move those files away. Then `ckptflow clean {self.dest} --remove` publishes it.",
            )

    def _remove(self, old: list[str]) -> None:
        """Remove the old export in an order in which no remainder loads or looks finished."""
        first = [name for name in old if name == manifest.NAME]
        second = [name for name in old if name not in first and _is_index(name)]
        for names in (first, second, [name for name in old if name not in first + second]):
            self.store.remove_files([urls.join(self.dest, name) for name in names])

    def _copy(
        self,
        staged: dict[str, Entry],
        records: dict[str, FileRecord],
        placed: PlacedFiles,
        pool: WorkerPool,
    ) -> None:
        def copy(name: str) -> None:
            url = urls.join(self.dest, name)
            self.store.make_folder(urls.parent(url))
            if self.store.stat(url):
                raise _Blocked(f"{url} has appeared meanwhile, and is not ours.", "Move it away.")
            try:
                self.store.copy(staged[name], url, partial(placed.note_upload, name))
            except OSError:
                # Azure leaves an empty blob, which the next run would take for somebody else's.
                if (left := self.store.stat(url)) and not left.size:
                    self.store.remove_files([url])
                raise
            arrived = self.store.stat(url)
            with background.stopping_on(pool.stop):
                is_proven = is_verified(arrived, read_findings(placed.workspace, name))
                if not is_proven and not matches_record(url, records[name], pool):
                    if self.store.stat(url) == arrived:
                        self.store.remove_files([url])
                    raise StorageError(
                        f"{url} did not arrive as it was verified.", "Run the same command again."
                    )

        background.each(copy, staged, _COPIES_AT_ONCE)

    def _close_journal(self) -> None:
        self.store.remove_files([urls.join(self.url, journal.NAME)])

    def clear(self, keep: str | None = None) -> None:
        workspaces = self.workspaces()
        with suppress(PermissionError, FileNotFoundError):  # a lifecycle rule must abort them then
            for url, upload in self.store.uploads(self.url) if workspaces else ():
                self.store.abort(url, upload)
        for workspace in workspaces:
            self._withdraw(PlacedFiles(workspace, self.dest), is_kept=workspace == keep)
        if workspaces and self.store.stat(probe := urls.join(self.dest, PROBE)):
            self.store.remove_files([probe])
        super().clear(keep)

    def _withdraw(self, placed: PlacedFiles, is_kept: bool) -> None:
        with suppress(PermissionError):
            for url, upload in placed.uploads():
                self.store.abort(url, upload)
        if not is_kept and not self.store.stat(urls.join(self.dest, manifest.NAME)):
            self.store.remove_files([urls.join(self.dest, name) for name in placed.files()])


def _records(export: str) -> dict[str, FileRecord]:
    """Return the record of every file of a staged export, and of the manifest itself."""
    found, data = manifest.read(export), read_bytes(urls.join(export, manifest.NAME))
    if found is None or data is None:
        raise _Lost(f"{export} was removed.")
    own: FileRecord = {"size": len(data), "crc32": f"{crc32(data):08x}", "tensors": []}
    return {**found["files"], manifest.NAME: own}


def _is_index(name: str) -> bool:
    return name.endswith((".json", ".metadata"))


def _is_loaded(name: str) -> bool:
    return detection.is_weight_file(name) or name == "config.json"
