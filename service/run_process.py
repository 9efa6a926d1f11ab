"""The process of one run under `serve`. It is forked from a process that has the imports done."""

import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing import parent_process
from pkgutil import resolve_name
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import Abort, Pause
from prefect.states import Pending

from ckptcore.util.interrupts import raise_again_if_dropped
from ckptflow.tasks.prefect_internals import flush_logs_and_events, run_existing, shared_client
from ckptflow.tasks.reporting.outcome import label_as_ours

STOP = signal.SIGUSR1  # on SIGTERM, Prefect would end the run as Crashed
STOP_SECONDS = 10
_ORPHAN_SECONDS = 3


def execute(entry_point: str, identity: UUID) -> None:
    os.setpgrp()  # Ctrl-C is for `serve`, which then stops this process
    signal.signal(STOP, _abort)
    raise_again_if_dropped(Abort)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(Abort, Pause), shared_client():
        client = get_client(sync_client=True)
        label_as_ours(identity)
        if client.set_flow_run_state(identity, Pending()).status is SetStateStatus.ACCEPT:
            run = _with_current_site(client.read_flow_run(identity))
            run_existing(resolve_name(entry_point), run)
    signal.signal(STOP, signal.SIG_IGN)
    flush_logs_and_events()


def _with_current_site(run: FlowRun) -> FlowRun:
    """Give a run that was created before `serve` last started the settings of that start.

    A run gets its parameters when it is created. Each start gives the deployments a new version.
    """
    assert run.deployment_id
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment(run.deployment_id)
        if run.deployment_version == deployment.version or "site" not in deployment.parameters:
            return run
        parameters = run.parameters | {"site": deployment.parameters["site"]}
        client.update_flow_run(run.id, parameters=parameters)
    return run.model_copy(update={"parameters": parameters})


def _abort(number: int, frame: object) -> None:
    """Stop the run. Prefect's engine passes `Abort` on, and leaves the state to the runner."""
    signal.signal(STOP, signal.SIG_IGN)
    raise Abort("The run was stopped.")


def _end_with_parent() -> None:
    parent = parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), STOP)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)
