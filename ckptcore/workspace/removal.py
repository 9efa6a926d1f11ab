"""Removes a published export, and nothing else."""

import os
from contextlib import suppress

from ckptcore.containers import manifest
from ckptcore.errors import StorageError, some
from ckptcore.storage import urls
from ckptcore.workspace.destination import staging_of


def remove_export(dest: str) -> None:
    """Remove the export at `dest`. Raise if a run uses it, or if it holds an unlisted file."""
    staging = staging_of(dest)
    held = staging.claim()
    try:
        own, contents = manifest.require(dest)["files"], staging.contents()
        if others := [name for name in contents if name not in own and name != manifest.NAME]:
            raise StorageError(f"Beside its export, {dest} holds {some(others)}.")
        # The files that make the model load go first. The manifest goes last, so that a later
        # call can finish the removal.
        order = sorted(contents, key=lambda n: (n == manifest.NAME, not n.endswith(".json")))
        for name in order:
            staging.store.remove(urls.join(dest, name))
        if urls.is_local(dest):
            for folder, _, _ in os.walk(dest, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
    finally:
        staging.release(held)
