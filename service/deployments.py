"""The deployments that `serve` registers. deployments/prefect.yaml has the same for work pools."""

import time
from datetime import timedelta
from typing import Any

from prefect import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.events.actions import DoNothing
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType

from ckptcore.errors import OptionError, StorageError
from ckptflow.client.events import TRAINING_FINISHED, send
from ckptflow.flows.audit import audit
from ckptflow.flows.convert import convert
from ckptflow.flows.event import on_training_finished
from ckptflow.flows.sweep import sweep
from ckptflow.service.watchdog import TAG
from ckptflow.tasks.intake.site import Site

NAME = "ckptflow"
_PAYLOAD = {"__prefect_kind": "jinja", "template": "{{ event.payload | tojson }}"}
_PROBE = "ckptflow.probe"


def schedule(text: str) -> Schedule | None:
    """Seconds, a cron line in UTC, or `off`."""
    try:
        if text.strip().lower() == "off":
            return None
        if len(text.split()) > 1:
            return Cron(text, timezone="UTC")
        if float(text) >= 1:
            return Interval(timedelta(seconds=float(text)))
    except (ValueError, OverflowError):
        pass
    raise OptionError(f"{text!r} is no schedule. Give seconds, a cron line of five fields, or off.")


def deployments(
    site: Site, sweeps: Schedule | None, audits: Schedule | None
) -> list[RunnerDeployment]:
    # By module: the default is a path from the working folder, which breaks an installed wheel.
    common: dict[str, Any] = {"tags": [TAG], "entrypoint_type": EntrypointType.MODULE_PATH}
    on_site = {**common, "parameters": {"site": site.model_dump(mode="json")}}
    # A sweep that is still busy makes the next one needless.
    one_at_a_time = ConcurrencyLimitConfig.model_validate(
        {"limit": 1, "collision_strategy": "CANCEL_NEW"}
    )
    alone = {**on_site, "concurrency_limit": one_at_a_time}
    trigger = DeploymentEventTrigger(expect={TRAINING_FINISHED}, parameters={"payload": _PAYLOAD})
    return [
        RunnerDeployment.from_flow(convert, NAME, **common),
        RunnerDeployment.from_flow(on_training_finished, NAME, triggers=[trigger], **on_site),
        RunnerDeployment.from_flow(sweep, NAME, schedule=sweeps, **alone),
        RunnerDeployment.from_flow(audit, NAME, schedule=audits, **alone),
    ]


def wait_until_heard(seconds: float = 60) -> None:
    """A server loads new automations a little later. Once a newer one fires, ours is loaded."""
    trigger = EventTrigger(expect={_PROBE})
    probe = AutomationCore(name=_PROBE, trigger=trigger, actions=[DoNothing()])
    with get_client(sync_client=True) as client:
        identity = client.create_automation(probe)
        fired = {"resource": {"id": [f"prefect.automation.{identity}"]}}
        fired["event"] = {"name": ["prefect.automation.triggered"]}
        try:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                send(_PROBE, {}, timeout=seconds)
                time.sleep(0.5)
                if client.request("POST", "/events/filter", json={"filter": fired}).json()[
                    "events"
                ]:
                    return
        finally:
            client.delete_automation(identity)
    raise StorageError(
        "The Prefect server takes events but fires no automation. Are its services on?"
    )
