"""consolidate: finish the source's CRCs, then add the index, config, tokenizer and manifest."""

from ckptcore.containers import manifest
from ckptcore.containers.layout import Literal, Role
from ckptcore.engine.stream import settle, stream
from ckptcore.errors import StorageError, redact
from ckptcore.stages.write import write
from ckptcore.storage import store, urls
from ckptcore.version import VERSION
from ckptcore.workspace.plan_store import Plan, Receipt, Work
from ckptcore.workspace.run import crew_for


def consolidate(work: Work) -> None:
    with crew_for(work) as crew:
        plan = work.plan()
        for file in plan.outline.files:
            if file.role is not Role.WEIGHTS:
                write(work, file.name)
        receipts = {file.name: _receipt(work, file.name) for file in plan.outline.files}
        plan.refuse_changed_inputs()
        settle((account for r in receipts.values() for account in r.unsettled), crew)
        data = manifest.dump(_manifest(plan, receipts))
        url = urls.join(work.export, manifest.NAME)
        with store(url).create(url, len(data), scratch=work.drafts) as sink:
            stream([Literal(data)], crew, sink)


def _receipt(work: Work, file: str) -> Receipt:
    receipt = work.receipt(file)
    if receipt is None:
        raise StorageError(f"The receipt of {file} has vanished from {work.receipts}.")
    return receipt


def _manifest(plan: Plan, receipts: dict[str, Receipt]) -> manifest.Manifest:
    job, outline = plan.job, plan.outline
    checks = {"verify": job.verify, "check_finite": job.check_finite}
    public = job.with_paths(redact).model_copy(update={"source": redact(job.source)})
    return {
        "format_version": manifest.FORMAT_VERSION,
        "ckptflow_version": VERSION,
        "fingerprint": plan.fingerprint,
        "source": {"url": outline.source, "format": outline.format, "ranks": outline.ranks},
        "job": public.recipe() | checks,
        "files": {name: receipt.record for name, receipt in receipts.items()},
    }
