"""Follows the run that an event has started, to its end."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from ckptcore.errors import Stopped, redact
from ckptcore.text import one_line
from ckptflow.client import labels
from ckptflow.client.api import Api, NotifyError

_START_SECONDS = 60  # a busy server takes this long to fire an automation
_OUTAGE_SECONDS = 120  # outlasts a restart of `serve` and its server
_SLOWEST_POLL_SECONDS = 10


class Ending(NamedTuple):
    dest: str
    state: str  # the name of the run's last state
    message: str | None

    def __str__(self) -> str:
        caveat = f" ({self.state}: {self.message})" if self.message else ""
        return one_line(redact(f"Exported to {self.dest}{caveat}"))


class Follower:
    """Finds and follows the run of one event.

    A run knows only its event's payload, so the follower takes the first new run with that
    payload. Create the follower before sending the event.
    """

    def __init__(self, api: Api, payload: Mapping[str, Any], timeout: float) -> None:
        self._api, self._payload = api, json.loads(json.dumps(payload, default=str))
        self._earlier = self._runs(timeout)

    def link(self) -> str:
        return self._api.link(self._run)

    def wait(self) -> Ending:
        """Wait for the run to end. Raises `NotifyError` unless the export is there."""
        pause, alive = 0.5, time.monotonic()
        while True:
            run = self._api.call(f"/flow_runs/{self._run}", None, _OUTAGE_SECONDS)
            state, marks = run["state"], run["labels"]
            if state["type"] == "COMPLETED":
                return Ending(marks.get(labels.DEST, ""), state["name"], state["message"])
            if state["type"] == "CANCELLED":
                raise NotifyError("The run was cancelled.", exit_code=Stopped.exit_code)
            if state["type"] == "FAILED":
                cause = marks.get(labels.CAUSE) or state["message"] or "The run has failed."
                remedy, exit_code = marks.get(labels.REMEDY, ""), marks.get(labels.EXIT_CODE) or 1
                raise NotifyError(cause, remedy, exit_code)
            if state["type"] != "CRASHED":
                alive = time.monotonic()
            elif time.monotonic() - alive > _OUTAGE_SECONDS:  # `serve` would have run it again
                raise NotifyError(f"The run has crashed: {state['message']}")
            time.sleep(pause)
            pause = min(1.1 * pause, _SLOWEST_POLL_SECONDS)

    @cached_property
    def _run(self) -> str:
        deadline = time.monotonic() + _START_SECONDS
        while not (new := self._runs(_OUTAGE_SECONDS) - self._earlier):
            if time.monotonic() > deadline:
                raise NotifyError(
                    f"The event has arrived, but started no run in {_START_SECONDS} s.",
                    f"Start `ckptflow serve` on {self._api.url}.",
                )
            time.sleep(0.5)
        return min(new)

    def _runs(self, patience: float) -> set[str]:
        """Return the ids of the recent runs that have our payload."""
        newest = {"flows": {"name": {"any_": [labels.EVENT_FLOW]}}, "limit": 100}
        newest["sort"] = "EXPECTED_START_TIME_DESC"
        found = set()
        for run in self._api.call("/flow_runs/filter", newest, patience):
            with suppress(ValueError):
                if json.loads(str(run["parameters"].get("payload"))) == self._payload:
                    found.add(run["id"])
        return found
