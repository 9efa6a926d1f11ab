"""`ckptflow convert` without --direct: the flow, on the configured server or an embedded one."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptcore.errors import CkptError, StorageError
from ckptcore.formats import detection
from ckptcore.job.options import Job
from ckptcore.stages.register import with_registration
from ckptcore.stages.result import Result
from ckptcore.storage.folder import Inputs
from ckptcore.util.interrupts import raise_again_if_dropped
from ckptcore.util.periodic import every
from ckptcore.workspace.run import Run
from ckptflow.client.api import Api
from ckptflow.client.labels import TAG
from ckptflow.client.settings import api_setting
from ckptflow.service import servers
from ckptflow.service.embedded import embedded_server

_OUTAGE_SECONDS = 15


def convert_through_prefect(job: Job, say: Callable[[str], None]) -> Result:
    job = job.absolute()
    servers.quiet_defaults()
    # The command reports for itself. The run's log in Prefect still gets everything.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if api_setting("url"):
        return _run_flow(job, say, is_embedded=False)
    detection.locate(job.source, Inputs(job.within))  # a mistyped path need not wait for a server
    say("Starting an embedded Prefect server. --direct skips this.")
    with embedded_server():
        return _run_flow(job, say, is_embedded=True)


def _run_flow(job: Job, say: Callable[[str], None], is_embedded: bool) -> Result:
    with servers.importing():
        from prefect import tags
        from prefect.exceptions import Abort, PrefectHTTPStatusError, TerminationSignal

        from ckptflow.flows.convert import convert
        from ckptflow.service import watchdog
        from ckptflow.tasks.prefect_internals import flush_logs_and_events, shared_client
        from ckptflow.tasks.reporting.outcome import outcomes

    raise_again_if_dropped(TerminationSignal)
    known: list[Result | BaseException] = []
    outcomes.set(known)
    try:
        with server_faults(), _abort_on_outage(job), shared_client(), tags(TAG):
            if not is_embedded:
                check_reachable()
                with suppress(PrefectHTTPStatusError):  # this user may not be allowed automations
                    watchdog.watch_heartbeats(watchdog.heartbeat_patience(), may_shorten=False)
            watchdog.end_dead_runs()
            state = convert(job, return_state=True)
            run = state.state_details.flow_run_id
            say(f"Prefect flow run: {run if is_embedded else Api().link(run)}")
            return state.result()
    except TerminationSignal as stop:
        raise KeyboardInterrupt from stop
    except (Abort, CkptError) as fault:
        # A failed registration comes after the export's result, and outranks it.
        outcome = known[-1 if job.register_as else 0] if known else fault
        if isinstance(outcome, Result):  # the export is there, whatever Prefect has made of it
            say(f"Warning: Prefect may not show how this run ended. {fault}")
            return with_registration(job, outcome)
        raise (StorageError(str(outcome)) if isinstance(outcome, Abort) else outcome) from None
    finally:
        flush_logs_and_events()


@contextmanager
def _abort_on_outage(job: Job) -> Iterator[None]:
    """Interrupt a wait for a server that is gone. An export that is under way goes on."""
    from prefect.exceptions import Abort

    api, heard = Api(), time.monotonic()

    def look() -> None:
        nonlocal heard
        if Run.on(job.dest) or api.is_reachable():
            heard = time.monotonic()
        elif time.monotonic() - heard > _OUTAGE_SECONDS and not Run.on(job.dest):
            os.kill(os.getpid(), signal.SIGUSR1)

    def abort(number: int, frame: object) -> None:
        raise Abort(f"The Prefect server at {api.url} has not answered for {_OUTAGE_SECONDS} s.")

    signal.signal(signal.SIGUSR1, abort)
    try:
        with every(2, look):
            yield
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


@contextmanager
def server_faults() -> Iterator[None]:
    """Turn the errors of Prefect's client into ours."""
    import httpx

    try:
        yield
    except httpx.HTTPError as error:
        cause = (str(error) or repr(error)).splitlines()[0]
        raise StorageError(
            f"The Prefect server at {api_setting('url')} cannot be used: {cause}.",
            "Check PREFECT_API_URL and its credentials. `convert --direct` needs no server.",
        ) from error


def check_reachable() -> None:
    """Raise unless the server takes our credentials, which its health check does not ask for."""
    Api().call("/flows/filter", {"limit": 1}, patience=3)
