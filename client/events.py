"""Sends `training.finished`. Prefect's own `emit_event` reports success when nothing arrived."""

import os
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ckptcore.job.paths import ONE_PATH, SEVERAL_PATHS, split_weight
from ckptflow.client.api import Api, NotifyError
from ckptflow.client.following import Follower

TRAINING_FINISHED = "training.finished"
PATIENCE_SECONDS = 30


def notify(
    source: str | os.PathLike[str],
    name: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    timeout: float = PATIENCE_SECONDS,
    wait: bool = False,
) -> str:
    """Tell `ckptflow serve` that the checkpoint at `source` is finished. Returns the event's id.

    `name` is the export's, and `options` are job fields. It tries for `timeout` seconds, and
    raises `NotifyError` unless the Prefect server has accepted the event.

    With `wait`, it follows the run, and returns the export's path or URL instead. If the export
    fails, the error has the cause and the `exit_code`.
    """
    api, payload = Api(), payload_of(source, name, options)
    if not wait:
        return send(api, TRAINING_FINISHED, payload, timeout)
    follower = Follower(api, payload, timeout)
    send(api, TRAINING_FINISHED, payload, timeout)
    print(f"Prefect flow run: {follower.link()}", file=sys.stderr, flush=True)
    ending = follower.wait()
    print(ending, file=sys.stderr, flush=True)
    return ending.dest


def payload_of(
    source: str | os.PathLike[str], name: str | None, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    sent = {key: _option_as_sent(key, value) for key, value in (options or {}).items()}
    optional = {"name": name, "options": sent}
    return {"source": _as_sent(source)} | {key: value for key, value in optional.items() if value}


def _as_sent(source: str | os.PathLike[str]) -> str:
    """Make a path absolute if it exists here. The service looks for any other under its root."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else path


def _option_as_sent(key: str, value: Any) -> Any:
    name = str(key).strip().lower().lstrip("-").replace("-", "_")
    if name not in (*ONE_PATH, *SEVERAL_PATHS, "average"):
        return value
    if isinstance(value, list | tuple):
        return [_option_as_sent(key, each) for each in value]
    if not isinstance(value, str | os.PathLike):
        return value  # the run says what is wrong with it
    text = path = os.fspath(value)
    if name == "average":
        with suppress(ValueError):
            path = split_weight(text)[0]
    return _as_sent(path) + text.removeprefix(path)


def send(api: Api, event: str, payload: Mapping[str, Any], timeout: float) -> str:
    # One id for all tries, so that the server drops a repeat. A later call is a new event.
    identity = str(uuid.uuid4())
    body = {
        "id": identity,
        "occurred": datetime.now(UTC).isoformat(),
        "event": event,
        "resource": {"prefect.resource.id": "ckptflow.trainer"},
        "payload": payload,
    }
    if api.call("/events", [body], timeout) is not None:
        raise NotifyError(f"{api.url} is no Prefect server.", "Check PREFECT_API_URL.")
    return identity
