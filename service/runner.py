"""Starts the deployments' runs as they fall due, each in a process of its own.

Prefect's own runner starts a new interpreter for each run, cancels its runs when it stops, and
polls for ever when its server is gone.
"""

import asyncio
import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.responses import FlowRunResponse
from prefect.events.clients import get_events_subscriber
from prefect.events.filters import EventFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Scheduled

from ckptcore.errors import StorageError
from ckptflow.intake.site import Site
from ckptflow.service import watchdog
from ckptflow.service.run_process import STOP, STOP_SECONDS, execute
from ckptflow.tasks.reporting.outbox import Outbox

log = logging.getLogger(__name__)

POLL_SECONDS = 10  # the server's events wake it sooner
_CHORES_SECONDS = 60
_OUTAGE_SECONDS = 30
_SCHEDULED = ("ckptflow.flows.sweep:sweep", "ckptflow.flows.audit:audit")  # these are not resumed


class Runner:
    def __init__(self, site: Site, entry_points: dict[UUID, str], limit: int) -> None:
        self._site, self._entry_points, self._limit = site, entry_points, limit
        self._resumed = [key for key, entry in entry_points.items() if entry not in _SCHEDULED]
        self._children: dict[UUID, BaseProcess] = {}
        self._not_before: dict[UUID, float] = {}  # so that a run which cannot start does not spin
        self._bell, self._ring = os.pipe()
        self._chores_at, self._chores_pause = 0.0, 2.0

    def run(self, has_server_ended: Callable[[], bool]) -> None:
        """Start runs until an interrupt comes. Raises if the server is gone."""
        threading.Thread(target=asyncio.run, args=(self._listen(),), daemon=True).start()
        silent_since = None
        while not has_server_ended():
            try:
                pause, silent_since = self._turn(), None
            except (httpx.HTTPError, ObjectNotFound) as error:
                pause, silent_since = 2, silent_since or time.monotonic()
                if time.monotonic() - silent_since > _OUTAGE_SECONDS:
                    raise StorageError(
                        f"The Prefect server has failed for {_OUTAGE_SECONDS} s: {error!r}."
                    ) from error
            ends = [child.sentinel for child in self._children.values()]
            if self._bell in wait([self._bell, *ends], pause):
                os.read(self._bell, 4096)
        raise StorageError("The Prefect server that `serve` had started has ended.")

    def stop(self) -> None:
        """Stop the runs, and leave them for the next start.

        The deployments are not paused, so a pause is always an operator's.
        """
        _stop(list(self._children.values()))
        with suppress(httpx.HTTPError, ObjectNotFound):
            for run in watchdog.runs_in("PENDING", "RUNNING"):
                if run.id in self._children and run.deployment_id in self._resumed:
                    watchdog.set_state(run.id, Scheduled(message="It resumes when `serve` does."))
                elif run.id in self._children:
                    watchdog.set_state(run.id, Cancelled(message="`serve` was stopped."))
            watchdog.end_dead_runs()

    def _turn(self) -> float:
        """Do what is due now, and return the seconds until the next turn."""
        self._reap()
        if self._children:
            cancelling = {run.id for run in watchdog.runs_in("CANCELLING")}
            _stop([each for key, each in self._children.items() if key in cancelling])
            self._reap()
        if time.monotonic() >= self._chores_at:
            self._do_chores()
        return max(0, min(self._start_due(), self._chores_at - time.monotonic()))

    def _reap(self) -> None:
        for key, child in list(self._children.items()):
            if not child.is_alive():
                del self._children[key]
                self._chores_at, self._chores_pause = 0, 2
                if child.exitcode:
                    self._not_before[key] = time.monotonic() + POLL_SECONDS

    def _do_chores(self) -> None:
        """Mend dead runs and send held events: often after a run's end, then ever more rarely."""
        watchdog.end_dead_runs()
        watchdog.run_crashed_again(self._resumed, list(self._children))
        for outbox in (Outbox.of_site(self._site), Outbox.at_home()):
            try:
                outbox.deliver_all()
            except OSError as error:
                log.warning(f"Cannot look for unsent events: {error}")
        self._chores_at = time.monotonic() + self._chores_pause
        self._chores_pause = min(2 * self._chores_pause, _CHORES_SECONDS)

    def _start_due(self) -> float:
        """Start the runs that are due. Returns the seconds until the next run or the next poll."""
        soon = datetime.now(UTC) + timedelta(seconds=POLL_SECONDS)
        with get_client(sync_client=True) as client:
            runs = client.get_scheduled_flow_runs_for_deployments(list(self._entry_points), soon)
        self._not_before = {k: at for k, at in self._not_before.items() if at > time.monotonic()}
        for run in self._drop_missed(runs):  # the earliest first
            if run.id in self._children or run.id in self._not_before:
                continue
            if len(self._children) >= self._limit:
                break
            assert run.next_scheduled_start_time and run.deployment_id
            if (ahead := run.next_scheduled_start_time.timestamp() - time.time()) > 0:
                return ahead
            arguments = (self._entry_points[run.deployment_id], run.id)
            process = multiprocessing.get_context("forkserver").Process(
                None, execute, None, arguments
            )
            process.start()
            self._children[run.id] = process
        return POLL_SECONDS

    def _drop_missed(self, runs: list[FlowRunResponse]) -> list[FlowRunResponse]:
        """Of a schedule's runs that are overdue, as after an outage, delete all but the last."""
        now = datetime.now(UTC)
        overdue = [
            run
            for run in runs
            if run.auto_scheduled
            and run.deployment_id not in self._resumed
            and run.id not in self._children
            and (run.next_scheduled_start_time or now) < now
        ]
        last = {run.deployment_id: run.id for run in overdue}
        missed = {run.id for run in overdue} - set(last.values())
        with get_client(sync_client=True) as client:
            for identity in missed:
                with suppress(ObjectNotFound):
                    client.delete_flow_run(identity)
        return [run for run in runs if run.id not in missed]

    async def _listen(self) -> None:
        names = ["prefect.flow-run.Scheduled", "prefect.flow-run.Cancelling"]
        ours = {"id": [f"prefect.deployment.{key}" for key in self._entry_points]}
        while True:
            wanted = EventFilter.model_validate({"event": {"name": names}, "related": ours})
            with suppress(Exception):  # a proxy may pass no websocket, and polling still works
                async with get_events_subscriber(wanted) as events:
                    async for _ in events:
                        os.write(self._ring, b".")
            await asyncio.sleep(_CHORES_SECONDS)


def _stop(processes: list[BaseProcess]) -> None:
    for process in processes:
        if process.pid and process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(process.pid, STOP)
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
