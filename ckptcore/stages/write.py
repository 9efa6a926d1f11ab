"""write: stream one file of the plan into the staging area, and leave a receipt."""

import logging

from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.errors import StorageError, VerificationError
from ckptcore.stages.readback import read_back
from ckptcore.storage import store, urls
from ckptcore.util.sizes import format_size
from ckptcore.workspace.plan_store import Model, Receipt, Workspace
from ckptcore.workspace.run import pool_for

log = logging.getLogger(__name__)


class Written(Model):
    file: str
    size: int
    kept: bool  # an earlier run had finished it


def write(workspace: Workspace, file: str) -> Written:
    """Safe to run twice, even at once: a file gets its name only when whole, and never differs."""
    with pool_for(workspace) as pool:
        if receipt := _finished(workspace, file, pool):
            log.info(f"Kept {file} from an earlier run")
            return Written(file=file, size=receipt.record["size"], kept=True)
        size, sections = workspace.sections(file)
        url = urls.join(workspace.export, file)
        with store(url).create(url, size, scratch=workspace.drafts) as sink:
            streamed = stream(sections, pool, sink, once=workspace.reads_once)
            if streamed.record["size"] != size:
                raise StorageError(f"The plan of {file} is cut short. Run the same command again.")
        workspace.leave_receipt(file, Receipt(*streamed))
    log.debug(f"Wrote {file} ({format_size(size)})")
    return Written(file=file, size=size, kept=False)


def _finished(workspace: Workspace, file: str, pool: WorkerPool) -> Receipt | None:
    receipt = workspace.receipt(file)
    try:
        if receipt:
            read_back(urls.join(workspace.export, file), receipt.record, pool)
    except VerificationError:
        return None
    return receipt
