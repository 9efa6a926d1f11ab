"""check: hold the export's names and shapes against the class that its config names.

A family's file has done that in plan. For any other model, transformers does it here.
"""

import logging

from ckptcore.models.check.by_class import check_by_class
from ckptcore.models.check.request import CheckResult
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import pool_for

log = logging.getLogger(__name__)


def check(workspace: Workspace) -> CheckResult | None:
    """Returns None if the plan has the result already."""
    with pool_for(workspace) as pool:
        if (request := workspace.check_request()) is None:
            return None
        result = check_by_class(request, pool.raise_if_stopped)
    for warning in result.warnings:
        log.warning(str(warning))
    return result
