"""A run whose process has died must not stay Running."""

from datetime import timedelta

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.states import Crashed

from ckptcore.storage.lock import is_dead
from ckptflow.service.servers import HEARTBEAT_SECONDS
from ckptflow.tasks.reporting.outcome import MACHINE_LABEL, PID_LABEL

TAG = "ckptflow"
AUTOMATION = "ckptflow: crash runs without a heartbeat"
_MESSAGE = "Its process died. Running the same job again resumes it."
_ENDS = ("Completed", "Failed", "Cancelled", "Crashed")


def crash_dead_runs() -> None:
    """Those of this machine, at once. The embedded server runs no automations."""
    running = {"tags": {"all_": [TAG]}, "state": {"type": {"any_": ["RUNNING", "CANCELLING"]}}}
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(running)):
            pid = run.labels.get(PID_LABEL)
            if isinstance(pid, int) and is_dead(str(run.labels.get(MACHINE_LABEL)), pid):
                client.set_flow_run_state(run.id, Crashed(message=_MESSAGE), force=True)


def watch_heartbeats(silence_seconds: float = 4 * HEARTBEAT_SECONDS) -> None:
    """Have the server crash any run of ours that falls silent, on whatever machine."""
    trigger = {
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": {"prefect.resource.id": f"prefect.tag.{TAG}"},
        "after": ["prefect.flow-run.heartbeat"],
        "expect": [f"prefect.flow-run.{event}" for event in ("heartbeat", *_ENDS)],
        "for_each": ["prefect.resource.id"],
        "posture": "Proactive",
        "within": timedelta(seconds=silence_seconds),
    }
    automation = AutomationCore(
        name=AUTOMATION,
        trigger=EventTrigger.model_validate(trigger),
        actions=[ChangeFlowRunState(state=StateType.CRASHED, message=_MESSAGE)],
    )
    with get_client(sync_client=True) as client:
        if not client.read_automations_by_name(AUTOMATION):
            client.create_automation(automation)
