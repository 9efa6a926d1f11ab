"""How every run ends: its cause or its report in the UI, and an event for whatever comes next."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import get_client, get_run_logger
from prefect.events import emit_event
from prefect.runtime import flow_run

from ckptcore.errors import CkptError, redact
from ckptcore.stages.result import Result
from ckptcore.storage import urls
from ckptcore.storage.lock import this_machine
from ckptflow.tasks.reporting.logs import forward_logs
from ckptflow.tasks.reporting.report import report, report_failure

PUBLISHED, FAILED = "checkpoint.published", "checkpoint.failed"
MACHINE_LABEL, PID_LABEL = "ckptflow.machine", "ckptflow.pid"


def short_name(url: object) -> str:
    """The last two parts of a path, such as `run-7/step-5000`."""
    return "/".join(redact(str(url)).rstrip("/").split("/")[-2:])[:100]


@contextmanager
def failures_announced(source: str) -> Iterator[None]:
    """Around the whole body of a flow that exports."""
    forward_logs()
    with get_client(sync_client=True) as client:  # so that a later run can tell if this one died
        labels: dict[str, Any] = {MACHINE_LABEL: this_machine(), PID_LABEL: os.getpid()}
        client.update_flow_run_labels(flow_run.id, labels)
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception):
            cause = str(error) if isinstance(error, CkptError) else redact(repr(error))
        else:
            cause = "The run was stopped. Running it again resumes it."
        announce_failure(source, cause, getattr(error, "exit_code", None))
        report_failure(redact(source), cause)
        raise


def announce_failure(source: str, cause: str, exit_code: int | None) -> None:
    get_run_logger().error("%s", cause)
    _emit(FAILED, source, {"source": redact(source), "error": cause, "exit_code": exit_code})


def announce(result: Result) -> None:
    fields: tuple[str, ...] = (
        "status",
        "source",
        "dest",
        "format",
        "to",
        "tensors",
        "size",
        "verified",
    )
    fields += ("names", "checked", "loads")
    _emit(PUBLISHED, result.dest, {field: getattr(result, field) for field in fields})
    report(result)


def _emit(event: str, url: str, payload: dict[str, Any]) -> None:
    resource = {
        "prefect.resource.id": f"ckptflow.checkpoint.{redact(url)[:400]}",
        "prefect.resource.name": urls.name(redact(url))[:100] or "unknown",
    }
    emit_event(event, resource, payload=payload)
