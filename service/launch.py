"""`ckptflow convert` without --direct: the flow, on the configured server or an embedded one."""

import os
from collections.abc import Callable
from contextlib import suppress

from ckptcore import sources
from ckptcore.errors import StorageError, redact
from ckptcore.job.options import Job
from ckptcore.stages.result import Result
from ckptcore.storage.folder import Inputs
from ckptflow.client.settings import api_setting
from ckptflow.service import servers


def convert_through_prefect(job: Job, say: Callable[[str], None]) -> Result:
    job = job.absolute()
    servers.quiet_defaults()
    # The command reports for itself. The run's log in Prefect still gets everything.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if api := api_setting("url"):
        return _run_flow(job, say, api)
    sources.locate(job.source, Inputs(job.within))  # a mistyped path need not wait for a server
    say("Starting an embedded Prefect server. --direct skips this.")
    with servers.embedded_server():
        try:
            return _run_flow(job, say, None)
        finally:
            _flush()


def _run_flow(job: Job, say: Callable[[str], None], api: str | None) -> Result:
    with servers.importing():
        from prefect import tags
        from prefect.exceptions import PrefectHTTPStatusError, TerminationSignal

        from ckptflow.flows.convert import convert
        from ckptflow.service import watchdog

    if api:
        check_reachable(api)
        with suppress(PrefectHTTPStatusError):  # this user may not be allowed automations
            watchdog.watch_heartbeats()
    watchdog.crash_dead_runs()
    try:
        with tags(watchdog.TAG):
            state = convert(job, return_state=True)
    except TerminationSignal as signal:
        raise KeyboardInterrupt from signal
    where = f"{ui_address(api)}/runs/flow-run/" if api else ""
    say(f"Prefect flow run: {where}{state.state_details.flow_run_id}")
    return state.result()


def check_reachable(api: str) -> None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # the health check would pass without credentials
    except Exception as error:
        raise StorageError(
            f"The Prefect server at {api} cannot be used: {str(error).splitlines()[0]}. Check "
            "PREFECT_API_URL and its credentials. `convert --direct` needs no server."
        ) from error


def ui_address(api: str) -> str:
    from prefect.settings import get_current_settings

    return redact(str(get_current_settings().ui_url or api.removesuffix("/api")).rstrip("/"))


def _flush() -> None:
    """Prefect sends logs and events in the background, and the server is about to go."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=5)
    EventsWorker.drain_all(timeout=5)
