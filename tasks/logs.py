"""Brings ckptcore's log lines into the log of the run that causes them."""

import logging
from contextlib import suppress
from functools import cache

from prefect import get_run_logger
from prefect.exceptions import MissingContextError


class _ToRun(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", record.getMessage())


@cache
def forward_logs() -> None:
    logger = logging.getLogger("ckptcore")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ToRun())
    logger.propagate = False
