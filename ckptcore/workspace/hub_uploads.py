"""Uploads an export's files to the Hub, where nobody sees them before the commit.

If no later stage needs a weight file's tensors, the file is uploaded as soon as it is verified.
Only its header then stays on the disk, before a hole of the same length as the tensors.
"""

import json
import os
from functools import partial
from typing import Any

from ckptcore.containers.layout import Role
from ckptcore.containers.manifest import FileRecord
from ckptcore.errors import StorageError
from ckptcore.storage import hub_urls, read_bytes, store, urls
from ckptcore.storage.remote import RemoteStore
from ckptcore.workspace.plan_store import FILES_AT_ONCE, Plan, Workspace
from ckptcore.workspace.receipts import flat_name

_SUFFIX = ".uploaded"


def can_upload_early(plan: Plan) -> bool:
    job, names = plan.job, plan.summary.weight_files
    reads_again = job.runs_model or job.gate or plan.reference or job.verify != "reload"
    return not (reads_again or job.dask) and all(n.endswith(".safetensors") for n in names)


def disk_needed(plan: Plan) -> int:
    weights = sorted(file.size for file in plan.summary.files if file.role is Role.WEIGHTS)
    return plan.summary.size - (sum(weights[:-FILES_AT_ONCE]) if can_upload_early(plan) else 0)


def upload(workspace: Workspace, file: str) -> Any:
    """Upload a file unless that is done or the commit will carry it. Returns its operation."""
    import huggingface_hub as hf
    from huggingface_hub.lfs import UploadInfo

    place, hub = hub_urls.parse(workspace.dest), store(workspace.dest)
    assert place and isinstance(hub, RemoteStore)
    operation = hf.CommitOperationAdd(place.file(file), workspace.url(file))
    if earlier := read_bytes(_note(workspace, file)):
        # The library has no public way to name a file that an earlier process has uploaded.
        size, sample = operation.upload_info.size, operation.upload_info.sample
        sha256 = bytes.fromhex(json.loads(earlier))
        operation.upload_info = UploadInfo(size=size, sample=sample, sha256=sha256)
        operation._upload_mode, operation._is_uploaded = "lfs", True
        return operation
    send = partial(hf.preupload_lfs_files, place.repo, [operation], revision=place.revision)
    hub.request("write", workspace.dest, partial(send, free_memory=False))
    if operation._should_ignore:
        raise StorageError(f"The .gitignore of {place.repo} would leave out {file}.", "Change it.")
    return operation


def upload_and_free(workspace: Workspace, file: str, record: FileRecord) -> None:
    operation = upload(workspace, file)
    if operation._is_uploaded:
        sha256 = json.dumps(operation.upload_info.sha256.hex()).encode()
        store(workspace.receipts).write_bytes(_note(workspace, file), sha256)
        for length in (record["tensors"][0].offset, record["size"]):
            os.truncate(workspace.url(file), length)


def is_uploaded(workspace: Workspace, file: str) -> bool:
    return workspace.uploads_early and os.path.exists(_note(workspace, file))


def forget(workspace: Workspace, file: str) -> None:
    store(workspace.receipts).remove(_note(workspace, file))


def forget_all(workspace: Workspace) -> None:
    for name, entry in store(workspace.receipts).entries(workspace.receipts).items():
        if name.endswith(_SUFFIX):
            os.remove(entry.url)


def _note(workspace: Workspace, file: str) -> str:
    return urls.join(workspace.receipts, flat_name(file) + _SUFFIX)
