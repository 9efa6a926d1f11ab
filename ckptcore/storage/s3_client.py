"""A botocore client with the settings that s3fs would have, from fsspec's configuration.

This is the only module that uses a private part of botocore: the client's `_endpoint`, through
which `get_range` sends a signed request again. tests/storage/test_private_parts.py guards that use.
"""

import hashlib
import os
import threading
import time
from base64 import b64encode
from copy import copy
from functools import lru_cache, partial
from typing import Any

import botocore.session
import fsspec.config
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.response import StreamingBody

from ckptcore.errors import OptionError
from ckptcore.storage.background import CONNECTIONS

_DEFAULTS: dict[str, Any] = {
    "retries": {"total_max_attempts": 1},  # botocore's retries would multiply ckptflow's
    "max_pool_connections": 3 * CONNECTIONS,  # reading, uploading, and small requests
    "connect_timeout": 5,
    "read_timeout": 60,
    # A checksum that we send proves nothing, because some stores accept a wrong one.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_SIGNATURE_SECONDS = 60  # stores accept a signature for at least five minutes
_making = threading.Lock()
_getting = threading.local()


class Client:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._boto = _boto_client(settings)
        self._boto.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        self._boto.meta.events.register("before-send.s3.GetObject", _add_range)
        # The number of a signing period, and each object's request that was signed in the period.
        self._signed: tuple[int, dict[tuple[str, ...], Any]] = 0, {}
        self._always = dict(settings.get("s3_additional_kwargs") or {})
        if settings.get("requester_pays"):
            self._always["RequestPayer"] = "requester"

    def call(self, method: str, **arguments: Any) -> Any:
        """Call `method`, adding the configured arguments that it takes, such as the encryption."""
        meta = self._boto.meta
        operation = meta.service_model.operation_model(meta.method_to_api_mapping[method])
        always = {k: v for k, v in self._always.items() if k in operation.input_shape.members}
        send = partial(getattr(self._boto, method), **always | arguments)
        try:
            return send()
        except ClientError as error:
            if (
                method not in ("put_object", "upload_part")
                or "content-md5" not in str(error).lower()
            ):
                raise
        # A bucket with Object Lock insists on Content-MD5. Other buckets are spared its cost.
        meta.events.register(f"before-sign.s3.{operation.name}", _add_md5, operation.name)
        return send()

    def get_range(self, address: dict[str, str], span: str) -> tuple[int, Any]:
        """Fetch a range of an object. Return the range's size, and a stream of its bytes.

        A small `get_object` takes three times the CPU of sending a ready request, and a checkpoint
        needs thousands of requests. So the Range header is left unsigned, and an object's first
        request is sent again with other ranges.
        """
        period, key = int(time.monotonic() // _SIGNATURE_SECONDS), tuple(address.values())
        if self._signed[0] != period:
            self._signed = period, {}
        signed = self._signed[1]
        if request := copy(signed.get(key)):
            request.headers = {**request.headers, "Range": span}
            response = self._boto._endpoint.http_session.send(request)
            if response.status_code == 206:
                size = int(response.headers["Content-Length"])
                return size, StreamingBody(response.raw, size)
            response.raw.close()  # `get_object` below handles any other answer
        _getting.span = span
        answer = self.call("get_object", **address)
        signed[key] = _getting.request
        return answer["ContentLength"], answer["Body"]


def client() -> Client:
    """Return the client for the current settings. It is made again when the settings change."""
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _making:
        return _client(os.getpid(), variables, repr(_settings()))


@lru_cache(4)
def _client(*_: object) -> Client:
    try:
        return Client(_settings())
    except (botocore.exceptions.BotoCoreError, ValueError, TypeError) as error:
        raise OptionError(f"Cannot open s3:// URLs: {error}") from error


def _settings() -> dict[str, Any]:
    return {**fsspec.config.conf.get("s3", {}), **fsspec.config.conf.get("s3a", {})}


def _boto_client(settings: dict[str, Any]) -> Any:
    profile = settings.get("profile") or getattr(settings.get("session"), "profile", None)
    arguments = {
        "aws_access_key_id": settings.get("key") or settings.get("username"),
        "aws_secret_access_key": settings.get("secret") or settings.get("password"),
        "aws_session_token": settings.get("token"),
        "endpoint_url": settings.get("endpoint_url"),
        "use_ssl": settings.get("use_ssl", True),
    }
    config = _DEFAULTS | (settings.get("config_kwargs") or {})
    config.pop("connector_args", None)  # aiohttp's
    if settings.get("anon"):
        config["signature_version"] = botocore.UNSIGNED
    # A signed payload costs a SHA-256 of every byte.
    config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
    return botocore.session.Session(profile=profile).create_client(
        "s3", config=Config(**config), **arguments | (settings.get("client_kwargs") or {})
    )


def _add_range(request: Any, **_: Any) -> None:
    request.headers["Range"], _getting.request = _getting.span, request


def _add_md5(request: Any, **_: Any) -> None:
    """Add Content-MD5, which botocore no longer sends. Older MinIO needs it on a bulk delete."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = b64encode(digest).decode()
