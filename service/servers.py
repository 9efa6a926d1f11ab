"""Prefect servers of our own, on loopback, with telemetry off."""

import fcntl
import gc
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
    """Prefect reads its settings when it is imported, so this comes first."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not any(setting(section, "heartbeat_frequency") for section in ("flows", "runner")):
        os.environ["PREFECT_FLOWS_HEARTBEAT_FREQUENCY"] = "30"  # Prefect's least


@contextmanager
def importing() -> Iterator[None]:
    """Prefect's import makes millions of objects that stay. Collecting among them is wasted."""
    with without_gc():
        yield
        gc.freeze()


def api_address(port: int) -> str:
    return f"http://{HOST}:{port}/api"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def embedded_server() -> Iterator[str]:
    """Prefect's temporary server, on a thread of this process. Yields its API's address.

    Prefect would start it as a second process, which imports everything again and outlives a
    `kill -9`. Call this before anything imports Prefect.
    """
    listener = socket.create_server((HOST, 0))
    api = api_address(listener.getsockname()[1])
    os.environ["PREFECT_API_URL"] = api
    os.environ.setdefault("PREFECT_SERVER_REGISTER_BLOCKS_ON_START", "false")
    with importing():
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=True)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with _one_start_at_a_time():
        thread.start()
        _wait_for(lambda: server.started, thread.is_alive, "The embedded Prefect server")
    try:
        yield api
    finally:
        server.should_exit = True
        thread.join(10)


@contextmanager
def own_server(port: int) -> Iterator["subprocess.Popen[bytes]"]:
    """A full server with its UI, as a child process."""
    _require_free(port)
    api = api_address(port)
    environment = {**_TUNED, **os.environ, "PREFECT_API_URL": api}
    if auth := api_setting("auth_string"):
        environment.setdefault("PREFECT_SERVER_API_AUTH_STRING", auth)
    command = [sys.executable, "-P", "-m", "ckptflow.service.server_process", str(port)]
    prefect_home().mkdir(parents=True, exist_ok=True)
    log = prefect_home() / "ckptflow-server.log"
    with child(command, environment, log) as process:
        _wait_for(lambda: _answers(api), lambda: process.poll() is None, f"Prefect (see {log})")
        yield process


def _require_free(port: int) -> None:
    """The server of a `serve` that was just killed may still be ending."""
    deadline = time.monotonic() + 5
    while True:
        try:
            return socket.create_server((HOST, port)).close()
        except (OSError, OverflowError) as error:
            if time.monotonic() > deadline or isinstance(error, OverflowError):
                raise OptionError(
                    f"Port {port} cannot be used ({error}). Choose another with --port, or join a "
                    "Prefect server there by setting PREFECT_API_URL."
                ) from error
        time.sleep(0.2)


@contextmanager
def child(
    command: list[str], environment: dict[str, str], log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """In a session of its own: on Ctrl-C, those who depend on it have to end first."""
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


def _wait_for(is_ready: Callable[[], bool], is_alive: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not is_ready():
        if not is_alive() or time.monotonic() > deadline:
            raise StorageError(f"{what} did not start. `convert --direct` needs no server.")
        time.sleep(0.02)


@contextmanager
def _one_start_at_a_time() -> Iterator[None]:
    """Two first starts would both migrate the one SQLite file."""
    prefect_home().mkdir(parents=True, exist_ok=True)
    with (prefect_home() / "ckptflow-start.lock").open("w") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
