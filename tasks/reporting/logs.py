"""Brings our log lines into the log of the run that causes them."""

import logging
import re
from functools import cache

from prefect import get_run_logger
from prefect.exceptions import MissingContextError
from prefect.logging import get_logger

from ckptcore.errors import CkptError, redact
from ckptcore.text import one_line
from ckptflow.tasks.prefect_internals import FINISHED_IN_STATE, SUSPENSION_LOGGER

_FLOWS = ("convert", "on-training-finished", "sweep", "audit")
_FINISHED_AS_FAILED = re.compile(rf"({FINISHED_IN_STATE} Failed)\(.*", re.DOTALL)


class _ToRun(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = one_line(redact(record.getMessage()))
        try:
            get_run_logger().log(record.levelno, "%s", text)
        except MissingContextError:
            get_logger("ckptflow").log(record.levelno, "%s", text)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop Prefect's repeats of a cause that we log ourselves: two for each level of runs."""
    if getattr(record, "flow_name", None) not in _FLOWS:
        return True
    if record.getMessage() == f"{FINISHED_IN_STATE} Running()":  # `serve` has stopped the run
        return False
    if record.getMessage() == f"{FINISHED_IN_STATE} Completed()" and hasattr(record, "task_run_id"):
        return False
    if found := _FINISHED_AS_FAILED.match(record.getMessage()):
        record.msg, record.args = found[1], ()
    return not (record.exc_info and isinstance(record.exc_info[1], CkptError | KeyboardInterrupt))


def _hide_passwords(record: logging.LogRecord) -> bool:
    """Redact a line of Prefect's own, with its traceback, which may quote a URL."""
    text = record.getMessage()
    if record.exc_info and getattr(record, "flow_name", None) in _FLOWS:
        text += "\n" + logging.Formatter().formatException(record.exc_info)
        record.exc_info = None
    record.msg, record.args = redact(text), ()
    return True


@cache
def forward_logs() -> None:
    """Send the log lines of ckptcore and ckptflow to the current run, from now on."""
    for logger in map(logging.getLogger, ("ckptcore", "ckptflow")):
        logger.setLevel(logging.INFO)
        logger.addHandler(_ToRun())
        logger.propagate = False
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_is_worth_logging)
        logging.getLogger(name).addFilter(_hide_passwords)
    # This logger would add two tracebacks to our one line about a server that is gone.
    logging.getLogger(SUSPENSION_LOGGER).setLevel(logging.ERROR)
