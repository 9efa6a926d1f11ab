"""Registers the deployments of prefect.yaml for `serve`, which runs them without a work pool."""

import time
from datetime import timedelta
from importlib.resources import files
from pkgutil import resolve_name
from typing import Any, cast
from uuid import UUID

import yaml
from prefect import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.events.actions import DoNothing
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType

from ckptcore.errors import OptionError, StorageError
from ckptflow.client.api import Api
from ckptflow.client.events import send
from ckptflow.intake.site import Site

_PROBE = "ckptflow.probe"


def deployments(site: Site, schedules: dict[str, str | None]) -> dict[str, RunnerDeployment]:
    """By entry point. `schedules` has what the operator gave, by the name of the flow."""
    defined = yaml.safe_load((files(__package__) / "prefect.yaml").read_bytes())["deployments"]
    return {each["entrypoint"]: _deployment(each, site, schedules) for each in defined}


def _deployment(
    defined: dict[str, Any], site: Site, schedules: dict[str, str | None]
) -> RunnerDeployment:
    flow = resolve_name(defined["entrypoint"])
    (default,) = defined.get("schedules", [{}])
    when = schedules.get(flow.name) or str(default.get("interval") or default.get("cron") or "off")
    limit = defined.get("concurrency_limit")
    return RunnerDeployment.from_flow(
        flow,
        defined["name"],
        tags=defined["tags"],
        parameters={"site": site.model_dump(mode="json")} if "parameters" in defined else None,
        triggers=[DeploymentEventTrigger(**each) for each in defined.get("triggers", ())],
        schedule=_schedule(when),
        concurrency_limit=limit and ConcurrencyLimitConfig(**limit),
        # The default is a path from the working folder, which breaks an installed wheel.
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _schedule(text: str) -> Schedule | None:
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
    raise OptionError(
        f"{text!r} is no schedule.", "Give seconds, a cron line of five fields, or off."
    )


def register(wanted: dict[str, RunnerDeployment]) -> dict[UUID, str]:
    """Returns each one's entry point by its id, once the server acts on events."""
    ids = {cast(UUID, deployment.apply()): entry for entry, deployment in wanted.items()}
    _wait_until_heard()
    return ids


def _wait_until_heard(seconds: float = 60) -> None:
    """A server loads new automations a little later. Once a newer one fires, ours is loaded."""
    trigger, api = EventTrigger(expect={_PROBE}), Api()
    probe = AutomationCore(name=_PROBE, trigger=trigger, actions=[DoNothing()])
    with get_client(sync_client=True) as client:
        identity = client.create_automation(probe)
        fired = {"resource": {"id": [f"prefect.automation.{identity}"]}}
        fired["event"] = {"name": ["prefect.automation.triggered"]}
        try:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                send(api, _PROBE, {}, timeout=seconds)
                time.sleep(0.5)
                if api.call("/events/filter", {"filter": fired}, seconds)["events"]:
                    return
        finally:
            client.delete_automation(identity)
    raise StorageError(
        "The Prefect server takes events but fires no automation.", "Turn its services on."
    )
