"""check: hold the export's names and shapes against the class that its config names.

A family's file has done that in plan. For any other model, transformers does it here.
"""

import logging

from ckptcore.models.check.by_class import ask_transformers
from ckptcore.models.check.judge import CheckResult
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import pool_for

log = logging.getLogger(__name__)


def check(workspace: Workspace) -> CheckResult | None:
    """Nothing, if the plan has the verdict already."""
    with pool_for(workspace) as pool:
        if (claim := workspace.claim()) is None:
            return None
        verdict = ask_transformers(claim, pool.raise_if_stopped)
    for warning in verdict.warnings:
        log.warning(warning)
    return verdict
