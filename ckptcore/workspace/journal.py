"""The journal lists the steps of publishing on an object store, so that any run can finish them."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ckptcore.containers import manifest
from ckptcore.containers.layout import Role
from ckptcore.errors import StorageError
from ckptcore.storage import read_bytes, store, urls
from ckptcore.workspace.plan_store import PlannedFile

NAME = "journal"
_NAME_IN_0_1 = "publishing"


class Journal(NamedTuple):
    """One publication.

    Attributes:
        workspace: The name of the workspace that holds the verified export.
        steps: The files to copy. A step begins when the files of the step before have arrived.
        old: The files to remove from the destination, each with its identity.
    """

    workspace: str
    steps: list[list[str]]
    old: dict[str, str]

    def write(self, staging: str) -> None:
        store(staging).write_bytes(urls.join(staging, NAME), json.dumps(self._asdict()).encode())


def steps_for(files: Iterable[PlannedFile]) -> list[list[str]]:
    """Order the copies: side files, weights, the files that make a folder load, the manifest."""
    listed = list(files)
    markers = [[file.name] for file in listed if file.role is Role.MARKER]
    sides, weights = ([f.name for f in listed if f.role is r] for r in (Role.SIDE, Role.WEIGHTS))
    return [sides, weights, *markers, [manifest.NAME]]


def read(staging: str, workspaces: list[str]) -> Journal | None:
    """Read the journal in `staging`. Return None unless it belongs to one of `workspaces`."""
    try:
        if not (data := read_bytes(urls.join(staging, NAME))):
            return None
        journal = Journal(**json.loads(data))
        if not all(urls.stays_inside(name) for step in journal.steps for name in step):
            raise ValueError("a file is outside the export")
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, AttributeError) as error:
        raise StorageError(f"The journal in {staging} is damaged ({error}).") from error
    return journal if urls.join(staging, journal.workspace) in workspaces else None


class UnreadableJournal(StorageError):
    """A staging folder has a journal of ckptflow 0.1, and must stay as it is."""


def refuse_unreadable(staging: str, dest: str) -> None:
    """Raise if ckptflow 0.1 broke off while publishing. Its staged export may be the only copy."""
    if store(staging).stat(urls.join(staging, _NAME_IN_0_1)):
        raise UnreadableJournal(
            f"ckptflow 0.1 broke off while publishing {dest}, and this version does not read the "
            f"journal that it left. {staging} may hold the only copy of the model, and is kept.",
            f"To finish publishing, run `ckptflow clean {dest} --remove` with ckptflow 0.2.0. "
            "Do not use 0.1 for that, since it deletes the staged model.",
        )
