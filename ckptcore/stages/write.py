"""write: stream one file of the plan into the staging area, and leave a receipt."""

import logging

from ckptcore.engine.pool import Crew
from ckptcore.engine.stream import stream
from ckptcore.errors import StorageError, VerificationError
from ckptcore.stages.readback import read_back
from ckptcore.storage import store, urls
from ckptcore.util.sizes import format_size
from ckptcore.workspace.plan_store import Model, Receipt, Work
from ckptcore.workspace.run import crew_for

log = logging.getLogger(__name__)


class Written(Model):
    file: str
    size: int
    kept: bool  # an earlier run had finished it


def write(work: Work, file: str) -> Written:
    """Safe to run twice, even at once: a file gets its name only when whole, and never differs."""
    with crew_for(work) as crew:
        if receipt := _finished(work, file, crew):
            log.info(f"Kept {file} from an earlier run")
            return Written(file=file, size=receipt.record["size"], kept=True)
        size, parts = work.parts(file)
        url = urls.join(work.export, file)
        with store(url).create(url, size, scratch=work.drafts) as sink:
            streamed = stream(parts, crew, sink, once=work.reads_once)
            if streamed.record["size"] != size:
                raise StorageError(f"The plan of {file} is cut short. Run the same command again.")
        work.leave_receipt(file, Receipt(*streamed))
    log.debug(f"Wrote {file} ({format_size(size)})")
    return Written(file=file, size=size, kept=False)


def _finished(work: Work, file: str, crew: Crew) -> Receipt | None:
    receipt = work.receipt(file)
    try:
        if receipt:
            read_back(urls.join(work.export, file), receipt.record, crew)
    except VerificationError:
        return None
    return receipt
