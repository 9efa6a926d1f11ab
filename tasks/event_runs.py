"""What events have asked for, so that the sweep exports nothing without its name and options."""

from contextlib import suppress
from functools import cache

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter
from prefect.client.schemas.sorting import FlowRunSort

from ckptcore.errors import OptionError
from ckptcore.formats.steps import PICKING
from ckptflow.client import labels
from ckptflow.intake.export_paths import with_final_model
from ckptflow.intake.site import Payload, Site
from ckptflow.intake.sweeping import Asked, Events


def events_of(site: Site) -> Events:
    """Each call gives the last event of each source, of the 200 newest, unless it was wrong."""
    flow = FlowFilter.model_validate({"name": {"any_": [labels.EVENT_FLOW]}})
    resolved = cache(lambda source: with_final_model(site.inside(source)))  # which lists it

    def read() -> dict[str, Asked]:
        with get_client(sync_client=True) as client:
            newest = FlowRunSort.EXPECTED_START_TIME_DESC
            runs = client.read_flow_runs(flow_filter=flow, sort=newest)
        asked: dict[str, Asked] = {}
        for run in runs:
            if run.state and run.labels.get(labels.EXIT_CODE) != OptionError.exit_code:
                with suppress(OptionError, OSError):
                    payload = Payload.read(str(run.parameters.get("payload")))
                    if not any(Payload.key(key) in PICKING for key in payload.options):
                        event = Asked(payload, run.state.is_final())
                        asked.setdefault(resolved(payload.source), event)
        return asked

    return read
