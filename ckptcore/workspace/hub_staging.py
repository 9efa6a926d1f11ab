"""Staging for the Hugging Face Hub: on a local disk, and then published by one commit."""

import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import huggingface_hub as hf
from zlib_ng.zlib_ng import crc32

from ckptcore.containers import manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, StorageError, TakenError, some
from ckptcore.formats.assets import is_asset, is_license
from ckptcore.formats.hf.index import is_loader_file
from ckptcore.report import Message
from ckptcore.storage import background, hub_urls, read_bytes, store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.hub import HubStore, local_folder
from ckptcore.storage.local import LocalStore
from ckptcore.util.sizes import format_size
from ckptcore.workspace import hub_uploads
from ckptcore.workspace.disk_staging import DiskStaging
from ckptcore.workspace.plan_store import FILES_AT_ONCE, Plan, Workspace

T = TypeVar("T")

_COMMIT_TRIES = 8  # other exports may commit to other folders of the repository meanwhile
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx", ".pth", ".pt", ".ckpt")


def _is_as_recorded(entry: Entry, record: manifest.FileRecord) -> bool:
    is_same_size = entry.size == record["size"]
    return is_same_size and f"{crc32(read_bytes(entry.url) or b''):08x}" == record["crc32"]


class HubStaging(DiskStaging):
    """Stages an export on the local disk. Files that are no part of the model stay on the Hub."""

    keeps_other_files = True

    def __init__(self, dest: str) -> None:
        place, hub = hub_urls.parse(dest), store(dest)
        if not place or place.is_pinned or place.revision.startswith("refs/"):
            raise OptionError(
                f"{dest} is no branch of a model's repository.",
                "Write hf://ORG/NAME, with @BRANCH and /FOLDER if you like.",
            )
        if place.path and (not urls.stays_inside(place.path) or re.search(r"(^|/)\.", place.path)):
            raise OptionError(f"No part of the folder in {dest} may be empty or begin with a dot.")
        assert isinstance(hub, HubStore)
        self.dest, self._place, self._hub = dest, place, hub
        self.url, self.store = local_folder(dest, "staging"), LocalStore()

    def contents(self) -> dict[str, Entry]:
        return self._model_files(self._hub.pin(self.dest))

    def _model_files(self, pinned: str) -> dict[str, Entry]:
        """The files of an export, and any others that a loader would read with a new one."""
        if (entry := self._hub.stat(pinned)) and not entry.is_folder:
            raise StorageError(f"{self.dest} is a file.", "Give the name of a folder.")
        present = self._files(pinned)
        export = manifest.read_if_whole(pinned) if manifest.NAME in present else None
        records = export["files"] if export else {}

        def is_of_model(name: str) -> bool:
            if is_license(name):  # an edited licence is the user's
                return name in records and _is_as_recorded(present[name], records[name])
            is_named_so = name in (manifest.NAME, "params.json") or is_loader_file(name)
            return name != manifest.CARD and (name in records or is_named_so or is_asset(name))

        return {name: entry for name, entry in present.items() if is_of_model(name)}

    def _files(self, pinned: str) -> dict[str, Entry]:
        """All files but those of exports in subfolders."""
        present = {e.url.removeprefix(f"{pinned}/"): e for e in self._hub.walk(pinned)}
        marks = (name for name in present if name.endswith(f"/{manifest.NAME}"))
        exports = tuple(name.removesuffix(manifest.NAME) for name in marks)
        return {name: entry for name, entry in present.items() if not name.startswith(exports)}

    def warnings(self, old: Collection[str], new: Collection[str]) -> Iterator[Message]:
        others = self._files(self._hub.pin(self.dest)).keys() - {*old, *new}
        if stale := sorted(name for name in others if name.endswith(_WEIGHT_SUFFIXES)):
            yield Message(
                f"{some(stale)} stay in the repository, and are not made from this export.",
                "Remove them there if they hold an older model.",
            )
        if lost := sorted(name for name in old if name not in new and is_asset(name)):
            yield Message(
                f"The commit removes {some(lost, 20)}, which the new export lacks.",
                "If the new model needs such files, pass --assets with its base model.",
            )

    def prepare(self, workspace: Workspace, plan: Plan, staged: int) -> Workspace:
        self._request(self._open_branch)
        needed, free = hub_uploads.disk_needed(plan), shutil.disk_usage(self.url).free
        if needed - staged > free:
            raise StorageError(
                f"Not enough space: the upload needs {format_size(needed)} in {self.url}, and "
                f"that disk has {format_size(free)} free. Nothing was written.",
                "Free some space, or set HF_ASSETS_CACHE to a folder on a larger disk.",
            )
        return workspace.model_copy(update={"uploads_early": hub_uploads.can_upload_early(plan)})

    def _open_branch(self) -> None:
        """Create the repository and the branch if need be, and prove the right to write."""
        repo, branch, _ = self._place
        if not self._hub.commit_of(self._place):
            hf.create_repo(repo, private=True, exist_ok=True)
        if not self._hub.commit_of(self._place):  # the branch begins without main's model
            first = hf.list_repo_commits(repo)[-1].commit_id
            hf.create_branch(repo, branch=branch, revision=first, exist_ok=True)
        probe = hf.CommitOperationAdd(self._place.file(manifest.NAME), b"{}")
        hf.preupload_lfs_files(repo, [probe], revision=branch)

    def publish(
        self,
        workspace: Workspace,
        plan: Plan,
        staged: manifest.Manifest,
        old: dict[str, Entry],
        pool: WorkerPool,
    ) -> None:
        self._check_sizes(workspace.export, staged)
        names = [*staged["files"], manifest.NAME]
        pinned = self._hub.pin(self.dest)
        new = (name for name in names if name not in old and name != manifest.CARD)
        if taken := [name for name in new if self._hub.stat(urls.join(pinned, name))]:
            raise TakenError(f"{self.dest} has its own {some(taken)}.", "Remove it there first.")
        additions = background.each(partial(hub_uploads.upload, workspace), names, FILES_AT_ONCE)
        deletions = [hf.CommitOperationDelete(self._place.file(n)) for n in old if n not in names]
        try:
            commit = self._commit([*deletions, *additions], old, staged)
        except OSError:
            hub_uploads.forget_all(workspace)  # the Hub may have dropped what was uploaded long ago
            raise
        arrived = self._hub.stat_all(urls.join(self._place.at(commit), name) for name in names)
        if len(arrived) != len(names):
            raise StorageError(f"The commit {commit} of {self.dest} lacks some of its files.")

    def _commit(
        self, operations: list[Any], old: dict[str, Entry], staged: manifest.Manifest
    ) -> str:
        """Commit on top of a head at which the old model is still what it was."""
        repo, branch, path = self._place
        title = f"Publish {path or 'the model'} with ckptflow"
        commit = partial(hf.create_commit, repo, operations, commit_message=title, revision=branch)
        before = {name: entry.stamp for name, entry in old.items()}
        for _ in range(_COMMIT_TRIES):
            head = self._hub.commit_of(self._place) or branch
            now = self._model_files(self._place.at(head))
            if {name: entry.stamp for name, entry in now.items()} != before:
                if manifest.read_if_whole(self._place.at(head)) == staged:
                    return head  # our own commit, whose answer was lost
                raise TakenError(f"Somebody has changed the model at {self.dest} meanwhile.")
            self.held.check()
            with suppress(FileExistsError):  # status 412: the head has moved
                return str(self._request(partial(commit, parent_commit=head)).oid)
        raise StorageError(f"{repo} changes too often for a commit.", "Run the same command again.")

    def _request(self, call: Callable[[], T]) -> T:
        return self._hub.request("write", self.dest, call)

    def recover(self, pool: WorkerPool) -> bool:
        return False  # a commit has happened whole or not at all

    def only_copy(self) -> str | None:
        return None
