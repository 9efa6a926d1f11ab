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
from prefect.states import Cancelled, Completed

from ckptcore.errors import CkptError, GateError, Stopped, redact
from ckptcore.stages.result import Result
from ckptcore.storage import urls
from ckptcore.storage.lock import this_machine
from ckptflow.client import labels
from ckptflow.tasks.cancellation import cancellation_error, is_cancelled
from ckptflow.tasks.reporting.logs import forward_logs
from ckptflow.tasks.reporting.report import report, report_failure

FAILED = "checkpoint.failed"
_QUICK_PAUSES = (0.02, 0.05, 0.1, 0.2)

# A caller that sets this learns the outcome even if the server is gone before the flow returns.
outcomes: ContextVar[list[Result | BaseException]] = ContextVar("outcomes")


def tell_caller(outcome: Result | BaseException) -> None:
    outcomes.get([]).append(outcome)


def label(run: UUID, values: dict[str, Any]) -> None:
    """Set labels on a run. SQLite often answers 503 for a moment, and Prefect would wait 2 s."""
    at_once: Any = {"client.max_retries": 0}
    with get_client(sync_client=True) as client:
        with temporary_settings(at_once):
            for pause in _QUICK_PAUSES:
                with suppress(httpx.HTTPError):
                    return client.update_flow_run_labels(run, values)
                time.sleep(pause)
        return client.update_flow_run_labels(run, values)


def label_as_ours(run: UUID) -> None:
    """Note this process on the run, so that a later process can tell whether it has died."""
    label(run, {labels.MACHINE: this_machine(), labels.PID: os.getpid()})


@contextmanager
def failures_announced(source: str) -> Iterator[None]:
    """Log, report and announce whatever error ends the body of a flow that exports."""
    forward_logs()
    label_as_ours(flow_run.id)
    try:
        with _unwrapping_abort():
            yield
    except BaseException as error:
        if (isinstance(error, Stopped) or not isinstance(error, Exception)) and is_cancelled():
            tell_caller(cancellation_error())
            with get_client(sync_client=True) as client:
                client.set_flow_run_state(flow_run.id, Cancelled(), force=True)
            emit_failure(source, cancellation_error())
            raise
        if isinstance(error, Abort):
            raise  # whoever has stopped the run says what becomes of it
        tell_caller(error)
        failure = _as_failure(error)
        announce_failure(source, failure)
        gate_output = error.output if isinstance(error, GateError) else None
        report_failure(redact(source), str(failure), gate_output)
        label_failure(flow_run.id, failure)
        raise


@contextmanager
def _unwrapping_abort() -> Iterator[None]:
    """Raise an `Abort` as itself. A signal may raise it inside pydantic, which wraps it."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__
        while cause and not isinstance(cause, Abort):
            cause = cause.__cause__
        if cause:
            raise cause from None
        raise


def _as_failure(error: BaseException) -> CkptError:
    if isinstance(error, CkptError):
        return error
    if isinstance(error, Exception):
        return CkptError(repr(error))
    return Stopped("The run was stopped.", "Run it again to resume it.")


def label_failure(run: UUID, error: CkptError) -> None:
    """Leave the error on the run, where `notify --wait` reads it."""
    texts = {labels.CAUSE: error.cause, labels.REMEDY: error.remedy}
    label(run, {labels.EXIT_CODE: error.exit_code, **texts})


def announce_failure(source: str, error: CkptError) -> None:
    """Log the error in the current run, and send `checkpoint.failed`."""
    get_run_logger().error("%s", error)
    emit_failure(source, error)


def emit_failure(source: str, error: CkptError) -> None:
    is_bug = error.exit_code == CkptError.exit_code
    payload = {"source": redact(source), "exit_code": None if is_bug else error.exit_code}
    payload |= {"error": str(error), "cause": error.cause, "remedy": error.remedy}
    emit_event(FAILED, resource_of(source), payload=payload)


def resource_of(url: str) -> dict[str, str]:
    return {
        "prefect.resource.id": f"ckptflow.checkpoint.{redact(url)[:400]}",
        "prefect.resource.name": urls.name(redact(url))[:100] or "unknown",
    }


def completed(result: Result) -> Result:
    """Report an export, and return what its flow returns. The flow's caller gets `result`."""
    with suppress(httpx.HTTPError):  # it is published, so the run must not fail any more
        label(flow_run.id, {labels.DEST: result.dest, labels.EXIT_CODE: 0})
        report(result)
    if not result.warnings and result.loads is not False:
        return result
    name = "DoesNotLoad" if result.loads is False else "CompletedWithWarnings"
    message = " ".join(result.warnings)[:2000] or result.about_model
    return cast(Result, Completed(name=name, message=message, data=result))
