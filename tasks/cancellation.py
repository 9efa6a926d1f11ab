"""Makes Cancel in the UI stop an export, also one that has no process of its own to signal."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runtime import flow_run
from prefect.settings import temporary_settings

from ckptcore.errors import Stopped
from ckptcore.util.periodic import every
from ckptcore.workspace.run import Run

_POLL_SECONDS = 2


def is_cancelled() -> bool:
    """Whether somebody has cancelled this flow run, or the run that started it.

    A server that does not answer has cancelled nothing: an export outlives its server.
    """
    at_once: Any = {"client.max_retries": 0}
    with suppress(httpx.HTTPError), temporary_settings(at_once):
        wanted = {
            "id": {"any_": list(filter(None, (flow_run.id, flow_run.parent_flow_run_id)))},
            "state": {"type": {"any_": ["CANCELLING", "CANCELLED"]}},
        }
        with get_client(sync_client=True) as client:
            return bool(client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted)))
    return False


def cancellation_error() -> Stopped:
    return Stopped("The run was cancelled.")


def raise_if_cancelled() -> None:
    if is_cancelled():
        raise cancellation_error()


@contextmanager
def stopping_on_cancel(run: Run) -> Iterator[None]:
    """Stop the export's writers and its gate soon after the flow run is cancelled."""

    def look() -> None:
        if is_cancelled():
            run.pool.stop.set()

    with every(_POLL_SECONDS, look):
        yield
