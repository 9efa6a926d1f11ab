"""Sends `training.finished`. Prefect's own `emit_event` reports success when nothing arrived."""

import base64
import http.client
import json
import os
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ckptcore.errors import redact
from ckptflow.client.settings import api_setting

TRAINING_FINISHED = "training.finished"
_PASSING = (408, 429, 500, 502, 503, 504)


class NotifyError(RuntimeError):
    """The event did not arrive."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, and take the credentials along."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def notify(
    source: str | os.PathLike[str],
    name: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    timeout: float = 30,
) -> str:
    """Tell `ckptflow serve` that the checkpoint at `source` is finished. Returns the event's id.

    `name` is the export's, and `options` are job fields. It tries for `timeout` seconds, and
    raises `NotifyError` unless the Prefect server has accepted the event.
    """
    payload: dict[str, Any] = {"source": as_sent(source)}
    payload |= {key: value for key, value in (("name", name), ("options", options)) if value}
    return send(TRAINING_FINISHED, payload, timeout)


def as_sent(source: str | os.PathLike[str]) -> str:
    """A path that exists here is made absolute. The service looks for any other under its root."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else path


def send(event: str, payload: Mapping[str, Any], timeout: float) -> str:
    api = api_setting("url")
    if not api or not api.startswith(("http://", "https://")):
        raise NotifyError(
            "No Prefect server is configured. Set PREFECT_API_URL to what `ckptflow serve` "
            "prints, such as http://127.0.0.1:4200/api."
        )
    # One id for all tries, so that the server drops a repeat. A later call is a new event.
    identity = str(uuid.uuid4())
    body = {
        "id": identity,
        "occurred": datetime.now(UTC).isoformat(),
        "event": event,
        "resource": {"prefect.resource.id": "ckptflow.trainer"},
        "payload": payload,
    }
    data = json.dumps([body], default=str).encode()
    request = urllib.request.Request(f"{api.rstrip('/')}/events", data, _headers())
    deadline, pause = time.monotonic() + timeout, 0.25
    while fault := _post(request):
        if time.monotonic() + pause > deadline:
            raise NotifyError(redact(f"The event did not reach {api} in {timeout:g} s: {fault}."))
        time.sleep(pause)
        pause = min(2 * pause, 5)
    return identity


def _headers() -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if auth := api_setting("auth_string"):
        headers["Authorization"] = f"Basic {base64.b64encode(auth.encode()).decode()}"
    elif key := api_setting("key"):
        headers["Authorization"] = f"Bearer {key}"
    return headers


def _post(request: urllib.request.Request) -> str | None:
    """None once the event has arrived, or else a fault that may pass."""
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=10) as response:
            status = response.status
    except urllib.error.HTTPError as error:
        status = error.code
    except (OSError, http.client.HTTPException) as error:
        return str(getattr(error, "reason", error))
    if status == 204:
        return None
    if status in _PASSING:
        return f"HTTP {status}"
    secret = "PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
    check = secret if status in (401, 403) else "PREFECT_API_URL, which ends in /api"
    raise NotifyError(redact(f"{request.full_url} answered HTTP {status}. Check {check}."))
