"""How every run ends: its state, its report or cause in the UI, and the event of a failure."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.events import emit_event
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import Completed

from ckptcore.errors import CkptError, GateError, Stopped, redact
from ckptcore.report import Message
from ckptcore.stages.result import Result
from ckptcore.storage import urls
from ckptcore.storage.lock import this_machine
from ckptflow.client import labels
from ckptflow.tasks.reporting.advice import worded
from ckptflow.tasks.reporting.logs import forward_logs
from ckptflow.tasks.reporting.report import report, report_failure

FAILED = "checkpoint.failed"
_QUICK_PAUSES = (0.02, 0.05, 0.1, 0.2)

# A caller that sets this learns the outcome even if the server is gone before the flow returns.
outcomes: ContextVar[list[Result | BaseException]] = ContextVar("outcomes")


def tell_caller(outcome: Result | BaseException) -> None:
    outcomes.get([]).append(outcome)


def label(run: UUID, values: dict[str, Any]) -> None:
    """On SQLite this often gets a 503 for some milliseconds, on which Prefect would wait 2 s."""
    at_once: Any = {"client.max_retries": 0}
    with get_client(sync_client=True) as client:
        with temporary_settings(at_once):
            for pause in _QUICK_PAUSES:
                with suppress(httpx.HTTPError):
                    return client.update_flow_run_labels(run, values)
                time.sleep(pause)
        return client.update_flow_run_labels(run, values)


def label_as_ours(run: UUID) -> None:
    """So that a later process can tell if this one has died."""
    label(run, {labels.MACHINE: this_machine(), labels.PID: os.getpid()})


@contextmanager
def failures_announced(source: str) -> Iterator[None]:
    """Around the whole body of a flow that exports."""
    forward_logs()
    label_as_ours(flow_run.id)
    try:
        yield
    except Abort:
        raise  # whoever has stopped the run says what becomes of it
    except BaseException as error:
        tell_caller(error)
        cause, code = _explained(error)
        announce_failure(source, cause, code)
        report_failure(
            redact(source), cause, error.output if isinstance(error, GateError) else None
        )
        label(flow_run.id, {labels.EXIT_CODE: code or 1})
        raise


def _explained(error: BaseException) -> tuple[str, int | None]:
    if isinstance(error, CkptError):
        error.args = (worded(str(error)),)  # for the run's state too
        return str(error), error.exit_code
    if isinstance(error, Exception):
        return redact(repr(error)), None
    return "The run was stopped. Running it again resumes it.", Stopped.exit_code


def announce_failure(source: str, cause: str, exit_code: int | None) -> None:
    get_run_logger().error("%s", cause)
    emit_failure(source, cause, exit_code)


def emit_failure(source: str, cause: str, exit_code: int | None) -> None:
    payload = {"source": redact(source), "error": cause, "exit_code": exit_code}
    emit_event(FAILED, resource_of(source), payload=payload)


def resource_of(url: str) -> dict[str, str]:
    return {
        "prefect.resource.id": f"ckptflow.checkpoint.{redact(url)[:400]}",
        "prefect.resource.name": urls.name(redact(url))[:100] or "unknown",
    }


def completed(result: Result) -> Result:
    """For a flow to return. Its caller gets `result`, whatever the state is called."""
    warnings = list(map(worded, result.warnings))
    with suppress(httpx.HTTPError):  # it is published, so the run must not fail any more
        label(flow_run.id, {labels.DEST: result.dest, labels.EXIT_CODE: 0})
        report(result.model_copy(update={"messages": list(map(Message, warnings))}))
    if not warnings and result.loads is not False:
        return result
    name = "DoesNotLoad" if result.loads is False else "CompletedWithWarnings"
    message = " ".join(warnings)[:2000] or result.about_model
    return cast(Result, Completed(name=name, message=message, data=result))
