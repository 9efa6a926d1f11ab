"""Retries with backoff, for faults that pass."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckptcore.errors import CkptError, Stopped, redact

T = TypeVar("T")

ATTEMPTS = 9  # about 20 s of waiting in all: a store that is down for longer fails the run
_PASSING_STATUS = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "SlowDown", "ConditionalRequestConflict"}
# Matched by name, because each of these libraries is optional.
_PASSING_CLASSES = {
    "ConnectionError",  # built in, and botocore's
    "TimeoutError",
    "HTTPClientError",  # botocore
    "IncompleteReadError",
    "ResponseParserError",
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "TransportError",  # httpx
}

log = logging.getLogger(__name__)
_thread = threading.local()


def give_up_on(stop: threading.Event) -> None:
    """From now on, this thread stops waiting for a retry when `stop` is set."""
    _thread.stop = stop


def retrying(url: str, call: Callable[[], T]) -> T:
    """The result of `call`. Whatever the client library raises leaves as an `OSError`."""
    attempt = 1
    while True:
        try:
            return call()
        except (CkptError, FileNotFoundError, FileExistsError):
            raise
        except Exception as error:
            if attempt == ATTEMPTS or not _passes(error):
                raise OSError(f"{url}: {str(error) or type(error).__name__}") from error
            log.debug(redact(f"Trying {url} again after: {error}"))
        _wait(min(0.1 * 2**attempt, 6) * random.uniform(0.5, 1))
        attempt += 1


def http_status(error: BaseException) -> int | None:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int):
            return status
    return None


def _passes(error: BaseException) -> bool:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and response.get("Error", {}).get("Code") in _PASSING_CODES:
            return True
        if any(kind.__name__ in _PASSING_CLASSES for kind in type(cause).__mro__):
            return True
    return http_status(error) in _PASSING_STATUS


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _wait(seconds: float) -> None:
    stop: threading.Event | None = getattr(_thread, "stop", None)
    if stop is None:
        time.sleep(seconds)
    elif stop.wait(seconds):
        raise Stopped("Stopped.")
