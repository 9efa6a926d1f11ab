"""publish: make the verified export visible, all of it or none."""

import logging

from ckptcore.containers import manifest
from ckptcore.stages.repeat import gives
from ckptcore.workspace import destination
from ckptcore.workspace.plan_store import Workspace, changed_during_run
from ckptcore.workspace.run import Run, pool_for

log = logging.getLogger(__name__)


def publish(workspace: Workspace) -> None:
    run = Run.holding(workspace.dest)
    with pool_for(workspace) as pool:
        plan = workspace.plan()
        if touched := plan.touched_inputs():
            records = manifest.require(workspace.export)["files"]
            if not all(gives(workspace, file, record, pool) for file, record in records.items()):
                raise changed_during_run(touched[0])
        run.lock.check()
        old = destination.check_free(plan.job)  # again: somebody may have put files there since
        run.staging.publish(workspace, plan, old, pool)
    log.info(f"Published {plan.summary.dest}")
