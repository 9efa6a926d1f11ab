"""Brings our log lines into the log of the run that causes them."""

import logging
import re
from functools import cache

from prefect import get_run_logger
from prefect.exceptions import MissingContextError
from prefect.logging import get_logger

from ckptcore.errors import CkptError
from ckptcore.text import one_line
from ckptflow.tasks.reporting.advice import worded

_FLOWS = ("convert", "on-training-finished", "sweep", "audit")
_FINISHED_AS_FAILED = re.compile(r"(Finished in state Failed)\(.*", re.DOTALL)


class _ToRun(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = one_line(worded(record.getMessage()))
        try:
            get_run_logger().log(record.levelno, "%s", text)
        except MissingContextError:
            get_logger("ckptflow").log(record.levelno, "%s", text)


def _once(record: logging.LogRecord) -> bool:
    """We log a failure's cause ourselves. Prefect would repeat it twice for each level."""
    if getattr(record, "flow_name", None) not in _FLOWS:
        return True
    if record.getMessage() == "Finished in state Running()":  # of a run that `serve` has stopped
        return False
    if record.getMessage() == "Finished in state Completed()" and hasattr(record, "task_run_id"):
        return False
    if found := _FINISHED_AS_FAILED.match(record.getMessage()):
        record.msg, record.args = found[1], ()
    return not (record.exc_info and isinstance(record.exc_info[1], CkptError | KeyboardInterrupt))


@cache
def forward_logs() -> None:
    for logger in map(logging.getLogger, ("ckptcore", "ckptflow")):
        logger.setLevel(logging.INFO)
        logger.addHandler(_ToRun())
        logger.propagate = False
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_once)
    # It would add two tracebacks to our one line about a server that is gone.
    logging.getLogger("prefect.FlowRunSuspendingObserver").setLevel(logging.ERROR)
