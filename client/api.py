"""Prefect's REST API, spoken with the standard library."""

import base64
import http.client
import json
import re
import ssl
import time
import urllib.error
import urllib.request
import uuid
from typing import Any

from ckptcore.errors import CkptError, StorageError, redact
from ckptflow.client.settings import api_setting, setting

_TRANSIENT = (408, 429, 500, 502, 503, 504)
_CLOUD = re.compile(r"https://api\.(prefect\.cloud)/api/accounts/([^/]+)/workspaces/([^/]+)")


class NotifyError(CkptError, RuntimeError):
    """The event did not arrive, or the export that was waited for has failed."""

    def __init__(
        self, cause: str, remedy: str = "", exit_code: int = StorageError.exit_code
    ) -> None:
        super().__init__(cause, remedy)
        self.exit_code = exit_code


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, and take the credentials along."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Api:
    """The server that Prefect's settings name."""

    def __init__(self) -> None:
        url = api_setting("url")
        if not url or not url.startswith(("http://", "https://")):
            raise NotifyError(
                "No Prefect server is configured.",
                "Set PREFECT_API_URL to what `ckptflow serve` prints, such as "
                "http://127.0.0.1:4200/api.",
            )
        self.url, self._headers = url.rstrip("/"), _headers()
        tls = [urllib.request.HTTPSHandler(context=_tls())] if url.startswith("https") else []
        self._opener = urllib.request.build_opener(_NoRedirects, *tls)

    @property
    def ui(self) -> str:
        if given := setting("ui_url"):
            return redact(str(given).rstrip("/"))
        if cloud := _CLOUD.fullmatch(self.url):
            return cloud.expand(r"https://app.\1/account/\2/workspace/\3")
        return redact(f"{self.url.removesuffix('/api')}/v2")

    def link(self, run: object) -> str:
        return f"{self.ui}/runs/flow-run/{run}"

    def call(self, path: str, body: object, patience: float) -> Any:
        """POST `body`, or GET without one. Transient errors are retried for `patience` seconds."""
        deadline, pause = time.monotonic() + patience, 0.25
        while True:
            try:
                return self._call(path, body)
            except (OSError, http.client.HTTPException) as error:
                fault = getattr(error, "reason", error)
            if isinstance(fault, ssl.SSLCertVerificationError):
                raise NotifyError(
                    f"{self.url} has a certificate that is not trusted ({fault.verify_message}).",
                    "For a private CA, set PREFECT_API_SSL_CERT_FILE.",
                )
            if time.monotonic() + pause > deadline:
                raise NotifyError(
                    f"The request did not reach {self.url} in {patience:g} s: {fault}.",
                    "Check that the server is running, and that PREFECT_API_URL names it.",
                )
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def is_reachable(self) -> bool:
        try:
            return self._request("/health", None, seconds=5)[0] not in _TRANSIENT
        except (OSError, http.client.HTTPException):
            return False

    def _call(self, path: str, body: object) -> Any:
        status, data = self._request(path, body)
        if status == 403 and b"CSRF" in data and body is not None:
            client = str(uuid.uuid4())
            token = self._call(f"/csrf-token?client={client}", None)["token"]
            self._headers |= {"Prefect-Csrf-Client": client, "Prefect-Csrf-Token": token}
            status, data = self._request(path, body)
        if status in _TRANSIENT:
            raise ConnectionError(f"HTTP {status}")
        if status == 204:
            return None
        if status == 200 and data.startswith((b"{", b"[")):  # a page of the UI is no answer
            return json.loads(data)
        secret = "PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
        check = secret if status in (401, 403) else "PREFECT_API_URL, which ends in /api"
        raise NotifyError(f"{self.url}{path} answered HTTP {status}.", f"Check {check}.")

    def _request(self, path: str, body: object, seconds: float = 10) -> tuple[int, bytes]:
        data = None if body is None else json.dumps(body, default=str).encode()
        request = urllib.request.Request(self.url + path, data, self._headers)
        try:
            with self._opener.open(request, timeout=seconds) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()


def _headers() -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if auth := api_setting("auth_string"):
        headers["Authorization"] = f"Basic {base64.b64encode(auth.encode()).decode()}"
    elif key := api_setting("key"):
        headers["Authorization"] = f"Bearer {key}"
    custom = setting("client", "custom_headers") or {}
    try:
        return headers | dict(json.loads(custom) if isinstance(custom, str) else custom)
    except (ValueError, TypeError):
        raise NotifyError(
            "PREFECT_CLIENT_CUSTOM_HEADERS is no JSON object.", 'Write it as {"NAME": "VALUE"}.'
        ) from None


def _tls() -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=api_setting("ssl_cert_file"))
    except OSError as error:
        raise NotifyError(f"PREFECT_API_SSL_CERT_FILE cannot be read: {error}") from error
    if str(api_setting("tls_insecure_skip_verify")).lower() in ("1", "true", "yes", "on"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
