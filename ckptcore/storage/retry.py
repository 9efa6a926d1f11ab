"""Retries requests after transient errors, with backoff."""

import logging
import random
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckptcore.errors import CkptError, redact
from ckptcore.storage import background, urls

T = TypeVar("T")

ATTEMPTS = 9  # about 20 s of waiting in all: a store that is down for longer fails the run
FIRST_WAIT = 0.2  # seconds
_TRANSIENT_STATUS = {408, 429, 500, 502, 503, 504}
_BY_STATUS: dict[int | None, type[OSError]] = {404: FileNotFoundError, 412: FileExistsError}
_TRANSIENT_CODES = {
    "RequestTimeout",
    "InternalError",
    "IncompleteBody",
    "SlowDown",
    "ConditionalRequestConflict",
}
# Matched by name, because each of these libraries is optional.
_TRANSIENT_CLASSES = {
    "ConnectionError",  # built in, and botocore's
    "TimeoutError",
    "HTTPClientError",  # botocore
    "IncompleteReadError",
    "ResponseParserError",
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "TransportError",  # httpx
    "ProtocolError",  # urllib3
    "SSLError",
    "ProxyError",  # gcsfs's word for 502
    "ServiceRequestError",  # Azure
    "ServiceResponseError",
}

log = logging.getLogger(__name__)


def retrying(url: str, call: Callable[[], T]) -> T:
    """Return the result of `call`. Any error of the client library is raised as an `OSError`."""
    attempt = 1
    while True:
        try:
            return background.run_stoppably(call)
        except CkptError:
            raise
        except (FileNotFoundError, FileExistsError, NotADirectoryError) as error:
            if urls.password_parts(url):
                raise type(error)(describe_error(url, error)) from None
            raise
        except Exception as error:
            if attempt == ATTEMPTS or not _is_transient(error):
                # A traceback would show the library's own text.
                raise _as_os_error(url, error) from None if urls.password_parts(url) else error
            log.debug(f"Trying {redact(url)} again after: {describe_error(url, error)}")
        background.sleep(
            min(FIRST_WAIT * 2 ** (attempt - 1), 30 * FIRST_WAIT) * random.uniform(0.5, 1)
        )
        attempt += 1


def describe_error(url: str, error: Exception) -> str:
    """A library's error as one line. Libraries may quote the password of `url` without a scheme."""
    text = redact(str(error))
    for part in urls.password_parts(url):
        text = text.replace(part, "")
    return " ".join(text.split()) or type(error).__name__


def _as_os_error(url: str, error: Exception) -> OSError:
    status, text = http_status(error), describe_error(url, error)
    # gcsfs gives a refusal no status.
    if status in (401, 403) or isinstance(error, PermissionError) or text.startswith("Forbidden:"):
        return PermissionError(text)
    return _BY_STATUS.get(status, OSError)(f"{redact(url)}: {text}")


def http_status(error: BaseException) -> int | None:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            known = (getattr(cause, name, None) for name in ("status", "status_code", "code"))
            status = getattr(response, "status_code", None) or next(filter(None, known), None)
        if isinstance(status, int):
            return status
    return None


def _is_transient(error: BaseException) -> bool:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and response.get("Error", {}).get("Code") in _TRANSIENT_CODES:
            return True
        if any(kind.__name__ in _TRANSIENT_CLASSES for kind in type(cause).__mro__):
            return True
    return http_status(error) in _TRANSIENT_STATUS


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
