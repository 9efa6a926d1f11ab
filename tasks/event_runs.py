"""What events have asked for, so that the sweep exports nothing without its name and options."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort

from ckptcore.errors import OptionError
from ckptcore.formats.steps import PICKING
from ckptflow.client import labels
from ckptflow.intake.facts import Event
from ckptflow.intake.listings import Listings
from ckptflow.intake.site import Payload, Site


def event_reader(site: Site) -> Callable[[], dict[str, Event]]:
    """Return a function that reads the last event of each source, among the 200 newest events.

    It leaves out events whose options were wrong, and those that chose among a run's steps.
    """
    flow = FlowFilter.model_validate({"name": {"any_": [labels.EVENT_FLOW]}})

    @cache  # it lists the source
    def resolve(source: str) -> str:
        url = site.inside(source)
        return Listings().final_model(url) or url

    def read() -> dict[str, Event]:
        with get_client(sync_client=True) as client:
            newest = FlowRunSort.EXPECTED_START_TIME_DESC
            runs = client.read_flow_runs(flow_filter=flow, sort=newest)
        events: dict[str, Event] = {}
        for run in runs:
            if run.state and run.labels.get(labels.EXIT_CODE) != OptionError.exit_code:
                with suppress(OptionError, OSError):
                    payload = Payload.read(str(run.parameters.get("payload")))
                    if not any(Payload.key(key) in PICKING for key in payload.options):
                        events.setdefault(resolve(payload.source), _event(run, payload))
        return events

    return read


def _event(run: FlowRun, payload: Payload) -> Event:
    assert run.state and run.created
    ended_at = run.state.timestamp.timestamp() if run.state.is_final() else None
    return Event(payload, run.created.timestamp(), ended_at, run.state.is_cancelled())
