"""Prefect servers of our own, with telemetry off."""

import gc
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

from ckptcore.errors import OptionError, StorageError
from ckptcore.util.gc_pause import without_gc
from ckptflow.client.settings import api_setting, prefect_home, setting

HOST = "127.0.0.1"
_START_SECONDS = 180  # a first start migrates the database, on a machine that may be busy

_QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
# By default the server records tasks one by one, and falls minutes behind a thousand of them.
_TUNED = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_UI_API_URL": "/api",
}


def quiet_defaults() -> None:
    """Turn telemetry off. Call this first: Prefect reads its settings when it is imported."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not any(setting(section, "heartbeat_frequency") for section in ("flows", "runner")):
        os.environ["PREFECT_FLOWS_HEARTBEAT_FREQUENCY"] = "30"  # Prefect's least


@contextmanager
def importing() -> Iterator[None]:
    """Import Prefect without garbage collection: the import makes millions of lasting objects."""
    with without_gc():
        yield
        gc.freeze()


def api_address(port: int, host: str = HOST) -> str:
    """The address at which this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": HOST, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/api" if ":" in host else f"http://{host}:{port}/api"


def require_protection(host: str) -> None:
    """Whoever reaches a Prefect server can run code on its runners."""
    try:
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except OSError as error:
        raise OptionError(f"--host {host} is no address of this machine ({error}).") from error
    if auth := api_setting("auth_string") or setting("server", "api", "auth_string"):
        os.environ["PREFECT_API_AUTH_STRING"] = auth
    elif not all(ip_address(address).is_loopback for address in addresses):
        raise OptionError(
            f"On {host}, anybody in the network could use the server to run code here.",
            "Set PREFECT_API_AUTH_STRING=USER:PASSWORD, here and for the trainers.",
        )


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def own_server(port: int, host: str = HOST) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a full server with its UI as a child process, while the block lasts."""
    _require_free(port, host)
    api = api_address(port, host)
    environment = {**_TUNED, **os.environ, "PREFECT_API_URL": api}
    if auth := api_setting("auth_string"):
        environment["PREFECT_SERVER_API_AUTH_STRING"] = (
            setting("server", "api", "auth_string") or auth
        )
    command = [sys.executable, "-P", "-m", "ckptflow.service.server_process", host, str(port)]
    prefect_home().mkdir(parents=True, exist_ok=True)
    log = prefect_home() / "ckptflow-server.log"
    with child(command, environment, log) as process:
        wait_until_ready(
            lambda: _answers(api), lambda: process.poll() is None, f"Prefect (see {log})"
        )
        yield process


def _require_free(port: int, host: str) -> None:
    """Wait briefly for the port: the server of a `serve` that was killed may still be ending."""
    deadline = time.monotonic() + 5
    while True:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family).close()
        except (OSError, OverflowError) as error:
            if time.monotonic() > deadline or isinstance(error, OverflowError):
                raise OptionError(
                    f"Port {port} of {host} cannot be used ({error}).",
                    "Choose another with --port, or join a Prefect server there by setting "
                    "PREFECT_API_URL.",
                ) from error
        time.sleep(0.2)


@contextmanager
def child(
    command: list[str], environment: dict[str, str], log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a command in a session of its own, so that on Ctrl-C its clients can end first."""
    with log.open("ab") as file:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(45)
        finally:
            process.kill()


def _answers(api: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{api}/health", timeout=2):
        return True
    return False


def wait_until_ready(is_ready: Callable[[], bool], is_alive: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not is_ready():
        if not is_alive() or time.monotonic() > deadline:
            raise StorageError(f"{what} did not start.", "`convert --direct` needs no server.")
        time.sleep(0.02)
