"""Announces checkpoints from a training process, which it never delays and never stops."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptcore.errors import redact
from ckptflow.client.events import notify

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10


class Announcer(NamedTuple):
    options: Mapping[str, Any] | None
    timeout: float

    def announce(self, source: str) -> None:
        """Send the event. If that fails, log a warning."""
        try:
            notify(source, options=self.options, timeout=self.timeout)
        except Exception as error:
            log.warning(redact(f"{source} was not announced, so it waits for a sweep. {error}"))

    def announce_in_background(self, source: str | os.PathLike[str]) -> None:
        """Send the event from a thread. The process waits for that thread before it exits."""
        path = os.fspath(source)
        path = path if "://" in path else os.path.abspath(path)
        threading.Thread(target=self.announce, args=(path,), daemon=False).start()
