"""A botocore client with the settings that s3fs would have, from fsspec's configuration."""

import hashlib
import os
import threading
from base64 import b64encode
from functools import lru_cache
from typing import Any

import botocore.session
import fsspec.config
from botocore.config import Config

from ckptcore.errors import OptionError
from ckptcore.storage.background import CONNECTIONS

_DEFAULTS: dict[str, Any] = {
    "retries": {"total_max_attempts": 1},  # its retries and ours would multiply
    "max_pool_connections": 3 * CONNECTIONS,  # reading, uploading, and small requests
    "connect_timeout": 5,
    "read_timeout": 60,
    # Every byte is read back, which proves more: some stores accept a wrong checksum.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_making = threading.Lock()


class Client:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._boto = _boto_client(settings)
        self._boto.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        self._always = dict(settings.get("s3_additional_kwargs") or {})
        if settings.get("requester_pays"):
            self._always["RequestPayer"] = "requester"

    def call(self, method: str, **arguments: Any) -> Any:
        """With those of the configured arguments, such as the encryption, that `method` takes."""
        meta = self._boto.meta
        operation = meta.service_model.operation_model(meta.method_to_api_mapping[method])
        always = {k: v for k, v in self._always.items() if k in operation.input_shape.members}
        return getattr(self._boto, method)(**always | arguments)


def client() -> Client:
    """The same one for as long as the settings stay."""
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


def _add_md5(request: Any, **_: Any) -> None:
    """Older MinIO wants it on a bulk delete, and botocore has stopped sending it."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = b64encode(digest).decode()
