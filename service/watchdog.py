"""Ends the flow runs whose process has died, and schedules an event's run again."""

from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed, Failed, Scheduled

from ckptcore.errors import CkptError, StorageError
from ckptcore.storage.lock import is_dead
from ckptflow.client import labels
from ckptflow.intake.site import source_in
from ckptflow.tasks.cancellation import cancellation_error
from ckptflow.tasks.reporting.outcome import emit_failure, label, label_failure

AUTOMATION = "ckptflow: crash runs without a heartbeat"
MAX_CRASHES = 3  # of one run, which may be what kills its process
_MISSED_HEARTBEATS = 4
_REMEMBERED = timedelta(days=7)
_DIED = "Its process died. Running the same job again resumes it."


def runs_in(*states: str, **filters: Any) -> list[FlowRun]:
    wanted = {"tags": {"all_": [labels.TAG]}, "state": {"type": {"any_": states}}, **filters}
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted))


def set_state(run: UUID, state: State[Any]) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(run, state, force=True)


def end_dead_runs() -> None:
    """End this machine's dead runs now. An embedded server has no automation that would."""
    for run in runs_in("PENDING", "RUNNING", "CANCELLING"):
        pid = run.labels.get(labels.PID)
        if isinstance(pid, int) and is_dead(str(run.labels.get(labels.MACHINE)), pid):
            if run.state_type is StateType.CANCELLING:
                set_state(run.id, Cancelled())
                _announce(run, cancellation_error())
            else:
                set_state(run.id, Crashed(message=_DIED))


def run_crashed_again(deployments: list[UUID], alive: list[UUID]) -> None:
    """Schedule crashed runs again, so that an export keeps the name and options of its event."""
    recent = {"expected_start_time": {"after_": datetime.now(UTC) - _REMEMBERED}}
    for run in runs_in("CRASHED", deployment_id={"any_": deployments}, **recent):
        if run.id in alive:
            continue  # the run has only missed its heartbeats
        crashes = int(run.labels.get(labels.CRASHES) or 0) + 1
        if crashes < MAX_CRASHES:
            label(run.id, {labels.CRASHES: crashes})
            set_state(run.id, Scheduled(message="Its process died, so it runs again."))
        else:
            error = StorageError(
                f"The run's process died {crashes} times.",
                "Check whether the machine ran out of memory.",
            )
            label_failure(run.id, error)
            set_state(run.id, Failed(message=str(error)))
            _announce(run, error)


def _announce(run: FlowRun, error: CkptError) -> None:
    given = run.parameters
    if "payload" in given:
        emit_failure(source_in(str(given["payload"])), error)
    elif given.get("job"):
        emit_failure(str(given["job"].get("source")), error)


def heartbeat_patience() -> timedelta | None:
    seconds = get_current_settings().flows.heartbeat_frequency
    return timedelta(seconds=_MISSED_HEARTBEATS * seconds) if seconds else None


def watch_heartbeats(patience: timedelta | None, may_shorten: bool) -> None:
    """Have the server crash any run of ours that falls silent, on whatever machine."""
    if patience is None:
        return
    trigger = EventTrigger.model_validate(
        {
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": {"prefect.resource.id": f"prefect.tag.{labels.TAG}"},
            "after": ["prefect.flow-run.heartbeat"],
            "expect": ["prefect.flow-run.*"],  # the next one, or a state of whatever name
            "for_each": ["prefect.resource.id"],
            "posture": "Proactive",
            "within": patience,
        }
    )
    action = ChangeFlowRunState(state=StateType.CRASHED, message=_DIED)
    wanted = AutomationCore(name=AUTOMATION, trigger=trigger, actions=[action])
    with get_client(sync_client=True) as client:
        found = client.read_automations_by_name(AUTOMATION)
        if not found:
            client.create_automation(wanted)
        for old in found:
            assert isinstance(old.trigger, EventTrigger)
            trigger.within = patience if may_shorten else max(patience, old.trigger.within)
            if (old.trigger.within, old.trigger.expect) != (trigger.within, trigger.expect):
                update = {"trigger": trigger, "enabled": old.enabled}
                client.update_automation(old.id, wanted.model_copy(update=update))
