"""What publishing on an object store is about to do, written down so that any run can finish it."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ckptcore.containers import manifest
from ckptcore.containers.layout import Role
from ckptcore.errors import StorageError
from ckptcore.storage import read_bytes, store, urls
from ckptcore.workspace.placed import identity
from ckptcore.workspace.plan_store import PlannedFile

NAME = "journal"
RELEASE_NAME = "publishing"  # 0.1's: a list of the old files' names, and then the new ones'


class Journal(NamedTuple):
    workspace: str  # its name
    steps: list[list[str]]  # the files to copy; a step begins when the one before has arrived
    old: dict[str, str]  # the identities of the files to remove

    def write(self, staging: str) -> None:
        store(staging).write_bytes(urls.join(staging, NAME), json.dumps(self._asdict()).encode())


def steps_for(files: Iterable[PlannedFile]) -> list[list[str]]:
    """What makes the folder loadable comes late, and what calls it finished last."""
    listed = list(files)
    markers = [[file.name] for file in listed if file.role is Role.MARKER]
    sides, weights = ([f.name for f in listed if f.role is r] for r in (Role.SIDE, Role.WEIGHTS))
    return [sides, weights, *markers, [manifest.NAME]]


def read(staging: str, dest: str, workspaces: list[str]) -> Journal | None:
    """The journal that belongs to one of `workspaces`."""
    try:
        if data := read_bytes(urls.join(staging, NAME)):
            journal = Journal(**json.loads(data))
        else:
            journal = _of_release(staging, dest, workspaces)
        if not all(urls.stays_inside(name) for step in journal.steps for name in step):
            raise ValueError("a file is outside the export")
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, AttributeError) as error:
        raise StorageError(f"The journal in {staging} is damaged ({error}).") from error
    return journal if urls.join(staging, journal.workspace) in workspaces else None


def _of_release(staging: str, dest: str, workspaces: list[str]) -> Journal:
    """It has only names. A file that is older than it was there before publishing began."""
    place, url = store(staging), urls.join(staging, RELEASE_NAME)
    if (written := place.stat(url)) is None:
        raise FileNotFoundError(url)
    names = json.loads(read_bytes(url) or b"")
    for workspace in workspaces:
        if found := manifest.read(urls.join(workspace, "export")):
            present = {entry.url.removeprefix(f"{dest}/"): entry for entry in place.walk(dest)}
            old = {
                name: identity(entry)
                for name, entry in present.items()
                if name in names and int(entry.modified) < int(written.modified)
            }
            new = names[-len(found["files"]) - 1 :]
            return Journal(urls.name(workspace), [[name] for name in new], old)
    raise FileNotFoundError(f"the export of {url}")
