"""consolidate: finish the source's CRCs, then add the index, config, tokenizer and manifest."""

from ckptcore.containers import manifest
from ckptcore.containers.layout import Role
from ckptcore.engine.stream import settle
from ckptcore.errors import StorageError
from ckptcore.models.check.request import CheckResult
from ckptcore.stages import gate
from ckptcore.stages.rounding import Rounding, rounding_of
from ckptcore.stages.write import write
from ckptcore.tensors.stretches import Stretches
from ckptcore.util.gc_pause import without_gc
from ckptcore.version import VERSION
from ckptcore.workspace.plan_store import Plan, Workspace
from ckptcore.workspace.receipts import (
    Receipt,
    read_receipt,
)
from ckptcore.workspace.run import pool_for
from ckptcore.workspace.staged_manifest import write_manifest


def consolidate(workspace: Workspace, verdict: CheckResult | None) -> Rounding | None:
    with pool_for(workspace) as pool, without_gc():
        plan = workspace.plan()
        for file in plan.summary.files:
            if file.role is not Role.WEIGHTS:
                write(workspace, file.name)
        receipts = {file.name: _receipt(workspace, file.name) for file in plan.summary.files}
        plan.touched_inputs()  # so that a new save is not called damage
        settle(Stretches.join_and_check([receipt.unsettled for receipt in receipts.values()]), pool)
        records = {name: receipt.record_text for name, receipt in receipts.items()}
        write_manifest(workspace, manifest.dump_with(_description(plan, verdict), records), pool)
    return rounding_of(receipts.values())


def _receipt(workspace: Workspace, file: str) -> Receipt:
    receipt = read_receipt(workspace.folder, file)
    if receipt is None:
        raise StorageError(f"The receipt of {file} has vanished from {workspace.receipts}.")
    return receipt


def _description(plan: Plan, verdict: CheckResult | None) -> manifest.Description:
    job, summary = plan.job, plan.summary.with_check(verdict)
    checks = {"verify": job.verify, "check_finite": job.check_finite}
    written: manifest.Description = {
        "format_version": manifest.FORMAT_VERSION,
        "ckptflow_version": VERSION,
        "fingerprint": plan.fingerprint,
        "source": {"url": summary.source, "format": summary.format, "ranks": summary.ranks},
        "job": job.redacted().output_options() | checks,
        "model": {
            "names": summary.names,
            "checked": summary.checked,
            "loads": summary.loads,
            "warnings": summary.warnings,
            "adapters": list(plan.adapters),
        },
    }
    if plan.commits:
        written["commits"] = plan.commits
    if job.gate:
        written["gate"] = gate.mark(job.gate)
    return written
