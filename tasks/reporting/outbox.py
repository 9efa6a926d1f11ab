"""Sends `checkpoint.published` at least once, whatever dies and whenever.

The event is written down before its export is published. The export's own run, or a later run,
sends the event once the export is there, and always with the same id.
"""

import logging
import os
import time
from datetime import UTC, datetime
from typing import Any, Self
from uuid import uuid4

import httpx
from prefect import get_client
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from ckptcore.containers import manifest
from ckptcore.errors import CkptError
from ckptcore.stages.result import Result
from ckptcore.workspace.destination import export_at
from ckptcore.workspace.leftovers import is_taken
from ckptcore.workspace.plan_store import Summary, Workspace
from ckptflow.client.settings import EMBEDDED
from ckptflow.intake.records import Record, Records, digest
from ckptflow.intake.site import Site
from ckptflow.tasks.reporting.outcome import resource_of

log = logging.getLogger(__name__)

PUBLISHED = "checkpoint.published"
_FIELDS = ("source", "dest", "format", "to", "tensors", "size", "names", "checked", "loads")
_STORED_SECONDS = 20  # by when a server has stored an event that it accepted


class Outbox:
    def __init__(self, records: Records, until_stored: bool) -> None:
        """`until_stored` keeps an event after it is sent: a server queues it in memory first."""
        self._records, self._until_stored = records, until_stored
        self._held: dict[str, Record] = {}

    @classmethod
    def of_site(cls, site: Site) -> Self:
        return cls(site.records("outbox"), until_stored=True)

    @classmethod
    def at_home(cls) -> Self:
        """Return the outbox of `convert`, which leaves nothing beside its export."""
        settings = get_current_settings()
        # An embedded server has another port each time.
        server = "embedded" if EMBEDDED in os.environ else digest(settings.api.url)
        folder = settings.home / "ckptflow-outbox" / server
        return cls(Records(str(folder)), until_stored=False)

    def hold(self, workspace: Workspace) -> None:
        """Write down the event of a staged export. Call this just before publishing."""
        plan, staged = workspace.plan(), manifest.require(workspace.export)
        summary = plan.summary.model_copy(update=staged["model"])
        checks = staged["job"]["verify"], staged.get("metrics", {}), staged.get("reference")
        event = _event(summary, "published", *checks)
        event["payload"]["warnings"] = staged["model"]["warnings"]  # with those of the check
        record = {"dest": workspace.dest, "fingerprint": staged["fingerprint"], "event": event}
        self._held[workspace.dest] = record
        try:
            self._records.put(workspace.dest, record)
        except OSError as error:
            log.warning(f"If the server is down, {PUBLISHED} will be lost: {error}")

    def announce(self, dest: str, result: Result) -> None:
        """Send the event of a finished export. If that fails, the run still succeeds."""
        try:
            if record := self._held.pop(dest, None) or self._records.get(dest):
                self._deliver(record)
            if result.status == "unchanged":
                reference = result.reference.model_dump() if result.reference else None
                _send(_event(result, result.status, result.verified, result.metrics, reference))
            if not self._until_stored:
                self.deliver_all()
        except (httpx.HTTPError, OSError) as error:
            log.warning(f"{PUBLISHED} is kept for a later run to send: {error!r}")

    def deliver_all(self) -> None:
        """Send the events that earlier runs have left."""
        for record in self._records.all():
            try:
                if not is_taken(record["dest"]):
                    self._deliver(record)
            except (CkptError, OSError, KeyError, httpx.HTTPStatusError) as error:
                log.warning(f"{PUBLISHED} of {record.get('dest')} is still to be sent: {error!r}")

    def _deliver(self, record: Record) -> None:
        dest, event, sent = record["dest"], record["event"], record.get("sent")
        if sent and time.time() < sent + _STORED_SECONDS:
            return
        is_due = not _is_stored(event) if sent else _is_published(record)
        if is_due:
            _send(event)
        if self._records.get(dest).get("event") != event:
            return  # the record belongs to a newer export by now
        if is_due and self._until_stored:
            self._records.put(dest, record | {"sent": time.time()})
        else:
            self._records.drop(dest)


def _is_published(record: Record) -> bool:
    found = export_at(record["dest"])
    return bool(found and found["fingerprint"] == record["fingerprint"])


def _event(
    summary: Summary,
    status: str,
    verified: str | None,
    metrics: dict[str, float],
    reference: dict[str, Any] | None,
) -> dict[str, Any]:
    payload = {field: getattr(summary, field) for field in _FIELDS}
    payload |= {"status": status, "verified": verified, "metrics": metrics, "reference": reference}
    return {
        "id": str(uuid4()),
        "event": PUBLISHED,
        "resource": resource_of(summary.dest),
        "related": _related(),
        "payload": payload | {"warnings": summary.warnings},
    }


def _related() -> list[dict[str, str]]:
    """List the resources by which automations match a flow, a deployment or a tag."""
    context = FlowRunContext.get()
    assert context and context.flow_run and context.flow
    run = context.flow_run
    related = [_resource("flow-run", run.id) | {"prefect.resource.name": run.name}]
    related += [_resource("tag", tag) for tag in sorted(run.tags)]
    related.append(_resource("flow", run.flow_id) | {"prefect.resource.name": context.flow.name})
    others = {"deployment": run.deployment_id, "work-pool": run.work_pool_id}
    others["work-queue"] = run.work_queue_id
    return related + [_resource(kind, each) for kind, each in others.items() if each]


def _resource(kind: str, identity: object) -> dict[str, str]:
    return {"prefect.resource.id": f"prefect.{kind}.{identity}", "prefect.resource.role": kind}


def _send(event: dict[str, Any]) -> None:
    with get_client(sync_client=True) as client:
        client.request(
            "POST", "/events", json=[event | {"occurred": datetime.now(UTC).isoformat()}]
        )


def _is_stored(event: dict[str, Any]) -> bool:
    wanted = {"id": {"id": [event["id"]]}}
    with get_client(sync_client=True) as client:
        return bool(
            client.request("POST", "/events/filter", json={"filter": wanted}).json()["events"]
        )
