"""publish: make the verified export visible, all of it or none."""

import json
import logging
import os
import stat
from contextlib import suppress

from ckptcore.containers import manifest
from ckptcore.errors import storage_faults
from ckptcore.storage import linux, urls
from ckptcore.storage.local import flush_folder
from ckptcore.workspace import destination
from ckptcore.workspace.plan_store import Plan, Workspace
from ckptcore.workspace.run import Run
from ckptcore.workspace.staging import Staging

log = logging.getLogger(__name__)


def publish(workspace: Workspace) -> None:
    run = Run.holding(workspace.dest)
    with storage_faults():
        plan = workspace.plan()
        plan.refuse_changed_inputs()
        run.lock.check()
        destination.check_free(plan.job)  # again: somebody may have put files there since
        if run.staging.store.is_local:
            _rename(run.staging, workspace)
        else:
            _copy(run, workspace, plan)
    log.info(f"Published {plan.summary.dest}")


def _rename(staging: Staging, workspace: Workspace) -> None:
    """If a step fails, `Staging.recover` puts the old export back."""
    if os.path.isdir(staging.dest):
        _inherit_access(staging.dest, workspace.export)
    for folder, _, _ in os.walk(workspace.export):
        flush_folder(folder)
    if not staging.store.entries(staging.dest):
        os.rename(workspace.export, staging.dest)
    elif not linux.exchange(workspace.export, staging.dest):
        os.rename(staging.dest, staging.previous)
        os.rename(workspace.export, staging.dest)
    flush_folder(urls.parent(staging.dest))


def _inherit_access(old: str, new: str) -> None:
    """A folder that was private stays so. We keep the right to write, which a rename needs."""
    status = os.stat(old)
    with suppress(PermissionError):  # not our group, or a file system without owners
        os.chown(new, -1, status.st_gid)
    with suppress(PermissionError):
        os.chmod(new, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)


def _copy(run: Run, workspace: Workspace, plan: Plan) -> None:
    """An object store cannot rename. What makes the folder loadable goes first and comes last."""
    staging, place = run.staging, run.staging.store
    files = sorted(plan.summary.files, key=lambda file: file.role)
    names = [*(file.name for file in files), manifest.NAME]
    old = [entry.url.removeprefix(f"{staging.dest}/") for entry in place.walk(staging.dest)]
    old.sort(key=lambda name: (name == manifest.NAME, name.endswith((".json", ".metadata"))))
    place.write_bytes(staging.journal, json.dumps([*old, *names]).encode())
    for name in reversed(old):
        place.remove(urls.join(staging.dest, name))

    def copy(name: str) -> None:
        entry = place.stat(urls.join(workspace.export, name))
        if entry is None:
            raise FileNotFoundError(f"{name} has vanished from {workspace.export}")
        place.copy(entry, urls.join(staging.dest, name), run.pool.raise_if_stopped)

    for role in sorted({file.role for file in files}):
        run.pool.each(copy, [file.name for file in files if file.role is role])
    copy(manifest.NAME)
    place.remove(staging.journal)
