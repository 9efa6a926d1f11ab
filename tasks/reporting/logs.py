"""Brings ckptcore's log lines into the log of the run that causes them."""

import logging
from contextlib import suppress
from functools import cache

from prefect import get_run_logger
from prefect.exceptions import MissingContextError

from ckptcore.errors import CkptError
from ckptcore.text import one_line


class _ToRun(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", one_line(record.getMessage()))


def _without_traceback(record: logging.LogRecord) -> bool:
    """Our errors say all in their message. Prefect would add the stack, once for each level."""
    if record.exc_info and isinstance(record.exc_info[1], CkptError | KeyboardInterrupt):
        record.exc_info = None
    return True


@cache
def forward_logs() -> None:
    logger = logging.getLogger("ckptcore")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ToRun())
    logger.propagate = False
    for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_without_traceback)
