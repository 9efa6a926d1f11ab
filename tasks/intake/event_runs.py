"""What events have asked for, so that the sweep exports nothing without its name and options."""

from contextlib import suppress
from typing import NamedTuple

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter
from prefect.client.schemas.sorting import FlowRunSort

from ckptcore import sources
from ckptcore.errors import OptionError
from ckptflow.client import labels
from ckptflow.tasks.intake.naming import with_final_model
from ckptflow.tasks.intake.site import Payload, Site


class Asked(NamedTuple):
    payload: Payload
    has_ended: bool


def asked_by_source(site: Site) -> dict[str, Asked]:
    """The last event of each source, of the 200 newest, unless it was refused as wrong."""
    flow = FlowFilter.model_validate({"name": {"any_": [labels.EVENT_FLOW]}})
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(flow_filter=flow, sort=FlowRunSort.EXPECTED_START_TIME_DESC)
    asked: dict[str, Asked] = {}
    for run in runs:
        if run.state and run.labels.get(labels.EXIT_CODE) != OptionError.exit_code:
            with suppress(OptionError, OSError):
                payload = Payload.read(str(run.parameters.get("payload")))
                source = with_final_model(site.inside(payload.source))
                if not {"step", "average_last"} & set(map(Payload.key, payload.options)):
                    asked.setdefault(source, Asked(payload, run.state.is_final()))
    return asked


def asked_for(source: str, asked: dict[str, Asked]) -> Asked | None:
    return asked.get(source) or asked.get(sources.outer_folder(source))
