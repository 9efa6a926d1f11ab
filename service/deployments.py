"""Registers the deployments of prefect.yaml for `serve`, which runs them without a work pool."""

import logging
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pkgutil import resolve_name
from typing import Any, cast
from uuid import UUID

import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.events.actions import DoNothing
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType

from ckptcore.errors import OptionError, StorageError
from ckptcore.version import VERSION
from ckptflow.client.api import Api
from ckptflow.client.events import send
from ckptflow.intake.site import Site
from ckptflow.service.watchdog import runs_in

log = logging.getLogger(__name__)

_PROBE = "ckptflow.probe"
_STARTED = "+started."  # in a deployment's version, before the time at which `serve` started


def define(site: Site, schedules: dict[str, str | None]) -> dict[str, RunnerDeployment]:
    """Return the deployments by entry point. `schedules` has the operator's, by flow name."""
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
        version=f"{VERSION}{_STARTED}{datetime.now(UTC):%Y%m%dT%H%M%S.%f}",
        parameters={"site": site.model_dump(mode="json")} if "parameters" in defined else None,
        triggers=[DeploymentEventTrigger(**each) for each in defined.get("triggers", ())],
        schedule=_schedule(when),
        concurrency_limit=limit and ConcurrencyLimitConfig(**limit),
        # The default is a path from the working folder, which breaks an installed wheel.
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _schedule(text: str) -> Schedule | None:
    """Parse seconds, a cron line in UTC, or `off`."""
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
    """Create or update the deployments, and wait until the server acts on events.

    Returns each deployment's entry point by its id.
    """
    with get_client(sync_client=True) as client:
        _carry_over_pauses(client, list(wanted.values()))
    ids = {cast(UUID, deployment.apply()): entry for entry, deployment in wanted.items()}
    unscheduled = [key for key, entry in ids.items() if not wanted[entry].schedules]
    _delete_scheduled_runs(unscheduled)
    _wait_until_heard()
    return ids


def _carry_over_pauses(client: SyncPrefectClient, wanted: list[RunnerDeployment]) -> None:
    """Keep what an operator has turned off: a deployment, its schedule or its trigger."""
    pairs = []
    for new in wanted:
        with suppress(ObjectNotFound):
            pairs.append((client.read_deployment_by_name(new.full_name), new))
    # A `serve` whose versions lack the mark paused all of its deployments when it stopped.
    was_stopped = all(old.paused and _STARTED not in (old.version or "") for old, _ in pairs)
    for old, new in pairs:
        new.paused = old.paused and not was_stopped
        is_unscheduled = bool(old.schedules) and not any(each.active for each in old.schedules)
        for schedule in new.schedules or ():
            schedule.active = not is_unscheduled
        triggers = client.read_resource_related_automations(f"prefect.deployment.{old.id}")
        ours = [each for each in new.triggers if isinstance(each, DeploymentEventTrigger)]
        names = {trigger.name for trigger in ours}
        is_deaf = any(each.name in names and not each.enabled for each in triggers)
        for trigger in ours:
            trigger.enabled = not is_deaf
        if new.paused or is_unscheduled or is_deaf:
            log.warning(f"{new.full_name} stays turned off, as it was. The UI can turn it on.")


def _delete_scheduled_runs(deployments: list[UUID]) -> None:
    """Delete the overdue runs of a schedule that this start has turned off."""
    with get_client(sync_client=True) as client:
        for run in runs_in("SCHEDULED", deployment_id={"any_": deployments}):
            if run.auto_scheduled:
                client.delete_flow_run(run.id)


def _wait_until_heard(seconds: float = 60) -> None:
    """Wait until the server has loaded our trigger, which it has once a newer automation fires."""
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
