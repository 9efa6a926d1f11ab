"""The process of one run under `serve`. It is forked from one that has imported this module."""

import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing import parent_process
from pkgutil import resolve_name
from uuid import UUID

from prefect import get_client
from prefect.context import SyncClientContext
from prefect.exceptions import Abort, Pause
from prefect.flow_engine import run_flow
from prefect.states import Pending
from prefect.utilities.engine import propose_state_sync

from ckptflow.service.launch import flush
from ckptflow.tasks.reporting.outcome import label_as_ours

STOP = signal.SIGUSR1  # on SIGTERM, Prefect would end the run as Crashed
STOP_SECONDS = 10
_ORPHAN_SECONDS = 3


def execute(entry_point: str, identity: UUID) -> None:
    os.setpgrp()  # Ctrl-C is for `serve`, which then stops this
    signal.signal(STOP, _abort)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(Abort, Pause), SyncClientContext.get_or_create():
        client = get_client(sync_client=True)
        label_as_ours(identity)
        if propose_state_sync(client, Pending(), flow_run_id=identity).is_pending():
            run = client.read_flow_run(identity)
            run_flow(resolve_name(entry_point), run, return_type="state")
    signal.signal(STOP, signal.SIG_IGN)
    flush()


def _abort(number: int, frame: object) -> None:
    """Prefect's engine passes this on, and leaves the run's state to the runner."""
    signal.signal(STOP, signal.SIG_IGN)
    raise Abort("The run was stopped.")


def _end_with_parent() -> None:
    parent = parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), STOP)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)
