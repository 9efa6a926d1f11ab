"""The write stage: stream one file of the plan into the staging area, and leave a receipt."""

import logging

from ckptcore.containers.manifest import dump_record
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.readback import matches_record, read_back
from ckptcore.engine.stream import Streamed, stream
from ckptcore.errors import StorageError
from ckptcore.stages import finite
from ckptcore.storage import hub_urls, store
from ckptcore.util.sizes import format_size
from ckptcore.workspace import hub_uploads
from ckptcore.workspace.placed import PlacedFiles
from ckptcore.workspace.plan_store import Frozen, Workspace
from ckptcore.workspace.receipts import (
    Findings,
    Receipt,
    is_verified,
    read_receipt,
    write_receipt,
)
from ckptcore.workspace.run import pool_for

log = logging.getLogger(__name__)


class Written(Frozen):
    file: str
    size: int
    kept: bool  # whether an earlier run had finished the file


def write(workspace: Workspace, file: str) -> Written:
    """Write one file of the export, unless an earlier run has finished the file.

    Two calls may run at once: both write the same bytes, and a file gets its name only when whole.
    """
    with pool_for(workspace) as pool:
        if receipt := _reusable_receipt(workspace, file, pool):
            log.info(f"Kept {file} from an earlier run")
            _upload_early(workspace, file, receipt, pool)
            return Written(file=file, size=receipt.findings.size, kept=True)
        if hub_urls.parse(workspace.dest):
            hub_uploads.forget(workspace, file)
        size, sections = workspace.sections(file)
        placed = (
            PlacedFiles(workspace.folder, workspace.dest) if workspace.is_in_place(file) else None
        )
        search = finite.Search()
        with pool.create(workspace.url(file), size, scratch=workspace.drafts) as sink:
            if placed:
                placed.note_upload(file, sink.upload_id)
            streamed = stream(sections, pool, sink, search.look_at, once=workspace.reads_once)
            if streamed.record["size"] != size:
                raise StorageError(
                    f"The plan of {file} is cut short.", "Run the same command again."
                )
            if placed:
                placed.note_content(file, streamed.record)
        if placed:
            placed.note_identity(file)
        is_as_hashed = sink.crc in (None, int(streamed.record["crc32"], 16))
        findings = Findings(
            size, sorted(search.names), sink.verified_stamp if is_as_hashed else None
        )
        receipt = _leave_receipt(workspace, file, streamed, findings)
        _upload_early(workspace, file, receipt, pool)
    log.debug(f"Wrote {file} ({format_size(size)})")
    return Written(file=file, size=size, kept=False)


def _leave_receipt(
    workspace: Workspace, file: str, streamed: Streamed, findings: Findings
) -> Receipt:
    record, unsettled, sums = streamed
    receipt = Receipt(dump_record(record), unsettled, sums, workspace.fingerprint, findings)
    write_receipt(workspace.folder, file, receipt)
    return receipt


def _upload_early(workspace: Workspace, file: str, receipt: Receipt, pool: WorkerPool) -> None:
    if not workspace.uploads_early:
        return
    url, record = workspace.url(file), receipt.record()
    if not record["tensors"] or hub_uploads.is_uploaded(workspace, file):
        return
    if not is_verified(store(url).stat(url), receipt.findings):
        read_back(url, record, pool)
    hub_uploads.upload_and_free(workspace, file, record)


def _is_intact(workspace: Workspace, file: str, receipt: Receipt, pool: WorkerPool) -> bool:
    url = workspace.url(file)
    if hub_uploads.is_uploaded(workspace, file):
        return bool((entry := store(url).stat(url)) and entry.size == receipt.findings.size)
    return matches_record(url, receipt.record(), pool)


def _reusable_receipt(workspace: Workspace, file: str, pool: WorkerPool) -> Receipt | None:
    """The receipt of a file that an earlier run finished, if the file is intact and still right."""
    receipt = read_receipt(workspace.folder, file)
    if receipt is None or not _is_intact(workspace, file, receipt, pool):
        return None
    if receipt.fingerprint == workspace.fingerprint:
        return receipt
    # The source has been touched since, or is named by another path.
    streamed = stream(workspace.sections(file)[1], pool)
    if streamed.record != receipt.record():
        return None
    return _leave_receipt(workspace, file, streamed, receipt.findings)
