"""The publish stage: make the verified export visible, either whole or not at all."""

import logging

from ckptcore.workspace import destination, overwrite
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import Run, pool_for
from ckptcore.workspace.staged_manifest import read_manifest

log = logging.getLogger(__name__)


def publish(workspace: Workspace) -> None:
    run = Run.holding(workspace.dest)
    with pool_for(workspace) as pool:
        plan, staged = workspace.plan(), read_manifest(workspace)
        run.lock.check()
        # Both checks ran in the plan stage. Since then somebody may have put files at the
        # destination, and transformers may have found that the export does not load.
        old = destination.check_free(plan.job)
        overwrite.check_staged(plan.job, staged, old)
        if plan.job.has_card:
            from ckptcore.stages.card import add_card  # imports yaml

            plan, staged = add_card(workspace, plan, staged, pool)
        run.staging.publish(workspace, plan, staged, old, pool)
    log.info(f"Published {plan.summary.dest}")
