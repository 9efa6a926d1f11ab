"""Every use of Prefect that its documentation does not promise.

A release of Prefect may move any of these. tests/tasks/test_prefect_internals.py then fails with
the name of what has moved.
"""

from contextlib import AbstractContextManager
from typing import Any

from prefect import Flow
from prefect.client.schemas.objects import FlowRun
from prefect.context import SyncClientContext, TagsContext
from prefect.events.worker import EventsWorker
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker

SUSPENSION_LOGGER = "prefect.FlowRunSuspendingObserver"
FINISHED_IN_STATE = "Finished in state"  # how the engine's last log line for a run begins

_FLUSH_SECONDS = 5


def run_existing(flow: Flow[..., Any], run: FlowRun) -> None:
    """Execute a flow run that the server has created, in this process."""
    run_flow(flow, run, return_type="state")


def shared_client() -> AbstractContextManager[object]:
    """Make each `get_client` in the block reuse one client and its connections."""
    return SyncClientContext.get_or_create()


def without_tag(tag: str) -> AbstractContextManager[object]:
    """Start the block's tasks without `tag`. The public `tags` can only add one."""
    return TagsContext(current_tags=TagsContext.get().current_tags - {tag})


def flush_logs_and_events() -> None:
    """Send what Prefect has queued. Its own exit would wait for ever for a server that is gone."""
    APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
    EventsWorker.drain_all(timeout=_FLUSH_SECONDS)


def server_app(is_ephemeral: bool, first_routes: tuple[str, ...] = ()) -> Any:
    """Build Prefect's server as an ASGI application, for a process that we control.

    FastAPI compiles each router that a request passes on the way to its own. A short-lived server
    therefore starts sooner with the routes that it uses as `first_routes`.
    """
    from prefect.server.api import server

    server.API_ROUTERS = tuple(  # type: ignore[assignment]
        sorted(server.API_ROUTERS, key=lambda router: router.prefix not in first_routes)
    )
    return server.create_app(ephemeral=is_ephemeral)
